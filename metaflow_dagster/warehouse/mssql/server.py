"""SQL Server as a `Server`. Most methods hand over to one of this package's modules."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

import polars as pl
import sqlalchemy as sa

from metaflow_dagster.frames.text import as_text
from metaflow_dagster.metadata.column_types import TEXT
from metaflow_dagster.metadata.settings import Settings
from metaflow_dagster.warehouse.base import BOOKKEEPING_SCHEMA, Columns
from metaflow_dagster.warehouse.mssql.catalog import SqlServerCatalog, SqlServerTable
from metaflow_dagster.warehouse.mssql.clauses import TsqlClauses
from metaflow_dagster.warehouse.mssql.connection import create_engine, run, translate_errors
from metaflow_dagster.warehouse.mssql.copy_in import Staging, drop_unused_tables
from metaflow_dagster.warehouse.mssql.copy_out import copy_out, stream_user_query
from metaflow_dagster.warehouse.mssql.ddl import SchemaEditor
from metaflow_dagster.warehouse.mssql.locks import ApplicationLocks, create_once
from metaflow_dagster.warehouse.schema_changes import AddColumn, DropColumn, SchemaChange, WidenColumn
from metaflow_dagster.warehouse.sql.clauses import Clauses
from metaflow_dagster.warehouse.sql.server import LOAD_ID_SEQUENCE, Server, ServerTable
from metaflow_dagster.warehouse.sql.session import Session
from metaflow_dagster.warehouse.sql.warehouse import ServerWarehouse

_SAME_TEXT_FORM = ("text", "int", "bigint", "decimal", "date")  # when the server turns them into text
_TEXT_COLUMN = "_mfd_text"
_OLD_BYTES = (
    "SQL Server may keep the old values in its free pages, statistics, log and backups. To clear the first two, have "
    "an administrator run ALTER TABLE ... REBUILD, ALTER INDEX ALL ON ... REBUILD and UPDATE STATISTICS on {}, and "
    "then sp_clean_db_free_space."
)


def open_sql_server(settings: Settings) -> ServerWarehouse:
    with translate_errors(settings):
        engine = create_engine(settings)
    return ServerWarehouse(SqlServer(settings, engine))


class SqlServer(Server):
    stores_nul = False  # it would, but many of its clients cut the text there

    def __init__(self, settings: Settings, engine: sa.Engine) -> None:
        self._settings, connect = settings, partial(Session, engine, partial(translate_errors, settings))
        self.session = connect()
        self.catalog: SqlServerCatalog = SqlServerCatalog(self.session)
        self._editor = SchemaEditor(self.session, self.catalog)
        self._staging = Staging(self.session, connect)
        self.locks = ApplicationLocks(self.session, settings.lock_timeout)

    def connect_again(self) -> "SqlServer":
        return SqlServer(self._settings, self.session.engine)

    def prepare(self, schemas: Sequence[str]) -> None:
        self._create_sequence()
        for schema in sorted(set(schemas)):
            self._editor.schema(schema)

    def alter(self, change: SchemaChange) -> None:
        if isinstance(change, WidenColumn) and change.type.kind == "text":
            self._widen_to_text(change)
        else:
            self._editor.apply(change)

    def next_id(self) -> int:
        self._create_sequence()
        return int(run(self.session, f"SELECT NEXT VALUE FOR {LOAD_ID_SEQUENCE}")[0][0])

    def start_ids_after(self, last: int) -> None:
        self._create_sequence()
        run(self.session, f"ALTER SEQUENCE {LOAD_ID_SEQUENCE} RESTART WITH {last + 1}")

    def purge(self, tables: Sequence[ServerTable]) -> str | None:
        drop_unused_tables(self.session)
        return _OLD_BYTES.format(", ".join(map(str, tables)))

    def clauses(self, table: ServerTable, staging: ExitStack) -> Clauses:
        return TsqlClauses(self, table, staging)

    def before_lookup(self, table: ServerTable) -> None:
        """Does nothing, since the server keeps its statistics up to date by itself."""

    def copy_in(self, table: ServerTable, rows: pl.DataFrame) -> None:
        assert isinstance(table, SqlServerTable)
        with ExitStack() as stack:
            clauses = self.clauses(table, stack)
            staged = clauses.stage(rows)
            values = map(clauses.assignable, rows.get_columns(), staged.c, rows.columns)
            select = sa.select(*(value.label(f"c{n}") for n, value in enumerate(values))).select_from(staged)
            if table.identity in rows.columns:
                run(self.session, f"SET IDENTITY_INSERT {table.quoted} ON")
                stack.callback(run, self.session, f"SET IDENTITY_INSERT {table.quoted} OFF")
            self.session.execute(sa.insert(clauses.table).from_select(list(map(clauses.column, rows.columns)), select))

    def copy_out(self, select: sa.Select[Any], columns: Columns) -> Iterator[pl.DataFrame]:
        compiled = select.compile(self.session.engine)
        return copy_out(self.session, str(compiled), compiled.params, columns)

    def staged(self, rows: pl.DataFrame) -> AbstractContextManager[sa.FromClause]:
        return self._staging.staged(rows)

    def query(self, sql: str) -> Iterator[pl.DataFrame]:
        return stream_user_query(self.session, sql)

    def _create_sequence(self) -> None:
        def find() -> object:
            return run(self.session, f"SELECT OBJECT_ID('{LOAD_ID_SEQUENCE}')")[0][0]

        if not find():
            self._editor.schema(BOOKKEEPING_SCHEMA)
            create_once(self.session, f"SEQUENCE {LOAD_ID_SEQUENCE} AS bigint START WITH 1", find)

    def _widen_to_text(self, change: WidenColumn) -> None:
        """Changes a column to text, with its values written as a load would write them.

        The server would write `1` for true and keep six digits of a float. So the texts wait in a temporary column
        while the type changes.
        """
        warehouse, table, column = ServerWarehouse(self), change.table, change.column
        old = next((each.type for each in warehouse.describe(table) or () if each.name == column), None)
        if old is None or old.kind in _SAME_TEXT_FORM:
            self._editor.apply(change)
            return
        self._editor.apply(AddColumn(table, _TEXT_COLUMN, TEXT))
        values = pl.concat(chunk.unique() for chunk in warehouse.stream(table, {column: old})).to_series()
        values = values.alias("value").unique().drop_nulls()
        texts = values.to_frame().select(as_text(pl.col("value"), values.dtype)).to_series()
        warehouse.update(table, pl.DataFrame([values.alias(column), texts.alias(_TEXT_COLUMN)]), [column])
        self._editor.apply(change)
        warehouse.update(table, texts.to_frame(_TEXT_COLUMN), [_TEXT_COLUMN], {_TEXT_COLUMN: column})
        self._editor.apply(DropColumn(table, _TEXT_COLUMN))
