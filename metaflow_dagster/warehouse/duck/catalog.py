"""Caches the tables and their columns. While this process holds the file, nothing else can change them."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import starmap
from threading import Lock

import duckdb

from metaflow_dagster.warehouse.base import StoredColumn
from metaflow_dagster.warehouse.duck.inputs import DATABASE, qualified
from metaflow_dagster.warehouse.duck.types import stored_column

_TABLES = f"""
    SELECT schema_name || '.' || table_name,
           index_count = 0 AND NOT contains(sql, ' GENERATED ') AND NOT EXISTS (
               FROM duckdb_triggers() g WHERE g.schema_name = t.schema_name AND g.table_name = t.table_name),
           estimated_size
    FROM duckdb_tables() t WHERE database_name = '{DATABASE}' AND NOT contains(schema_name, '.')
"""


@dataclass(frozen=True)
class StoredTable:
    name: str
    columns: tuple[StoredColumn, ...]
    plain: bool  # it has no key, index, trigger or generated column, as only an adopted table can
    native_types: Mapping[str, str]  # each column's type, as DuckDB names it

    def column(self, name: str) -> StoredColumn | None:
        return next((column for column in self.columns if column.name == name), None)


@dataclass(frozen=True)
class CatalogState:
    """All the tables as of one commit, or those that one transaction has changed."""

    tables: dict[str, StoredTable | None] = field(default_factory=dict)  # by name without case; None once dropped
    ensured: set[str] = field(default_factory=set)  # CREATE IF NOT EXISTS statements that need not be run again


class CatalogCache:
    """The committed tables of an open file.

    `committed` is replaced and never changed, so a transaction can keep it as its snapshot.
    """

    def __init__(self, connection: duckdb.DuckDBPyConnection) -> None:
        found = connection.execute(_TABLES).fetchall()
        self.committed = CatalogState(
            {name.casefold(): read_table(connection, name, plain) for name, plain, _ in found}
        )
        self.sizes = Counter({name.casefold(): rows for name, _, rows in found})  # rows, deleted ones included
        self._lock = Lock()

    def commit(self, changes: CatalogState) -> None:
        """Takes in the changes of a transaction that has committed."""
        if changes.tables or changes.ensured:
            with self._lock:
                before = self.committed
                self.committed = CatalogState(before.tables | changes.tables, before.ensured | changes.ensured)


def read_table(connection: duckdb.DuckDBPyConnection, name: str, plain: bool) -> StoredTable:
    relation = connection.sql(f"FROM {qualified(name)}")
    native_types = dict(zip(relation.columns, map(str, relation.types), strict=True))
    return StoredTable(name, tuple(starmap(stored_column, native_types.items())), plain, native_types)
