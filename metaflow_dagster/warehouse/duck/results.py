"""Results as frames, and the queries that users write."""

from collections.abc import Iterator, Sequence

import duckdb
import polars as pl
from polars._plr import PyArrowCStreamReader

from metaflow_dagster.errors import UsageError
from metaflow_dagster.warehouse.chunks import chunk_rows
from metaflow_dagster.warehouse.duck.failures import reason
from metaflow_dagster.warehouse.duck.session import Session
from metaflow_dagster.warehouse.duck.types import spelling, stored_column
from metaflow_dagster.warehouse.names import distinct, renamed

_USERS_FAULTS = (duckdb.ParserException, duckdb.BinderException, duckdb.CatalogException, duckdb.SyntaxException)
_FINER = {"TIMESTAMP_NS", "TIME_NS"}


def in_chunks(relation: duckdb.DuckDBPyRelation, names: Sequence[str]) -> Iterator[pl.DataFrame]:
    """Polars' public batch reader reads ahead on a thread, which keeps the cursor busy if the caller gives up."""
    reader, limit = PyArrowCStreamReader(relation), chunk_rows(len(names))
    try:
        chunk = pl.DataFrame(schema=reader.schema)
        while (batch := reader.next_batch(None)) is not None:
            if chunk.height >= limit:
                yield renamed(chunk, names)
                chunk = chunk.clear()
            chunk = chunk.vstack(pl.DataFrame._from_pydf(batch))
        yield renamed(chunk, names)
    finally:
        del reader  # a traceback would keep the result open, and the cursor could not roll back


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
