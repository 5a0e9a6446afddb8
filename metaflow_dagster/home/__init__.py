"""The Python API."""

from metaflow_dagster.home.api import Home

__all__ = ["Home"]
