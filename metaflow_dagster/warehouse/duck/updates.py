"""Writes a frame's values to the stored rows that it matches, in the way that suits the table."""

from collections.abc import Mapping, Sequence, Set

import polars as pl

from metaflow_dagster.warehouse.duck.catalog import StoredTable
from metaflow_dagster.warehouse.duck.clauses import frame_value, join_condition
from metaflow_dagster.warehouse.duck.indexes import OF_TABLE, may_be_indexed
from metaflow_dagster.warehouse.duck.inputs import Inputs, qualified, quoted
from metaflow_dagster.warehouse.duck.session import Session

_FEW_ROWS = 20
_MANY_ROWS = 100_000
_MANY_CELLS = 12_000_000  # in one transaction; about 150 MB
_VECTOR = 2048
_LARGE_TABLE = 1_500_000
_BULK_DELETE_ROWS = 10_000


def replacing_is_cheaper(session: Session, table: StoredTable, rows: int, columns: Set[str], large: int) -> bool:
    """Whether to delete and insert the rows, in place of an UPDATE of these columns.

    UPDATE keeps all its values in memory, and rewrites a whole row group's column for one changed value, where a delete
    only marks the row. That costs most for text, in a table that has more rows than `large`.
    """
    kinds = [column.type and column.type.kind for column in table.columns if column.name in columns]
    if not table.plain or rows <= _FEW_ROWS or len(kinds) < len(columns):
        return False
    if session.updated_cells + _cells(session, table, rows, len(columns)) > _MANY_CELLS:
        return True
    return "text" in kinds and (rows > _MANY_ROWS or session.sizes[table.name.casefold()] > large)


def _cells(session: Session, table: StoredTable, rows: int, columns: int) -> int:
    """Counts what an UPDATE keeps until its commit: a whole vector for each that it touches, and the old values."""
    return (min(rows * _VECTOR, session.sizes[table.name.casefold()]) + 3 * rows) * columns


def delete_rows(session: Session, table: StoredTable, rows: str, inputs: Inputs) -> int:
    """Deletes the rows that the FROM and WHERE clauses `rows` choose, and counts them."""
    count = session.scalar(f"DELETE {rows}", inputs)
    if count >= _BULK_DELETE_ROWS and table.name not in session.bulk_deleted_from:
        session.bulk_deleted_from.add(table.name)
        stored = session.scalar(f"SELECT estimated_size FROM duckdb_tables() WHERE {OF_TABLE}", Inputs([table.name]))
        session.vacuum.note_deletion(stored, session.scalar(f"SELECT count(*) FROM {qualified(table.name)}"))
    return count


class Update:
    """One call of `Warehouse.update`."""

    def __init__(
        self, session: Session, table: StoredTable, rows: pl.DataFrame, on: Sequence[str], to: Mapping[str, str]
    ) -> None:
        self._session, self._table, self._height = session, table, rows.height
        self._inputs = Inputs()
        self._target, self._source = qualified(table.name), self._inputs.frame(rows)
        self._matches = join_condition(table, rows, on)
        self._values = {column: frame_value(rows, name) for name, column in to.items()}
        self._moves_keys = not set(on).isdisjoint(self._values)

    def run(self) -> int:
        if not self._table.plain:
            return self._update_indexed_table()
        if replacing_is_cheaper(self._session, self._table, self._height, self._values.keys(), _LARGE_TABLE):
            return self._by_replacing()
        return self._in_place(self._values)

    def _in_place(self, values: Mapping[str, str], only: str = "true") -> int:
        where = f"WHERE {self._matches} AND {only}"
        if not values:
            return self._scalar(f"SELECT count(*) FROM {self._target} t, {self._source} f {where}")
        self._session.updated_cells += _cells(self._session, self._table, self._height, len(values))
        settings = ", ".join(f"{quoted(column)} = {value}" for column, value in values.items())
        return self._scalar(f"UPDATE {self._target} t SET {settings} FROM {self._source} f {where}")

    def _by_replacing(self) -> int:
        values = (self._values.get(column.name, f"t.{quoted(column.name)}") for column in self._table.columns)
        matched = f"SELECT {', '.join(values)} FROM {self._target} t JOIN {self._source} f ON {self._matches}"
        with self._session.transaction():
            self._scalar(f"CREATE TEMP TABLE _mfd_updated AS {matched}")
            old = f"FROM {self._target} t USING {self._source} f WHERE {self._matches}"
            count = delete_rows(self._session, self._table, old, self._inputs)
            self._session.run(f"INSERT INTO {self._target} FROM _mfd_updated")
            self._session.run("DROP TABLE _mfd_updated")
        return count

    def _update_indexed_table(self) -> int:
        """Sets indexed columns only in the rows where they change.

        To set one, DuckDB deletes the row even for the same value, and a foreign key may forbid that.
        """
        indexed = may_be_indexed(self._session, self._table) & self._values.keys()
        if not indexed or self._moves_keys:
            return self._in_place(self._values)
        same = " AND ".join(f"t.{quoted(column)} IS NOT DISTINCT FROM {self._values[column]}" for column in indexed)
        others = {column: value for column, value in self._values.items() if column not in indexed}
        with self._session.transaction():
            return self._in_place(others, same) + self._in_place(self._values, f"NOT ({same})")

    def _scalar(self, sql: str) -> int:
        return self._session.scalar(sql, self._inputs)
