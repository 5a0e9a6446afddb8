"""Reads the tables, views and queries of source databases. Start at `Databases` in `pool`.

`postgres` and `duck` fetch Arrow directly, and every other database goes through `alchemy`.
"""

from metaflow_dagster.datasets.databases.base import ForeignKey, SourceTable
from metaflow_dagster.datasets.databases.pool import Databases
from metaflow_dagster.datasets.databases.reading import DatabaseReading

__all__ = ["DatabaseReading", "Databases", "ForeignKey", "SourceTable"]
