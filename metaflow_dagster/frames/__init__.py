"""What the packages that pass Polars frames to each other agree on: types, column names and readings."""
