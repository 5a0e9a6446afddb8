"""What is pending for a table, and how to read it."""
