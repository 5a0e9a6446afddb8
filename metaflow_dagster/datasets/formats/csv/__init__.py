"""Reads delimited text. Start at `reader`.

A file is read in blocks of lines, which `block` parses. Polars' own CSV reader takes the records for which it can be
trusted (`fast_path`), and regular expressions for the full grammar take the rest (`slow_path`).
"""
