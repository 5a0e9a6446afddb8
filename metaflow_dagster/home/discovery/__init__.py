"""`mfd discover`: drafts seeds from real files or a database. Start at `discover.py`.

`source_location` finds the source. `from_files` (with the `file_*` modules) or `from_database` describes it as a
`Draft`. `draft` turns that into seed rows for a plain copy, and `modelling` into those of a `star` or a `vault`.
"""
