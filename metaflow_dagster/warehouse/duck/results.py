"""Results as frames, and the queries that users write."""

from collections.abc import Iterator, Sequence

import duckdb
import polars as pl

from metaflow_dagster.errors import UsageError
from metaflow_dagster.warehouse.chunks import chunk_rows
from metaflow_dagster.warehouse.duck.failures import reason
from metaflow_dagster.warehouse.duck.session import Session
from metaflow_dagster.warehouse.duck.types import spelling, stored_column
from metaflow_dagster.warehouse.names import distinct, renamed

_USERS_FAULTS = (duckdb.ParserException, duckdb.BinderException, duckdb.CatalogException, duckdb.SyntaxException)
_FINER = {"TIMESTAMP_NS", "TIME_NS"}


def in_chunks(relation: duckdb.DuckDBPyRelation, names: Sequence[str]) -> Iterator[pl.DataFrame]:
    frames = pl.scan_arrow_c_stream(relation)
    empty = True
    for chunk in frames.collect_batches(chunk_size=chunk_rows(len(names))):
        empty = False
        yield renamed(chunk, names)
    if empty:
        yield renamed(pl.DataFrame(schema=frames.collect_schema()), names)


def users_query(session: Session, sql: str) -> Iterator[pl.DataFrame]:
    with session.transaction(commit=False, read_only=True), session.running():
        try:
            relation = _one_select(session.cursor, sql)
            exact = relation.project(", ".join(map(_exactly, range(len(relation.types)), map(str, relation.types))))
        except _USERS_FAULTS as error:
            raise UsageError(f"The query cannot be run: {reason(error)}") from None
        yield from in_chunks(exact, distinct(relation.columns))


def _one_select(cursor: duckdb.DuckDBPyConnection, sql: str) -> duckdb.DuckDBPyRelation:
    if [statement.type for statement in cursor.extract_statements(sql)] != [duckdb.StatementType.SELECT]:
        raise UsageError("A query must be one SELECT statement.")
    return cursor.sql(sql)


def _exactly(position: int, duckdb_type: str) -> str:
    """A column as the type that holds all its values, which is text if no other does."""
    column_type = stored_column("", duckdb_type).type
    target = duckdb_type if duckdb_type in _FINER else spelling(column_type) if column_type else "VARCHAR"
    return f"#{position + 1}::{target} AS c{position}"
