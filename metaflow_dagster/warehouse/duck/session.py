"""One cursor: its statements, its transaction and its view of the catalog."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import duckdb

from metaflow_dagster.errors import Unavailable
from metaflow_dagster.warehouse.duck.catalog import Catalog, Contents, StoredTable, read_table
from metaflow_dagster.warehouse.duck.compacting import Compacting
from metaflow_dagster.warehouse.duck.failures import reported
from metaflow_dagster.warehouse.duck.inputs import FrameViews, Inputs
from metaflow_dagster.warehouse.duck.memory import Memory
from metaflow_dagster.warehouse.duck.quoting import DATABASE
from metaflow_dagster.warehouse.streams import OpenStream


class Shared(NamedTuple):
    """What all the cursors of one open file have in common."""

    root: duckdb.DuckDBPyConnection
    path: Path
    catalog: Catalog
    compacting: Compacting
    memory: Memory


class Session:
    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        root, self.path, self._catalog, self.compacting, self._memory = shared
        self.cursor = root.cursor()
        self.cursor.execute(f"USE {DATABASE}; SET enable_progress_bar = false")
        self.stream, self.sizes = OpenStream(), self._catalog.sizes
        self._views = FrameViews(self.cursor)
        self._snapshot: Contents | None = None  # None outside a transaction
        self._changes = Contents()
        self._spoilt = False
        self.updated_cells = 0  # in this transaction
        self.thinned: set[str] = set()  # the tables from which it has deleted many rows

    def connect_again(self) -> "Session":
        with reported(self.path):
            return Session(self._shared)

    def close(self) -> None:
        self.stream.abandon()
        self.cursor.close()

    def tables(self) -> list[StoredTable]:
        return [table for table in (self._committed().tables | self._changes.tables).values() if table]

    def find(self, table: str) -> StoredTable | None:
        key = table.casefold()
        return self._changes.tables.get(key, self._committed().tables.get(key))

    def table(self, table: str) -> StoredTable:
        if found := self.find(table):
            return found
        raise Unavailable(f"The warehouse {self.path} has no table {table}.")

    def note_change(self, table: str, dropped: bool = False, former_name: str | None = None) -> None:
        before = self.find(former_name or table)
        if former_name:
            self._changes.tables[former_name.casefold()] = None
            self.sizes[table.casefold()] = self.sizes[former_name.casefold()]
        with self.running():
            after = None if dropped else read_table(self.cursor, table, before.plain if before else True)
        self._changes.tables[table.casefold()] = after

    def ensure(self, statement: str) -> None:
        """Runs a CREATE IF NOT EXISTS, unless it is known to have run."""
        if statement not in self._committed().ensured and statement not in self._changes.ensured:
            with self.transaction():
                self.run(statement)
                self._changes.ensured.add(statement)

    def run(self, sql: str, inputs: Inputs | None = None) -> list[tuple[Any, ...]]:
        with self.running(inputs):
            return self.cursor.execute(sql, inputs.values if inputs else None).fetchall()

    def number(self, sql: str, inputs: Inputs | None = None) -> int:
        return int(self.run(sql, inputs)[0][0])

    @contextmanager
    def running(self, inputs: Inputs | None = None) -> Iterator[None]:
        self.stream.abandon()
        try:
            with self._memory.watched(), reported(self.path), self._views.showing(inputs.frames if inputs else ()):
                yield
        except (Exception, KeyboardInterrupt):
            self._spoilt = True
            raise

    @contextmanager
    def transaction(self, commit: bool = True, read_only: bool = False) -> Iterator[None]:
        self.stream.abandon()
        if self._snapshot is not None:
            yield
            return
        try:
            self._snapshot, self._spoilt = self._catalog.committed, False
            self.run("; ".join([*self._memory.statements(), "BEGIN TRANSACTION READ ONLY" if read_only else "BEGIN"]))
            yield
            if commit:
                self._commit()
        finally:
            self._end()

    def _committed(self) -> Contents:
        return self._snapshot or self._catalog.committed

    def _commit(self) -> None:
        if self._spoilt:  # DuckDB would roll back and report success
            raise Unavailable(f"The warehouse {self.path} committed nothing, because an earlier statement failed.")
        self.compacting.apply(self.run)
        self.run("COMMIT")
        self._catalog.commit(self._changes)
        self._snapshot = None

    def _end(self) -> None:
        self.stream.abandon()
        if self._snapshot is not None:
            self._views.forget()
            with suppress(duckdb.Error):  # a commit that failed has rolled back already
                self.cursor.rollback()
        self._snapshot, self._changes, self.updated_cells, self.thinned = None, Contents(), 0, set()
