"""Delimited text in plain Python: its encoding, grammar and header. The seeds and the CSV reader both use it."""
