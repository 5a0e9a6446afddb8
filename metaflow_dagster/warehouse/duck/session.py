"""One cursor: its statements, its transaction and its view of the catalog."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import duckdb
import polars as pl

from metaflow_dagster.errors import Unavailable
from metaflow_dagster.warehouse.duck.catalog import Catalog, StoredTable, Tables, read_table
from metaflow_dagster.warehouse.duck.failures import reported
from metaflow_dagster.warehouse.duck.quoting import DATABASE
from metaflow_dagster.warehouse.names import numbered
from metaflow_dagster.warehouse.streams import OpenStream


@dataclass
class Inputs:
    """The values and frames that one statement takes."""

    values: list[object] = field(default_factory=list)
    frames: dict[str, pl.DataFrame] = field(default_factory=dict)

    def value(self, value: object) -> str:
        self.values.append(value)
        return f"${len(self.values)}"

    def frame(self, frame: pl.DataFrame) -> str:
        """The name of a view of the frame, whose columns are c0, c1 and so on."""
        name = f"_mfd_frame_{len(self.frames)}"
        untyped = pl.Null in frame.dtypes  # DuckDB cannot read such a column
        self.frames[name] = numbered(frame).cast({pl.Null: pl.Boolean}) if untyped else numbered(frame)
        return name


class _ArrowStream:
    """Hides that a frame is Polars', or DuckDB would read it through PyArrow."""

    def __init__(self, frame: pl.DataFrame) -> None:
        self._frame = frame

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self._frame.__arrow_c_stream__()


class Session:
    def __init__(self, root: duckdb.DuckDBPyConnection, path: Path, catalog: Catalog) -> None:
        self.path = path
        self.cursor = root.cursor()
        self.cursor.execute(f"USE {DATABASE}; SET enable_progress_bar = false")
        self._root = root
        self._catalog = catalog
        self._snapshot: Tables | None = None
        self._changes: dict[str, StoredTable | None] = {}
        self._spoilt = False
        self.stream = OpenStream()

    def another(self) -> "Session":
        with reported(self.path):
            return Session(self._root, self.path, self._catalog)

    def close(self) -> None:
        self.stream.abandon()
        self.cursor.close()

    @property
    def in_transaction(self) -> bool:
        return self._snapshot is not None

    def tables(self) -> Mapping[str, StoredTable | None]:
        return {**self._committed(), **self._changes}

    def find(self, table: str) -> StoredTable | None:
        key = table.casefold()
        return self._changes[key] if key in self._changes else self._committed().get(key)

    def table(self, table: str) -> StoredTable:
        if found := self.find(table):
            return found
        raise Unavailable(f"The warehouse {self.path} has no table {table}.")

    def note_change(self, table: str, dropped: bool = False) -> None:
        with self.running():
            self._changes[table.casefold()] = None if dropped else read_table(self.cursor, table)

    def run(self, sql: str, inputs: Inputs | None = None) -> list[tuple[object, ...]]:
        with self.running(inputs):
            return self.cursor.execute(sql, inputs.values if inputs else None).fetchall()

    @contextmanager
    def running(self, inputs: Inputs | None = None) -> Iterator[None]:
        self.stream.abandon()
        frames = inputs.frames if inputs else {}
        try:
            with reported(self.path):
                for name, frame in frames.items():
                    self.cursor.register(name, _ArrowStream(frame))
                yield
        except (Exception, KeyboardInterrupt):
            self._spoilt = True
            raise
        finally:
            for name in frames:
                with suppress(duckdb.Error):  # rolling back drops it
                    self.cursor.unregister(name)

    @contextmanager
    def transaction(self, commit: bool = True, read_only: bool = False) -> Iterator[None]:
        self.stream.abandon()
        if self.in_transaction:
            yield
            return
        try:
            self._snapshot, self._spoilt = self._catalog.tables, False
            self.run("BEGIN TRANSACTION READ ONLY" if read_only else "BEGIN")
            yield
            if commit:
                self._commit()
        finally:
            self._end()

    def _committed(self) -> Tables:
        return self._catalog.tables if self._snapshot is None else self._snapshot

    def _commit(self) -> None:
        if self._spoilt:  # DuckDB would roll back and report success
            raise Unavailable(f"The warehouse {self.path} committed nothing, because an earlier statement failed.")
        self.run("COMMIT")
        if self._changes:
            with self._catalog.committing:
                self._catalog.commit(self._changes)
        self._snapshot = None

    def _end(self) -> None:
        self.stream.abandon()
        if self.in_transaction:
            with suppress(duckdb.Error):  # a commit that failed has rolled back already
                self.cursor.rollback()
        self._snapshot, self._changes = None, {}
