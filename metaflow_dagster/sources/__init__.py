"""What is pending for a table, and how to read it. Each kind of source is one class behind `base.Source`."""
