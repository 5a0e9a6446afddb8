"""Sends frames to the server, as a relation to select from or to join.

A few rows go as one JSON parameter. Many go by bulk copy, which the driver runs on a connection of its own, outside our
transaction. So they go to a staging table that a second session has committed, and from there to their place. The table
is dropped after that, or else when the transaction ends. After a kill, the next load that stages rows drops it.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from secrets import randbits
from typing import Any

import polars as pl
import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler

from metaflow_dagster.errors import Held, Unavailable
from metaflow_dagster.frames.dtypes import dtype_of, type_of
from metaflow_dagster.frames.text import as_text, in_calendar
from metaflow_dagster.metadata.column_types import BINARY, ColumnType
from metaflow_dagster.warehouse.mssql.catalog import STAGING_SCHEMA, SqlServerCatalog
from metaflow_dagster.warehouse.mssql.connection import cursor_of, quoted, run
from metaflow_dagster.warehouse.mssql.locks import create_once, release, try_lock
from metaflow_dagster.warehouse.mssql.types import LONGEST_NVARCHAR, sql_type
from metaflow_dagster.warehouse.names import numbered
from metaflow_dagster.warehouse.sql.clauses import NativeType, untyped
from metaflow_dagster.warehouse.sql.session import Session

_FEW_ROWS = 2000  # up to here, JSON costs less than the login and the table of a bulk copy
_FEW_BYTES = 2**20


def sent_type(values: pl.Series) -> str:
    """Chooses the server's type for these values. Short text can use an index, and `max` cannot."""
    column_type = type_of(values.dtype)
    if values.dtype == pl.String and values.alias("text").str.len_bytes().le(LONGEST_NVARCHAR).all():
        return sql_type(ColumnType("text", LONGEST_NVARCHAR))
    return sql_type(column_type)


def as_sent(values: pl.Series) -> pl.Series:
    """Converts the values to text that the server reads exactly, whatever its language."""
    value, dtype = pl.col("value"), values.dtype
    text = value.cast(pl.Int8).cast(pl.String) if dtype == pl.Boolean else as_text(value, dtype)
    return values.to_frame("value").select(text).to_series()


def refuse_unstorable(rows: pl.DataFrame) -> None:
    """Raises `Held` if the rows have a value that SQL Server cannot store."""
    for name, values in zip(rows.columns, numbered(rows).get_columns(), strict=True):
        value, dtype = pl.col(values.name), values.dtype
        if dtype.is_float():
            fits = value.is_finite() & ((value == 0) | (value.abs() >= sys.float_info.min))
            what = "is infinite, not a number or below 2.2e-308"
        elif isinstance(dtype, pl.Date | pl.Datetime):
            fits, what = in_calendar(value, dtype), "lies outside the years 1 to 9999"
        elif dtype == pl.String:
            fits, what = ~value.str.contains("\0", literal=True), "has a NUL character"
        else:
            continue
        if not values.to_frame().select(fits.all()).item():
            raise Held(
                f"A value of {name!r} {what}, and cannot be stored in SQL Server. "
                "Replace it in the source, or with an expression in columns.csv."
            )


