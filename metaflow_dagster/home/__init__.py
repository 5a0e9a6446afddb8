"""The Python API, `Home`, and the work behind each command that is not a load or a repair."""

from metaflow_dagster.home.api import Home

__all__ = ["Home"]
