"""Times whole processes of metaflow_dagster beside its peers. See `python -m benchmarks --help`."""
