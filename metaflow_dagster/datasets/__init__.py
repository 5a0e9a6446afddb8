"""Reads and writes what datasets.csv names: files in any store and format, databases, Delta tables and functions."""
