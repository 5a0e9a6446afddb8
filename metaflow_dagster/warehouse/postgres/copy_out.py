"""Reads results through COPY: those of our own statements, and those of the queries that users write.

They come as CSV, which Polars parses. The server writes every type exactly as text, and its binary format could only be
parsed a value at a time.
"""

from collections.abc import Iterator, Mapping
from itertools import islice

import polars as pl
import psycopg
from psycopg.abc import Buffer

from metaflow_dagster.errors import Unavailable, UsageError
from metaflow_dagster.frames.dtypes import dtype_of
from metaflow_dagster.metadata.column_types import MAX_PRECISION, TEXT, ColumnType
from metaflow_dagster.metadata.sql import without_semicolon
from metaflow_dagster.warehouse.base import Columns
from metaflow_dagster.warehouse.errors import FailedOnValue
from metaflow_dagster.warehouse.names import distinct, renamed
from metaflow_dagster.warehouse.postgres.connection import driver_connection, error_message, run, savepoint
from metaflow_dagster.warehouse.postgres.types import native_name, stored_column
from metaflow_dagster.warehouse.sql.session import Session
from metaflow_dagster.warehouse.streams import chunk_rows

_USERS_FAULTS = (psycopg.ProgrammingError, psycopg.NotSupportedError, psycopg.errors.ReadOnlySqlTransaction)
_BAD_VALUES = (psycopg.DataError, psycopg.errors.CardinalityViolation, psycopg.errors.RaiseException)


def copy_out(
    session: Session, select: str, values: Mapping[str, object] | None, columns: Columns
) -> Iterator[pl.DataFrame]:
    """Streams a SELECT's result with these names and types, in at least one chunk.

    If the caller stops early the rest is read and dropped, since cancelling it would abort the transaction.
    """
    limit, abandoned = chunk_rows(len(columns)), False
    with (
        driver_connection(session).cursor() as cursor,
        cursor.copy(f"COPY ({select}) TO STDOUT (FORMAT csv)", values) as copy,
    ):
        records = _records(copy)
        text = b"".join(islice(records, limit))
        while not abandoned:
            try:
                yield _parse(text, columns)
            except GeneratorExit:
                abandoned = True
            if not (text := b"".join(islice(records, limit))):
                return
        for _ in records:
            pass


def _records(copy: psycopg.Copy) -> Iterator[Buffer]:
    """Takes the records that have arrived straight from libpq, at a quarter of the cost of iterating over `copy`.

    psycopg still does the waiting, so that Ctrl-C is heard.
    """
    connection = copy.connection.pgconn
    while record := copy.read():
        size = len(record)
        while size > 0:
            yield record
            size, record = connection.get_copy_data(1)
        if size < 0:
            result, *_ = iter(connection.get_result, None)
            if result.status != psycopg.pq.ExecStatus.COMMAND_OK:
                raise psycopg.errors.error_from_result(result, copy.connection.info.encoding)
            return


def _parse(text: bytes, columns: Columns) -> pl.DataFrame:
    """Parses CSV records into a frame with these names and types.

    A header is put first, so that Polars does not take the first value for a byte order mark or a compressed file.
    """
    fields = [f"c{position}" for position in range(len(columns))]
    strings = pl.read_csv(",".join(fields).encode() + b"\n" + text, schema=dict.fromkeys(fields, pl.String))
    typed = strings.select(map(_typed, fields, columns.values()))
    for name, before, after in zip(columns, strings.get_columns(), typed.get_columns(), strict=True):
        if after.null_count() > before.null_count():
            value = before.filter(after.is_null()).drop_nulls()[0]
            raise Unavailable(
                f"The warehouse has {value!r} in {name!r}, which cannot be read as {columns[name]}. "
                "Correct the value there, or cast the column to text in a query."
            )
    return renamed(typed, columns)


def _typed(field: str, column_type: ColumnType) -> pl.Expr:
    """Converts a field's text to the type. A value that the type cannot hold becomes NULL."""
    text = pl.col(field)
    match column_type.kind:
        case "boolean":
            return text == "t"
        case "binary":
            return text.str.slice(2).str.decode("hex")
        case "date":
            return text.str.to_date("%Y-%m-%d", strict=False)
        case "time":
            return text.str.to_time("%H:%M:%S%.f", strict=False)
        case "timestamp":
            return text.str.to_datetime("%Y-%m-%d %H:%M:%S%.f", time_unit="us", strict=False)
        case "decimal":
            tail = text.str.len_bytes() - text.str.find(".", literal=True).fill_null(text.str.len_bytes())
            return pl.when(tail <= column_type.scale + 1).then(text.cast(dtype_of(column_type), strict=False))
    return text.cast(dtype_of(column_type), strict=False)


def stream_user_query(session: Session, sql: str) -> Iterator[pl.DataFrame]:
    """Streams the result of a user's SELECT, inside a read-only savepoint."""
    try:
        with savepoint(session, keep=False):
            run(session, "SET LOCAL transaction_read_only = on")
            yield from _result(session, sql)
    except _BAD_VALUES as error:
        raise FailedOnValue(error_message(error, remedy=False)) from None
    except _USERS_FAULTS as error:
        fault = error_message(error, remedy=False)
        raise UsageError(f"The query cannot be run, and must be one SELECT statement: {fault}") from None


def _result(session: Session, sql: str) -> Iterator[pl.DataFrame]:
    described = _describe(session, sql)
    fields = [f"c{position}" for position in range(len(described))]
    source = f"(\n{without_semicolon(sql, 'postgres')}\n) AS query ({', '.join(fields)})"
    types = [
        stored_column(name, native, modifier).type
        or (_measure_numeric(session, field, source) if native == "numeric" else TEXT)
        for field, (name, native, modifier) in zip(fields, described, strict=True)
    ]
    values = ", ".join(f"{field}::{native_name(kind)}" for field, kind in zip(fields, types, strict=True))
    columns = dict(zip(distinct(name for name, _, _ in described), types, strict=True))
    try:
        yield from copy_out(session, f"SELECT {values} FROM {source}", None, columns)
    except Unavailable as error:  # a value of the result that its type cannot hold here, such as an infinite date
        raise FailedOnValue(str(error)) from None


def _describe(session: Session, sql: str) -> list[tuple[str, str, int]]:
    """Gives each result column's name, type name and type modifier.

    It declares a cursor, which the server allows only for a single statement that reads.
    """
    connection = driver_connection(session)
    with connection.cursor("users_query") as cursor:
        result = cursor.execute(sql).pgresult
        assert result is not None
        known = connection.adapters.types
        return [
            (column.name, found.name if found and found.oid == column.type_code else "other", result.fmod(position))
            for position, column in enumerate(cursor.description or ())
            for found in [known.get(column.type_code)]
        ]


def _measure_numeric(session: Session, field: str, source: str) -> ColumnType:
    """Finds a type for a numeric with no declared scale, such as a sum, by measuring its values.

    It is text if they fit no decimal, or include NaN or an infinity.
    """
    [(scale, digits, finite)] = run(
        session,
        f"SELECT coalesce(max(scale({field})), 0), coalesce(length(trunc(max(abs({field})))::text), 0), "
        f"count(scale({field})) = count({field}) FROM {source}",
    )
    fits = finite and scale + digits <= MAX_PRECISION
    return ColumnType("decimal", precision=MAX_PRECISION, scale=scale) if fits else TEXT
