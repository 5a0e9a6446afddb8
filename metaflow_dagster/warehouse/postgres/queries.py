"""The queries that users write."""

from collections.abc import Iterator

import polars as pl
import psycopg

from metaflow_dagster.errors import Unavailable, UsageError
from metaflow_dagster.metadata.column_types import MAX_PRECISION, TEXT, ColumnType
from metaflow_dagster.metadata.sql import without_semicolon
from metaflow_dagster.warehouse.names import distinct
from metaflow_dagster.warehouse.obstacles import FailedOnValue
from metaflow_dagster.warehouse.postgres.connecting import reason
from metaflow_dagster.warehouse.postgres.copy_out import copy_out
from metaflow_dagster.warehouse.postgres.driver import driver, run, savepoint
from metaflow_dagster.warehouse.postgres.types import native_name, stored_column
from metaflow_dagster.warehouse.sql.session import Session

_USERS_FAULTS = (psycopg.ProgrammingError, psycopg.NotSupportedError, psycopg.errors.ReadOnlySqlTransaction)
_BAD_VALUES = (psycopg.DataError, psycopg.errors.CardinalityViolation, psycopg.errors.RaiseException)


def users_query(session: Session, sql: str) -> Iterator[pl.DataFrame]:
    try:
        with savepoint(session, keep=False):
            run(session, "SET LOCAL transaction_read_only = on")
            yield from _result(session, sql)
    except _BAD_VALUES as error:
        raise FailedOnValue(reason(error, remedy=False)) from None
    except _USERS_FAULTS as error:
        fault = reason(error, remedy=False)
        raise UsageError(f"The query cannot be run, and must be one SELECT statement: {fault}") from None


def _result(session: Session, sql: str) -> Iterator[pl.DataFrame]:
    described = _describe(session, sql)
    fields = [f"c{position}" for position in range(len(described))]
    source = f"(\n{without_semicolon(sql, 'postgres')}\n) AS query ({', '.join(fields)})"
    types = [
        stored_column(name, native, modifier).type or (_fitted(session, field, source) if native == "numeric" else TEXT)
        for field, (name, native, modifier) in zip(fields, described, strict=True)
    ]
    values = ", ".join(f"{field}::{native_name(kind)}" for field, kind in zip(fields, types, strict=True))
    columns = dict(zip(distinct(name for name, _, _ in described), types, strict=True))
    try:
        yield from copy_out(session, f"SELECT {values} FROM {source}", None, columns)
    except Unavailable as error:  # a value of the result that its type cannot hold here, such as an infinite date
        raise FailedOnValue(str(error)) from None


def _describe(session: Session, sql: str) -> list[tuple[str, str, int]]:
    """The server declares a cursor only for a single statement that reads."""
    connection = driver(session)
    with connection.cursor("users_query") as cursor:
        result = cursor.execute(sql).pgresult
        assert result is not None
        known = connection.adapters.types
        return [
            (column.name, found.name if found and found.oid == column.type_code else "other", result.fmod(position))
            for position, column in enumerate(cursor.description or ())
            for found in [known.get(column.type_code)]
        ]


def _fitted(session: Session, field: str, source: str) -> ColumnType:
    """A numeric with no declared scale, such as a sum, is measured first. NaN and the infinities have no scale."""
    [(scale, digits, finite)] = run(
        session,
        f"SELECT coalesce(max(scale({field})), 0), coalesce(length(trunc(max(abs({field})))::text), 0), "
        f"count(scale({field})) = count({field}) FROM {source}",
    )
    fits = finite and scale + digits <= MAX_PRECISION
    return ColumnType("decimal", precision=MAX_PRECISION, scale=scale) if fits else TEXT