class Staging:
    """Makes a frame available to a statement: a few rows as JSON, and more in a staging table."""

    def __init__(self, session: Session, connect: Callable[[], Session]) -> None:
        self._session, self._connect = session, connect
        self._second: Session | None = None  # creates the tables, and holds a lock that says they are in use
        self._owner = randbits(63)
        self._created = 0
        session.after_transaction.append(lambda _: self._finish())

    @contextmanager
    def staged(self, rows: pl.DataFrame) -> Iterator[sa.FromClause]:
        refuse_unstorable(rows)
        rows = numbered(rows)
        rows = rows.cast({name: dtype_of(type_of(dtype)) for name, dtype in rows.schema.items()})
        if rows.height <= _FEW_ROWS and rows.estimated_size() <= _FEW_BYTES:
            yield _from_json(rows)
            return
        name = self._bulk_copy(rows)
        yield sa.table(name, *map(sa.column, rows.columns), schema=STAGING_SCHEMA)
        self._drop_if_free(name)

    def _drop_if_free(self, name: str) -> None:
        """Drops a staging table early if nothing locks it, to spare the disk in a long transaction.

        The timeout holds only inside the EXEC.
        """
        assert self._second
        with suppress(Unavailable), self._second.operation():
            run(self._second, f"EXEC ('SET LOCK_TIMEOUT 0; DROP TABLE {quoted(STAGING_SCHEMA, name)}')")

    def _bulk_copy(self, rows: pl.DataFrame) -> str:
        second = self._second = self._second or self._open_second_session()
        self._created += 1
        name = f"t{self._owner}_{self._created}"
        table = quoted(STAGING_SCHEMA, name)
        with second.operation():
            run(second, f"CREATE TABLE {table} ({', '.join(f'{v.name} {sent_type(v)} NULL' for v in rows)})")
        with second.translate_errors(), cursor_of(second) as cursor:
            try:
                cursor.bulkcopy_arrow(table, rows.rechunk().to_arrow(), timeout=0, table_lock=True, keep_nulls=True)
            except (RuntimeError, ValueError) as error:
                raise sa.exc.DBAPIError("bulk copy", None, error) from None
        return name

    def _open_second_session(self) -> Session:
        second = self._connect()
        with second.operation():
            try_lock(second, self._owner)
            catalog = SqlServerCatalog(second)
            create_once(second, f"SCHEMA {STAGING_SCHEMA}", lambda: catalog.find_schema(STAGING_SCHEMA))
        return second

    def _finish(self) -> None:
        second, self._second = self._second, None
        if second:
            with suppress(Unavailable):  # a later load will drop them
                drop_unused_tables(second)
            with suppress(Unavailable):
                second.close()


def drop_unused_tables(session: Session) -> None:
    """Drops the staging tables whose owner's lock is free, or is this session's own."""
    with session.operation():
        names = SqlServerCatalog(session).staging_tables()
    for name in names:
        owner = name[1:].partition("_")[0]
        with session.operation():
            if owner.isdecimal() and try_lock(session, int(owner)):
                run(session, f"DROP TABLE IF EXISTS {quoted(STAGING_SCHEMA, name)}")
                release(session, int(owner))


class _OpenJson(sa.sql.functions.FunctionElement[Any]):
    """Takes a JSON array of objects, and the definitions of their columns."""

    inherit_cache = True
    name = "openjson"


@compiles(_OpenJson)
def _compile_openjson(element: _OpenJson, compiler: SQLCompiler, **options: Any) -> str:
    document, columns = (compiler.process(each, **options) for each in element.clauses)
    return f"OPENJSON({document}) WITH ({columns})"


def _from_json(rows: pl.DataFrame) -> sa.FromClause:
    """Sends the rows as one JSON parameter, and gives the subquery that reads them.

    JSON has no bytes. So those of a column go together as another parameter, and the JSON says where each lies.
    """
    fields: list[pl.Series] = []
    definitions, selected = [], []
    for values in rows:
        if values.dtype == pl.Binary:
            size = values.bin.size().cast(pl.Int32)
            fields += [(size.cum_sum() - size + 1).alias(f"{values.name}_at"), size.alias(f"{values.name}_size")]
            definitions += [f"{field.name} int" for field in fields[-2:]]
            joined = _parameter(b"".join(values.drop_nulls()) + b"\0", sql_type(BINARY))
            value: sa.ColumnElement[Any] = sa.func.substring(joined, *(sa.column(field.name) for field in fields[-2:]))
        else:
            fields.append(as_sent(values).alias(values.name))
            definitions.append(f"{values.name} {sent_type(values)}")
            value = sa.column(values.name)
        selected.append(value.label(values.name))
    document = _parameter(pl.DataFrame(fields).write_json(), "nvarchar(max)")
    parsed = _OpenJson(document, sa.literal_column(", ".join(definitions))).alias("parsed")
    return sa.select(*selected).select_from(parsed).subquery()


def _parameter(value: object, native: str) -> sa.ColumnElement[Any]:
    return sa.cast(untyped(value), NativeType(native))
