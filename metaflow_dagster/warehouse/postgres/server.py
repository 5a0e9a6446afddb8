"""PostgreSQL as a `Server`. Each method hands over to one of this package's modules."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

import polars as pl
import sqlalchemy as sa

from metaflow_dagster.metadata.settings import Settings
from metaflow_dagster.warehouse.base import BOOKKEEPING_SCHEMA, Columns
from metaflow_dagster.warehouse.postgres.catalog import PostgresCatalog
from metaflow_dagster.warehouse.postgres.clauses import PostgresClauses
from metaflow_dagster.warehouse.postgres.connection import (
    connect,
    create_engine,
    is_pooled,
    quoted,
    run,
    translate_errors,
)
from metaflow_dagster.warehouse.postgres.copy_in import Staging, copy_in
from metaflow_dagster.warehouse.postgres.copy_out import copy_out, stream_user_query
from metaflow_dagster.warehouse.postgres.ddl import SchemaEditor
from metaflow_dagster.warehouse.postgres.indexes import Indexes
from metaflow_dagster.warehouse.postgres.locks import AdvisoryLocks, PooledLocks
from metaflow_dagster.warehouse.postgres.vacuum import rewrite_tables
from metaflow_dagster.warehouse.schema_changes import SchemaChange
from metaflow_dagster.warehouse.sql.clauses import Clauses
from metaflow_dagster.warehouse.sql.server import LOAD_ID_SEQUENCE, Server, ServerTable
from metaflow_dagster.warehouse.sql.warehouse import ServerWarehouse


def open_postgres(settings: Settings) -> ServerWarehouse:
    with translate_errors(settings):
        engine = create_engine(settings)
    return ServerWarehouse(Postgres(settings, engine))


class Postgres(Server):
    stores_nul = False

    def __init__(self, settings: Settings, engine: sa.Engine) -> None:
        self._settings = settings
        self.session = connect(settings, engine)
        self.catalog: PostgresCatalog = PostgresCatalog(self.session)
        self._indexes = Indexes(self.session)
        self._editor = SchemaEditor(self.session, self.catalog, self._indexes)
        self._staging = Staging(self.session)
        self.locks = (
            PooledLocks(self.session, settings.lock_timeout, partial(connect, settings, engine))
            if is_pooled(self.session)
            else AdvisoryLocks(self.session, settings.lock_timeout)
        )

    def connect_again(self) -> "Postgres":
        return Postgres(self._settings, self.session.engine)

    def prepare(self, schemas: Sequence[str]) -> None:
        self._create_sequence()
        for schema in sorted(set(schemas)):
            self._editor.schema(schema)

    def alter(self, change: SchemaChange) -> None:
        self._editor.apply(change)

    def next_id(self) -> int:
        self._create_sequence()
        return int(run(self.session, "SELECT nextval(%s)", [LOAD_ID_SEQUENCE])[0][0])

    def start_ids_after(self, last: int) -> None:
        self._create_sequence()
        run(self.session, f"ALTER SEQUENCE {LOAD_ID_SEQUENCE} RESTART {last + 1}")

    def purge(self, tables: Sequence[ServerTable]) -> None:
        rewrite_tables(self.session, list(map(_quoted, tables)), self._settings.lock_timeout)

    def clauses(self, table: ServerTable, staging: ExitStack) -> Clauses:
        return PostgresClauses(self, table, staging)

    def before_lookup(self, table: ServerTable) -> None:
        self._indexes.flush(_quoted(table))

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
        return stream_user_query(self.session, sql)

    def _create_sequence(self) -> None:
        if run(self.session, "SELECT to_regclass(%s) IS NULL", [LOAD_ID_SEQUENCE])[0][0]:
            self._editor.schema(BOOKKEEPING_SCHEMA)
            self._editor.create(f"SEQUENCE {LOAD_ID_SEQUENCE}")


def _quoted(table: ServerTable) -> str:
    return quoted(table.schema, table.name)
