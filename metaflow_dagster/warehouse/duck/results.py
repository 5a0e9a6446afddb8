"""Streams results as frames: those of our own statements, and those of the queries that users write."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait

import duckdb
import polars as pl
from polars._plr import PyArrowCStreamReader

from metaflow_dagster.errors import UsageError
from metaflow_dagster.metadata.column_types import MAX_PRECISION
from metaflow_dagster.warehouse.duck.errors import error_message
from metaflow_dagster.warehouse.duck.inputs import Inputs
from metaflow_dagster.warehouse.duck.session import Session
from metaflow_dagster.warehouse.duck.types import sql_type, stored_column
from metaflow_dagster.warehouse.errors import FailedOnValue
from metaflow_dagster.warehouse.names import distinct, renamed
from metaflow_dagster.warehouse.streams import Chunks, chunk_rows

_USERS_FAULTS = (duckdb.ParserException, duckdb.BinderException, duckdb.CatalogException, duckdb.SyntaxException)
_BAD_VALUES = (duckdb.DataError, duckdb.InvalidInputException)
_RESULT = "_mfd_result"
_READS_CATALOG = re.compile(r'"(?:SHOW_REF|information_schema|pg_catalog|duckdb_\w+)"', re.IGNORECASE)
_POLL_SECONDS = 0.1
_NANOSECOND_TYPES = {"TIMESTAMP_NS", "TIME_NS"}
_BEYOND_POLARS = {
    "HUGEINT": f"length(ltrim({{}}::VARCHAR, '-')) > {MAX_PRECISION}",
    **dict.fromkeys(("TIME", "TIME_NS"), "hour({}) = 24"),
}
_WRITING_NODE = re.compile(r'"type":"(?:INSERT|UPDATE|DELETE|MERGE|COPY)\w*_NODE"|^\{"error":true')


def stream_result(session: Session, sql: str, inputs: Inputs, names: Sequence[str]) -> Chunks:
    with session.operation(inputs):
        yield from in_chunks(session.cursor.sql(sql, params=inputs.values), names)


def in_chunks(relation: duckdb.DuckDBPyRelation, names: Sequence[str]) -> Chunks:
    """Yields the relation's rows under these names, in at least one chunk.

    It uses a private class of Polars. The public batch reader reads ahead on a thread, which keeps the cursor busy if
    the caller stops early.
    """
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


def stream_user_query(session: Session, sql: str) -> Chunks:
    """Streams the result of a user's SELECT, with each column in a type that holds all its values."""
    with session.transaction(commit=False, read_only=True), session.operation():
        try:
            names, result = _run(session.cursor, sql)
        except _BAD_VALUES as error:
            raise FailedOnValue(error_message(error).partition("\n")[0]) from None
        except _USERS_FAULTS as error:
            raise UsageError(f"The query cannot be run: {error_message(error)}") from None
        columns = (f"#{place}::{_exact_type(result, place)} AS c{place}" for place in range(1, len(names) + 1))
        yield from in_chunks(result.project(", ".join(columns)), distinct(names))
        session.cursor.execute(f"DROP TABLE IF EXISTS {_RESULT}")


def _run(cursor: duckdb.DuckDBPyConnection, sql: str) -> tuple[list[str], duckdb.DuckDBPyRelation]:
    """Runs the query, and gives its column names and its result.

    The result goes to a temporary table, since DuckDB can be interrupted while it fills one but not while it streams.
    """
    tree, sql = _checked_tree(cursor, sql), _without_semicolon(sql)
    relation = cursor.sql(sql)
    if _READS_CATALOG.search(tree):  # it would list that table
        return relation.columns, relation
    _run_interruptibly(cursor, f"CREATE OR REPLACE TEMP TABLE {_RESULT} AS FROM (\n{sql}\n)")
    return relation.columns, cursor.sql(f"FROM {_RESULT}")


def _run_interruptibly(cursor: duckdb.DuckDBPyConnection, sql: str) -> None:
    """Runs a statement on a thread. DuckDB looks for Ctrl-C only between tasks, and one can be the whole query."""
    with ThreadPoolExecutor(1) as worker:
        running = worker.submit(lambda: cursor.execute(sql).fetchall())
        try:
            while not wait([running], _POLL_SECONDS).done:
                pass
        finally:
            while not running.done():
                cursor.interrupt()
                wait([running], _POLL_SECONDS)
        running.result()


def _checked_tree(cursor: duckdb.DuckDBPyConnection, sql: str) -> str:
    """Gives the query's syntax tree as JSON, or raises `UsageError` unless it is one SELECT that only reads.

    A SELECT may write in a WITH clause, and inside a load's transaction nothing else would stop it.
    """
    kinds = [statement.type for statement in cursor.extract_statements(sql)]
    [(tree,)] = cursor.execute("SELECT json_serialize_sql($1::VARCHAR)", [sql]).fetchall()
    if kinds != [duckdb.StatementType.SELECT] or _WRITING_NODE.search(tree):
        raise UsageError("A query must be one SELECT statement, which only reads.")
    return str(tree)


def _without_semicolon(sql: str) -> str:
    text = sql.encode()  # the tokenizer counts bytes
    end = len(text)
    for start, kind in reversed(duckdb.tokenize(sql)):
        if kind != duckdb.token_type.comment and not text.startswith(b";", start):
            break
        end = start
    return text[:end].decode()


def _exact_type(relation: duckdb.DuckDBPyRelation, place: int) -> str:
    """Chooses the type that holds all the column's values, which is text if no other does."""
    own = str(relation.types[place - 1])
    if own in _BEYOND_POLARS and relation.filter(_BEYOND_POLARS[own].format(f"#{place}")).limit(1).fetchall():
        return "VARCHAR"
    column_type = stored_column("", own).type
    return own if own in _NANOSECOND_TYPES else sql_type(column_type) if column_type else "VARCHAR"
