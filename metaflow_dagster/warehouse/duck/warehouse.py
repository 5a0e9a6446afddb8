"""Implements the `Warehouse` protocol on DuckDB."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from pathlib import Path

import polars as pl

from metaflow_dagster.errors import Unavailable
from metaflow_dagster.metadata.settings import Settings
from metaflow_dagster.metadata.state_folder import private_state_folder
from metaflow_dagster.warehouse.base import BOOKKEEPING_SCHEMA, ROW_GROUP, Columns, StoredColumn, Where
from metaflow_dagster.warehouse.duck import ddl
from metaflow_dagster.warehouse.duck.catalog import CatalogCache
from metaflow_dagster.warehouse.duck.checkpoints import VacuumPolicy
from metaflow_dagster.warehouse.duck.clauses import frame_value, from_where, select
from metaflow_dagster.warehouse.duck.errors import translate_errors
from metaflow_dagster.warehouse.duck.file import STORAGE_VERSION, Flusher, open_file, rewrite_file, storage_version
from metaflow_dagster.warehouse.duck.inputs import DATABASE, Inputs, qualified, quoted
from metaflow_dagster.warehouse.duck.memory import Memory
from metaflow_dagster.warehouse.duck.results import stream_result, stream_user_query
from metaflow_dagster.warehouse.duck.session import OpenFile, Session
from metaflow_dagster.warehouse.duck.updates import Update, delete_rows, replacing_is_cheaper
from metaflow_dagster.warehouse.lock_waits import LockWait
from metaflow_dagster.warehouse.names import renamed
from metaflow_dagster.warehouse.schema_changes import SchemaChange

_SMALL_TABLE = 10_000  # rows
_SEQUENCE = f"{DATABASE}.{BOOKKEEPING_SCHEMA}.load_id"


def open_duckdb(settings: Settings, waiting: Callable[[str], None], create: bool) -> "DuckDBWarehouse | None":
    path = Path(settings.warehouse.partition(":///")[2])
    if not create and not path.exists():
        return None
    with translate_errors(path):
        work = private_state_folder(settings.home)
    return _open(settings, path, work, waiting)


def open_scratch_duckdb(settings: Settings, folder: Path) -> "DuckDBWarehouse":
    """Opens an empty warehouse in a scratch folder."""
    return _open(settings, folder / "warehouse.duckdb", folder, lambda _: None)


def _open(settings: Settings, path: Path, work: Path, waiting: Callable[[str], None]) -> "DuckDBWarehouse":
    wait, flusher = LockWait(settings.lock_timeout, waiting), Flusher(path)
    with translate_errors(path):
        memory = Memory(settings.home / ".mfd")
    with memory.watched(), translate_errors(path), ExitStack() as stack:
        root = stack.enter_context(open_file(path, work, wait, flusher, memory.limit))
        shared = OpenFile(root, path, CatalogCache(root), VacuumPolicy(path), memory)
        return DuckDBWarehouse(Session(shared), flusher, stack.pop_all())


class DuckDBWarehouse:
    parallel_processes = False
    stores_nul = True

    def __init__(self, session: Session, flusher: Flusher, closing: ExitStack) -> None:
        self._session, self._flusher = session, flusher
        self._closing = closing
        closing.callback(session.close)

    def connect_again(self) -> "DuckDBWarehouse":
        return DuckDBWarehouse(self._session.connect_again(), self._flusher, ExitStack())

    def close(self) -> None:
        with translate_errors(self._session.path):
            self._closing.close()

    def prepare(self, schemas: Sequence[str]) -> None:
        with self.transaction():
            self._create_sequence()
            found = self._session.run(f"SELECT schema_name FROM duckdb_schemas() WHERE database_name = '{DATABASE}'")
            present = {str(schema).casefold() for (schema,) in found}
            for schema in {schema for schema in schemas if schema.casefold() not in present}:
                self._session.run(f"CREATE SCHEMA IF NOT EXISTS {DATABASE}.{quoted(schema)}")
                self._closing.callback(self._drop_if_empty, schema)

    def purge(self, also: Sequence[str] = ()) -> None:
        """Rewrites the whole file. It keeps its storage version, since the user's own tables may need that."""
        rewrite_file(self._session, storage_version(self._session))

    def compact(self) -> tuple[int, int]:
        before = self._session.path.stat().st_size
        rewrite_file(self._session, STORAGE_VERSION)
        return before, self._session.path.stat().st_size

    def transaction(self, commit: bool = True) -> AbstractContextManager[None]:
        return self._session.transaction(commit)

    def locked(self, tables: Sequence[str], waiting: Callable[[str], None]) -> AbstractContextManager[None]:
        return nullcontext()

    def stop_waiting(self) -> None:
        """Does nothing: the one wait is for the file, and is over before there is a warehouse."""

    def next_id(self) -> int:
        self._create_sequence()
        number = self._session.scalar(f"SELECT nextval('{_SEQUENCE}')")
        self._session.vacuum.note_load(number)
        return number

    def start_ids_after(self, last: int) -> None:
        ddl.create_schema(self._session, BOOKKEEPING_SCHEMA)
        self._session.run(f"CREATE OR REPLACE SEQUENCE {_SEQUENCE} START {last + 1}")

    def describe(self, table: str) -> tuple[StoredColumn, ...] | None:
        found = self._session.find(table)
        return found.columns if found else None

    def tables(self) -> list[str]:
        return sorted(table.name for table in self._session.tables())

    def views(self) -> dict[str, str]:
        sql = f"SELECT schema_name || '.' || view_name, sql FROM duckdb_views() WHERE database_name = '{DATABASE}'"
        return {str(view): str(text) for view, text in self._session.run(sql + " AND NOT internal")}

    def alter(self, change: SchemaChange) -> None:
        with self.transaction():
            ddl.apply(self._session, change)

    def read(self, table: str, columns: Columns, where: Where = (), keys: pl.DataFrame | None = None) -> pl.DataFrame:
        inputs = Inputs()
        sql = select(self._session.table(table), inputs, columns, where, keys)
        with self._session.operation(inputs):
            return renamed(pl.DataFrame(self._session.cursor.sql(sql, params=inputs.values)), columns)

    def stream(
        self, table: str, columns: Columns, where: Where = (), order_by: Sequence[str] = ()
    ) -> Iterator[pl.DataFrame]:
        inputs = Inputs()
        sql = select(self._session.table(table), inputs, columns, where)
        if order_by:
            sql += f" ORDER BY {', '.join(f't.{quoted(name)}' for name in order_by)}"
        return self._session.stream.track(stream_result(self._session, sql, inputs, list(columns)))

    def count(self, table: str, where: Where = ()) -> int:
        inputs = Inputs()
        return self._session.scalar(f"SELECT count(*) {from_where(self._session.table(table), inputs, where)}", inputs)

    def maximum(self, table: str, column: str, where: Where = ()) -> object:
        inputs, stored = Inputs(), self._session.table(table)
        found = stored.column(column)
        cast_to = "::TIMESTAMP" if found and found.type and found.type.kind == "timestamp" else ""
        sql = f"SELECT max(t.{quoted(column)}){cast_to} {from_where(stored, inputs, where)}"
        return self._session.run(sql, inputs)[0][0]

    def insert(self, table: str, rows: pl.DataFrame) -> None:
        inputs, target = Inputs(), qualified(self._session.table(table).name)
        if not rows.is_empty():
            names = ", ".join(map(quoted, rows.columns))
            values = ", ".join(frame_value(rows, name) for name in rows.columns)
            self._session.run(f"INSERT INTO {target} ({names}) SELECT {values} FROM {inputs.frame(rows)} f", inputs)
        self._session.sizes[table.casefold()] += rows.height
        if rows.height >= ROW_GROUP:
            self._flusher.start_sync()

    def update(self, table: str, rows: pl.DataFrame, on: Sequence[str], to: Mapping[str, str] | None = None) -> int:
        stored = self._session.table(table)
        to = {name: name for name in rows.columns if name not in on} if to is None else to
        return 0 if rows.is_empty() else Update(self._session, stored, rows, on, to).run()

    def overwrite(self, table: str, rows: pl.DataFrame, on: Sequence[str], changed: Sequence[str]) -> None:
        stored, keys = self._session.table(table), [rows.get_column(name) for name in on]
        whole = rows.width == len(stored.columns)
        if not (whole and replacing_is_cheaper(self._session, stored, rows.height, set(changed), _SMALL_TABLE)):
            self.update(table, pl.DataFrame([*keys, *map(rows.get_column, changed)]), on)
            return
        with self.transaction():
            self.delete(table, keys=pl.DataFrame(keys))
            self.insert(table, rows)

    def delete(self, table: str, where: Where = (), keys: pl.DataFrame | None = None) -> int:
        inputs, stored = Inputs(), self._session.table(table)
        return delete_rows(self._session, stored, from_where(stored, inputs, where, keys), inputs)

    def query(self, sql: str) -> Iterator[pl.DataFrame]:
        return self._session.stream.track(stream_user_query(self._session, sql))

    def _create_sequence(self) -> None:
        ddl.create_schema(self._session, BOOKKEEPING_SCHEMA)
        self._session.ensure(f"CREATE SEQUENCE IF NOT EXISTS {_SEQUENCE}")

    def _drop_if_empty(self, schema: str) -> None:
        if not any(table.casefold().startswith(f"{schema.casefold()}.") for table in self.tables()):
            with suppress(Unavailable):  # an empty schema does no harm, and this must not hide an earlier error
                self._session.run(f"DROP SCHEMA IF EXISTS {DATABASE}.{quoted(schema)}")
