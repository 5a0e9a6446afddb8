"""What a table is, how it follows its seeds, and how its rows, keys, references and journal are read and written."""
