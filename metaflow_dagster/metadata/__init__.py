"""Reads the seeds, validates them, and turns them into frozen specs. It opens no source and no warehouse.

`seeds.read_seeds` parses each file, through `settings` and the `*_rows` modules. `catalog.build_catalog` then joins
them into a `Catalog`, which the rest of the package works from. `specs` has the types, and `seed_files` declares each
seed's columns.
"""
