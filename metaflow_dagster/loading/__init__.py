"""One delivery into one table, and the rules for what is loaded when."""
