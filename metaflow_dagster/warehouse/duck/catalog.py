"""The tables and their columns, kept in memory. While the file is held, nothing else can change them."""

from collections.abc import Mapping
from dataclasses import dataclass
from threading import Lock

import duckdb

from metaflow_dagster.warehouse.base import StoredColumn
from metaflow_dagster.warehouse.duck.quoting import DATABASE, qualified
from metaflow_dagster.warehouse.duck.types import stored_column


@dataclass(frozen=True)
class StoredTable:
    name: str
    columns: tuple[StoredColumn, ...]

    def column(self, name: str) -> StoredColumn | None:
        return next((column for column in self.columns if column.name == name), None)


Tables = Mapping[str, StoredTable | None]  # by name without case; None once dropped


class Catalog:
    """What is committed. `tables` is replaced and never changed, so a transaction can keep it as its snapshot."""

    def __init__(self, connection: duckdb.DuckDBPyConnection) -> None:
        self.tables: Tables = _all_tables(connection)
        self.committing = Lock()

    def commit(self, changes: Tables) -> None:
        self.tables = {**self.tables, **changes}


def read_table(connection: duckdb.DuckDBPyConnection, name: str) -> StoredTable:
    relation = connection.sql(f"FROM {qualified(name)}")
    return StoredTable(name, tuple(map(stored_column, relation.columns, map(str, relation.types))))


def _all_tables(connection: duckdb.DuckDBPyConnection) -> Tables:
    names = connection.execute(
        f"SELECT schema_name || '.' || table_name FROM duckdb_tables() "
        f"WHERE database_name = '{DATABASE}' AND NOT contains(schema_name, '.')"
    ).fetchall()
    return {name.casefold(): read_table(connection, name) for (name,) in names}
