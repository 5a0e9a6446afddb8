"""The warehouse on DuckDB: one file, held by one process at a time. Start at warehouse.py."""
