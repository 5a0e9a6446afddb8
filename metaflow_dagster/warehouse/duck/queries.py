"""The queries that users write."""

import re
from concurrent.futures import ThreadPoolExecutor

import duckdb

from metaflow_dagster.errors import UsageError
from metaflow_dagster.metadata.column_types import MAX_PRECISION
from metaflow_dagster.warehouse.duck.failures import reason
from metaflow_dagster.warehouse.duck.results import in_chunks
from metaflow_dagster.warehouse.duck.session import Session
from metaflow_dagster.warehouse.duck.types import spelling, stored_column
from metaflow_dagster.warehouse.names import distinct
from metaflow_dagster.warehouse.streams import Chunks

_USERS_FAULTS = (duckdb.ParserException, duckdb.BinderException, duckdb.CatalogException, duckdb.SyntaxException)
_FINER = {"TIMESTAMP_NS", "TIME_NS"}
_WRITING_NODE = re.compile(r'"type":"(?:INSERT|UPDATE|DELETE|MERGE|COPY)\w*_NODE"|^\{"error":true')


def users_query(session: Session, sql: str) -> Chunks:
    with session.transaction(commit=False, read_only=True), session.running():
        try:
            relation = _one_select(session.cursor, sql)
            columns = (f"#{place}::{_exact_type(relation, place)} AS c{place}" for place in _places(relation))
            exact = relation.project(", ".join(columns))
        except _USERS_FAULTS as error:
            raise UsageError(f"The query cannot be run: {reason(error)}") from None
        yield from _interruptible(in_chunks(exact, distinct(relation.columns)), session.cursor)


def _interruptible(chunks: Chunks, cursor: duckdb.DuckDBPyConnection) -> Chunks:
    """DuckDB does not look for Ctrl-C while it works on a chunk, so another thread does the waiting."""
    with ThreadPoolExecutor(1) as worker:
        try:
            while (chunk := worker.submit(next, chunks, None).result()) is not None:
                yield chunk
        except KeyboardInterrupt:
            cursor.interrupt()
            raise
        finally:
            worker.submit(chunks.close)


def _one_select(cursor: duckdb.DuckDBPyConnection, sql: str) -> duckdb.DuckDBPyRelation:
    """A SELECT may write in a WITH clause, and inside a load's transaction nothing else would stop it."""
    kinds = [statement.type for statement in cursor.extract_statements(sql)]
    [(tree,)] = cursor.execute("SELECT json_serialize_sql($1::VARCHAR)", [sql]).fetchall()
    if kinds != [duckdb.StatementType.SELECT] or _WRITING_NODE.search(tree):
        raise UsageError("A query must be one SELECT statement, which only reads.")
    return cursor.sql(_without_semicolon(sql))


def _without_semicolon(sql: str) -> str:
    text = sql.encode()  # the tokenizer counts bytes
    end = len(text)
    for start, kind in reversed(duckdb.tokenize(sql)):
        if kind != duckdb.token_type.comment and not text.startswith(b";", start):
            break
        end = start
    return text[:end].decode()


def _places(relation: duckdb.DuckDBPyRelation) -> range:
    return range(1, len(relation.columns) + 1)


def _exact_type(relation: duckdb.DuckDBPyRelation, place: int) -> str:
    """The type that holds all the column's values, which is text if no other does."""
    own = str(relation.types[place - 1])
    if (
        own == "HUGEINT"
        and relation.filter(f"length(ltrim(#{place}::VARCHAR, '-')) > {MAX_PRECISION}").limit(1).fetchall()
    ):
        return "VARCHAR"
    column_type = stored_column("", own).type
    return own if own in _FINER else spelling(column_type) if column_type else "VARCHAR"
