"""Maps a delivery's columns to a table's, converts values exactly, and finds bad rows and drift.

Start at `mapping.bind`. Once for each delivery, `binding` decides what fills each column and `inference` gives it a
type. Then `rows` conforms each chunk: `expressions` evaluates the seeds' SQL, and `converter` converts the values.
"""
