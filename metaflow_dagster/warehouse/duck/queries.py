"""The queries that users write."""

import re
from concurrent.futures import ThreadPoolExecutor, wait

import duckdb

from metaflow_dagster.errors import UsageError
from metaflow_dagster.metadata.column_types import MAX_PRECISION
from metaflow_dagster.warehouse.duck.failures import reason
from metaflow_dagster.warehouse.duck.results import in_chunks
from metaflow_dagster.warehouse.duck.session import Session
from metaflow_dagster.warehouse.duck.types import spelling, stored_column
from metaflow_dagster.warehouse.errors import FailedOnValue
from metaflow_dagster.warehouse.names import distinct
from metaflow_dagster.warehouse.streams import Chunks

_USERS_FAULTS = (duckdb.ParserException, duckdb.BinderException, duckdb.CatalogException, duckdb.SyntaxException)
_BAD_VALUES = (duckdb.DataError, duckdb.InvalidInputException)
_RESULT = "_mfd_result"
_READS_CATALOG = re.compile(r'"(?:SHOW_REF|information_schema|pg_catalog|duckdb_\w+)"', re.IGNORECASE)
_POLL_SECONDS = 0.1
_FINER = {"TIMESTAMP_NS", "TIME_NS"}
_BEYOND_POLARS = {
    "HUGEINT": f"length(ltrim({{}}::VARCHAR, '-')) > {MAX_PRECISION}",
    **dict.fromkeys(("TIME", "TIME_NS"), "hour({}) = 24"),
}
_WRITING_NODE = re.compile(r'"type":"(?:INSERT|UPDATE|DELETE|MERGE|COPY)\w*_NODE"|^\{"error":true')


def users_query(session: Session, sql: str) -> Chunks:
    with session.transaction(commit=False, read_only=True), session.running():
        try:
            names, result = _run(session.cursor, sql)
        except _BAD_VALUES as error:
            raise FailedOnValue(reason(error).partition("\n")[0]) from None
        except _USERS_FAULTS as error:
            raise UsageError(f"The query cannot be run: {reason(error)}") from None
        columns = (f"#{place}::{_exact_type(result, place)} AS c{place}" for place in range(1, len(names) + 1))
        yield from in_chunks(result.project(", ".join(columns)), distinct(names))
        session.cursor.execute(f"DROP TABLE IF EXISTS {_RESULT}")


def _run(cursor: duckdb.DuckDBPyConnection, sql: str) -> tuple[list[str], duckdb.DuckDBPyRelation]:
    """The columns' names and the result. DuckDB can be interrupted while it fills a table, but not while it streams."""
    tree, sql = _checked_tree(cursor, sql), _without_semicolon(sql)
    relation = cursor.sql(sql)
    if _READS_CATALOG.search(tree):  # it would list that table
        return relation.columns, relation
    _run_interruptibly(cursor, f"CREATE OR REPLACE TEMP TABLE {_RESULT} AS FROM (\n{sql}\n)")
    return relation.columns, cursor.sql(f"FROM {_RESULT}")


def _run_interruptibly(cursor: duckdb.DuckDBPyConnection, sql: str) -> None:
    """DuckDB looks for Ctrl-C only between tasks, and one task can be the whole query."""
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
    """A SELECT may write in a WITH clause, and inside a load's transaction nothing else would stop it."""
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
    """The type that holds all the column's values, which is text if no other does."""
    own = str(relation.types[place - 1])
    if own in _BEYOND_POLARS and relation.filter(_BEYOND_POLARS[own].format(f"#{place}")).limit(1).fetchall():
        return "VARCHAR"
    column_type = stored_column("", own).type
    return own if own in _FINER else spelling(column_type) if column_type else "VARCHAR"
