"""What the packages that pass Polars frames to each other share: types, field names, readings and spools."""
