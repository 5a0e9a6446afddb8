load_from:
  - python_module: metaflow_dagster.definitions
