"""PostgreSQL: psycopg asks what there is, and ADBC fetches it by binary COPY, as Arrow."""

import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import cache
from queue import Empty, SimpleQueue
from typing import Any

import adbc_driver_postgresql  # type: ignore[import-untyped]
import psycopg
from adbc_driver_manager import AdbcConnection, AdbcStatement
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from psycopg.sql import quote

from metaflow_dagster.datasets.databases import arrow, postgres_catalog
from metaflow_dagster.datasets.databases.base import CONNECT_SECONDS, ReadRequest, ResultSet, SourceTable
from metaflow_dagster.datasets.databases.sql_parameters import ParameterBinder, SqlSyntax
from metaflow_dagster.metadata.specs import ConnectionSpec
from metaflow_dagster.metadata.sql import double_quoted


class PostgresSource:
    """The `SourceDatabase` for PostgreSQL."""

    def __init__(self, connection: ConnectionSpec) -> None:
        self._conninfo = _conninfo(connection)
        self._lock = threading.Lock()
        self._asker = psycopg.connect(self._conninfo, autocommit=True, prepare_threshold=None)
        self._idle: SimpleQueue[AdbcConnection] = SimpleQueue()
        self._open = cache(lambda: adbc_driver_postgresql.connect(self._conninfo))
        self._tables = cache(lambda schema: dict(self._ask(postgres_catalog.TABLES, schema).fetchall()))
        self._schemas = cache(lambda: [name for (name,) in self._ask(postgres_catalog.SCHEMAS)])
        self.default_schema: str = self._ask("SELECT coalesce(current_schema(), 'public')").fetchall()[0][0]

    def schemas(self) -> Sequence[str]:
        return self._schemas()

    def names(self, schema: str) -> Sequence[str]:
        return list(self._tables(schema))

    def synonym(self, schema: str, name: str) -> None:
        return None

    def primary_keys(self, schema: str, names: Sequence[str]) -> Mapping[str, tuple[str, ...]]:
        return {name: tuple(self._tables(schema)[name]) for name in names}

    def describe(self, schema: str) -> list[SourceTable]:
        columns, foreign_keys = (self._ask(sql, schema) for sql in postgres_catalog.DETAILS)
        return postgres_catalog.source_tables(schema, self._tables(schema), columns, foreign_keys)

    @contextmanager
    def rows(self, request: ReadRequest) -> Iterator[ResultSet]:
        binder = ParameterBinder(SqlSyntax(), self.literal, double_quoted)
        result = self._ask(f"SELECT * FROM ({arrow.filtered(request, binder)}) AS t LIMIT 0").pgresult
        assert result is not None
        declared = [((result.fname(n) or b"").decode(), result.ftype(n), result.fmod(n)) for n in range(result.nfields)]
        fields = [postgres_catalog.result_column(*column) for column in declared]
        sql = arrow.statement(request, binder, fields, [postgres_catalog.selection(oid) for _, oid, _ in declared])
        open_writes = bool(request.since) and self._ask(postgres_catalog.OPEN_WRITES).fetchall()[0][0]
        with self.fetcher() as fetcher, AdbcStatement(fetcher) as statement:
            statement.set_sql_query(sql)
            with closing(arrow.batches(statement.execute_query()[0])) as batches:
                yield ResultSet([fields[n] for n in request.positions(fields)], batches, open_writes=open_writes)

    def close(self) -> None:
        self._asker.close()
        self._drop_idle()
        if self._open.cache_info().currsize:
            self._open().close()

    def literal(self, value: object) -> str:
        """Writes a value as SQL, quoted by libpq. COPY takes no bound parameters."""
        return quote(value, self._asker)

    def _ask(self, sql: str, *values: object) -> psycopg.Cursor[Any]:
        """Runs a statement through psycopg, and connects again once if the server has hung up."""
        with self._lock:
            try:
                return self._asker.execute(sql.encode(), values or None)
            except psycopg.OperationalError:
                if not self._asker.closed:
                    raise
            self._drop_idle()  # what ended one idle connection has most likely ended them all
            self._asker = psycopg.connect(self._conninfo, autocommit=True, prepare_threshold=None)
            return self._asker.execute(sql.encode(), values or None)

    @contextmanager
    def fetcher(self) -> Iterator[AdbcConnection]:
        """Lends a connection that answers in Arrow. After an error it is closed."""
        try:
            fetcher = self._idle.get_nowait()
        except Empty:
            with self._lock:
                fetcher = AdbcConnection(self._open())
        try:
            yield fetcher
        except BaseException:
            fetcher.close()
            raise
        self._idle.put(fetcher)

    def _drop_idle(self) -> None:
        while not self._idle.empty():
            self._idle.get_nowait().close()


def _conninfo(connection: ConnectionSpec) -> str:
    given = conninfo_to_dict(re.sub(r"^[^:]+", "postgresql", connection.url))
    defaults = {"connect_timeout": CONNECT_SECONDS, "application_name": "metaflow_dagster"}
    values = {**defaults, **given, **connection.options, "client_encoding": "UTF8"}
    return make_conninfo("", **{name: str(value) for name, value in values.items()})
