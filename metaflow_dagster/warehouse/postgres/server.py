"""Puts the parts together as a `Server`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import polars as pl
import sqlalchemy as sa

from metaflow_dagster.metadata.settings import Settings
from metaflow_dagster.warehouse.base import BOOKKEEPING_SCHEMA, Columns
from metaflow_dagster.warehouse.postgres.catalog import Catalog
from metaflow_dagster.warehouse.postgres.clauses import PostgresClauses
from metaflow_dagster.warehouse.postgres.connecting import connect, create_engine, is_pooled, reported
from metaflow_dagster.warehouse.postgres.copy_in import Staging, copy_in
from metaflow_dagster.warehouse.postgres.copy_out import copy_out
from metaflow_dagster.warehouse.postgres.ddl import SchemaEditor
from metaflow_dagster.warehouse.postgres.driver import quoted, run
from metaflow_dagster.warehouse.postgres.indexes import Indexes
from metaflow_dagster.warehouse.postgres.locks import AdvisoryLocks, PooledLocks
from metaflow_dagster.warehouse.postgres.purging import rewrite
from metaflow_dagster.warehouse.postgres.queries import users_query
from metaflow_dagster.warehouse.schema_changes import SchemaChange
from metaflow_dagster.warehouse.sql.clauses import Clauses
from metaflow_dagster.warehouse.sql.server import ServerTable
from metaflow_dagster.warehouse.sql.warehouse import ServerWarehouse

_SEQUENCE = f"{BOOKKEEPING_SCHEMA}.load_id"


def open_postgres(settings: Settings) -> ServerWarehouse:
    with reported(settings):
        engine = create_engine(settings)
    return ServerWarehouse(Postgres(settings, engine))


class Postgres:
    stores_nul = False

    def __init__(self, settings: Settings, engine: sa.Engine) -> None:
        self._settings = settings
        self.session = connect(settings, engine)
        self._catalog = Catalog(self.session)
        self._indexes = Indexes(self.session)
        self._editor = SchemaEditor(self.session, self._catalog, self._indexes)
        self._staging = Staging(self.session)
        self._locks = (
            PooledLocks(self.session, settings.lock_timeout, partial(connect, settings, engine))
            if is_pooled(self.session)
            else AdvisoryLocks(self.session, settings.lock_timeout)
        )

    def another(self) -> "Postgres":
        return Postgres(self._settings, self.session.engine)

    @contextmanager
    def locked(self, tables: Sequence[str], waiting: Callable[[str], None]) -> Iterator[None]:
        with self._locks.holding(tables, waiting):
            self._catalog.forget()
            try:
                yield
            finally:
                self._catalog.forget()

    def stop_waiting(self) -> None:
        self._locks.stopping.set()

    def find(self, table: str) -> ServerTable | None:
        return self._catalog.find(table)

    def tables(self) -> list[str]:
        return self._catalog.tables()

    def views(self) -> dict[str, str]:
        return self._catalog.views()

    def prepare(self, schemas: Sequence[str]) -> None:
        self._create_sequence()
        for schema in sorted(set(schemas)):
            self._editor.schema(schema)

    def alter(self, change: SchemaChange) -> None:
        self._editor.apply(change)

    def next_id(self) -> int:
        self._create_sequence()
        return int(run(self.session, "SELECT nextval(%s)", [_SEQUENCE])[0][0])

    def start_ids_after(self, last: int) -> None:
        self._create_sequence()
        run(self.session, f"ALTER SEQUENCE {_SEQUENCE} RESTART {last + 1}")

    def purge(self, tables: Sequence[ServerTable]) -> None:
        rewrite(self.session, list(map(_quoted, tables)), self._settings.lock_timeout)

    def clauses(self, table: ServerTable, staging: ExitStack) -> Clauses:
        return PostgresClauses(self, table, staging)

    def before_lookup(self, table: ServerTable) -> None:
        self._indexes.settle(_quoted(table))

    def copy_in(self, table: ServerTable, rows: pl.DataFrame) -> None:
        copy_in(self.session, _quoted(table), rows, [table.native_types.get(name, "") for name in rows.columns])
        self._indexes.note_rows(_quoted(table), rows.height)

    def copy_out(self, select: sa.Select[Any], columns: Columns) -> Iterator[pl.DataFrame]:
        compiled = select.compile(self.session.engine)
        sql = str(compiled) if compiled.params else str(compiled).replace("%%", "%")  # psycopg does so only with values
        return copy_out(self.session, sql, compiled.params, columns)

    def staged(self, rows: pl.DataFrame) -> AbstractContextManager[sa.FromClause]:
        return self._staging.staged(rows)

    def query(self, sql: str) -> Iterator[pl.DataFrame]:
        return users_query(self.session, sql)

    def _create_sequence(self) -> None:
        if run(self.session, "SELECT to_regclass(%s) IS NULL", [_SEQUENCE])[0][0]:
            self._editor.schema(BOOKKEEPING_SCHEMA)
            self._editor.create(f"SEQUENCE {_SEQUENCE}")


def _quoted(table: ServerTable) -> str:
    return quoted(table.schema, table.name)
