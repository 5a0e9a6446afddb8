"""Maps a delivery's columns to a table's, converts values exactly, and finds bad rows and drift."""
