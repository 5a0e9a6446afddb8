"""Reads a result through COPY, as CSV that Polars parses.

The server writes every type exactly as text. Its binary format could only be parsed a value at a time.
"""

from collections.abc import Iterator, Mapping
from itertools import islice

import polars as pl
import psycopg
from psycopg.abc import Buffer

from metaflow_dagster.errors import Unavailable
from metaflow_dagster.frames.dtypes import dtype_of
from metaflow_dagster.metadata.column_types import ColumnType
from metaflow_dagster.warehouse.base import Columns
from metaflow_dagster.warehouse.names import renamed
from metaflow_dagster.warehouse.postgres.driver import driver
from metaflow_dagster.warehouse.sql.session import Session
from metaflow_dagster.warehouse.streams import chunk_rows


def copy_out(
    session: Session, select: str, values: Mapping[str, object] | None, columns: Columns
) -> Iterator[pl.DataFrame]:
    """The result is drained if the caller gives up, since cancelling it would spoil the transaction."""
    limit, abandoned = chunk_rows(len(columns)), False
    with driver(session).cursor() as cursor, cursor.copy(f"COPY ({select}) TO STDOUT (FORMAT csv)", values) as copy:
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
    """The header keeps Polars from taking the first value for a byte order mark or a compressed file."""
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
    """NULL for a value that the type cannot hold."""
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
