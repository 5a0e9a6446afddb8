"""One cursor: its statements, its transaction and its view of the catalog."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import duckdb

from metaflow_dagster.errors import Unavailable
from metaflow_dagster.warehouse.duck.catalog import CatalogCache, CatalogState, StoredTable, read_table
from metaflow_dagster.warehouse.duck.checkpoints import VacuumPolicy
from metaflow_dagster.warehouse.duck.errors import translate_errors
from metaflow_dagster.warehouse.duck.inputs import DATABASE, FrameViews, Inputs
from metaflow_dagster.warehouse.duck.memory import Memory
from metaflow_dagster.warehouse.streams import OpenStream


class OpenFile(NamedTuple):
    """What all the cursors of one open file have in common."""

    root: duckdb.DuckDBPyConnection
    path: Path
    catalog: CatalogCache
    vacuum: VacuumPolicy
    memory: Memory


class Session:
    """A cursor with one transaction at a time. It sees its own schema changes before they are committed."""

    def __init__(self, shared: OpenFile) -> None:
        self._shared = shared
        root, self.path, self._catalog, self.vacuum, self._memory = shared
        self.cursor = root.cursor()
        self.cursor.execute(f"USE {DATABASE}; SET enable_progress_bar = false")
        self.stream, self.sizes = OpenStream(), self._catalog.sizes
        self._views = FrameViews(self.cursor)
        self._snapshot: CatalogState | None = None  # None outside a transaction
        self._changes = CatalogState()
        self._failed = False
        self.updated_cells = 0  # that UPDATE keeps in memory until this transaction commits
        self.bulk_deleted_from: set[str] = set()  # the tables from which it has deleted many rows

    def connect_again(self) -> "Session":
        with translate_errors(self.path):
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
        """Updates the cached catalog after this transaction has created, altered, renamed or dropped a table."""
        before = self.find(former_name or table)
        if former_name:
            self._changes.tables[former_name.casefold()] = None
            self.sizes[table.casefold()] = self.sizes[former_name.casefold()]
        with self.operation():
            after = None if dropped else read_table(self.cursor, table, before.plain if before else True)
        self._changes.tables[table.casefold()] = after

    def ensure(self, statement: str) -> None:
        """Runs a CREATE IF NOT EXISTS, unless it is known to have run."""
        if statement not in self._committed().ensured and statement not in self._changes.ensured:
            with self.transaction():
                self.run(statement)
                self._changes.ensured.add(statement)

    def run(self, sql: str, inputs: Inputs | None = None) -> list[tuple[Any, ...]]:
        with self.operation(inputs):
            return self.cursor.execute(sql, inputs.values if inputs else None).fetchall()

    def scalar(self, sql: str, inputs: Inputs | None = None) -> int:
        """Runs a statement that gives one number, such as a count of rows."""
        return int(self.run(sql, inputs)[0][0])

    @contextmanager
    def operation(self, inputs: Inputs | None = None) -> Iterator[None]:
        """Wraps one use of the cursor: binds its frames, and translates its errors.

        After an error the transaction refuses to commit.
        """
        self.stream.abandon()
        try:
            with (
                self._memory.watched(),
                translate_errors(self.path),
                self._views.binding(inputs.frames if inputs else ()),
            ):
                yield
        except (Exception, KeyboardInterrupt):
            self._failed = True
            raise

    @contextmanager
    def transaction(self, commit: bool = True, read_only: bool = False) -> Iterator[None]:
        self.stream.abandon()
        if self._snapshot is not None:
            yield
            return
        try:
            self._snapshot, self._failed = self._catalog.committed, False
            self.run("; ".join([*self._memory.statements(), "BEGIN TRANSACTION READ ONLY" if read_only else "BEGIN"]))
            yield
            if commit:
                self._commit()
        finally:
            self._end()

    def _committed(self) -> CatalogState:
        return self._snapshot or self._catalog.committed

    def _commit(self) -> None:
        if self._failed:  # DuckDB would roll back and report success
            raise Unavailable(f"The warehouse {self.path} committed nothing, because an earlier statement failed.")
        self.vacuum.apply(self.run)
        self.run("COMMIT")
        self._catalog.commit(self._changes)
        self._snapshot = None

    def _end(self) -> None:
        self.stream.abandon()
        if self._snapshot is not None:
            self._views.forget()
            with suppress(duckdb.Error):  # a commit that failed has rolled back already
                self.cursor.rollback()
        self._snapshot, self._changes, self.updated_cells, self.bulk_deleted_from = None, CatalogState(), 0, set()
