"""A run, and one load: a delivery is read, converted, checked and handed to the writer for its kind of table."""
