"""DuckDB as the warehouse: one file, held by one process at a time."""
