"""The file formats: how each is read, and how several files become one reading."""
