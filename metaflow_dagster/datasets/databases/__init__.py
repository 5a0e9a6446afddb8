"""Tables, views and queries of source databases, as readings."""

from metaflow_dagster.datasets.databases.base import ForeignKey, SourceTable
from metaflow_dagster.datasets.databases.pool import Databases
from metaflow_dagster.datasets.databases.reading import DatabaseReading

__all__ = ["DatabaseReading", "Databases", "ForeignKey", "SourceTable"]
