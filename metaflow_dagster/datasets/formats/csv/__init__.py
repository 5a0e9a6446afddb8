"""Delimited text, read by Polars wherever it can be trusted and by the full grammar elsewhere."""
