"""From a reading to changes in a table or a file."""
