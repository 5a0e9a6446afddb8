"""Reads results as Arrow: those of our own statements, and those of the queries that users write."""

import re
from collections.abc import Iterator, Mapping
from uuid import UUID

import mssql_python
import polars as pl

from metaflow_dagster.errors import Unavailable, UsageError
from metaflow_dagster.frames.dtypes import dtype_of, type_of
from metaflow_dagster.frames.text import widened
from metaflow_dagster.warehouse.base import Columns
from metaflow_dagster.warehouse.errors import FailedOnValue
from metaflow_dagster.warehouse.mssql.connection import cursor_of, message_of
from metaflow_dagster.warehouse.names import distinct, renamed
from metaflow_dagster.warehouse.sql.session import Session
from metaflow_dagster.warehouse.streams import chunk_rows

_FIRST_ROWS = 1024  # the driver allocates for as many rows as it is asked for
# T-SQL needs nothing between two statements. All these words are reserved, so none is a name unless it is quoted.
_NOT_A_QUERY = re.compile(
    r"(?<![\w@#$])(?:[$\d][\da-fx]*)?"  # no space need follow a number
    r"(?:add|alter|backup|begin|checkpoint|close|commit|create|dbcc|deallocate|declare|delete|deny|drop"
    r"|exec|execute|goto|grant|if|insert|into|kill|merge|open|print|raiserror|readtext|reconfigure|restore|return|revert"
    r"|revoke|rollback|save|set|setuser|shutdown|truncate|update|updatetext|use|waitfor|while|writetext)(?![\w@#$])"
    r"|;\s*\S",
    re.IGNORECASE,
)
# The server reports a mistake in a query and a bad value alike. Any other message than these may show a value.
_MISTAKE = re.compile(
    "syntax (error|near)|invalid (column|object) name|does not exist|could not be bound|not a recognized|ambiguous"
    "|group by|permission|operand|not (currently )?supported",
    re.IGNORECASE,
)


def copy_out(session: Session, select: str, values: Mapping[str, object], columns: Columns) -> Iterator[pl.DataFrame]:
    """Streams a SELECT's result with these names and types, in at least one chunk."""
    with cursor_of(session) as cursor:
        cursor.execute(select, dict(values))
        for chunk in _chunks(cursor):
            dtypes = dict(zip(chunk.columns, map(dtype_of, columns.values()), strict=True))
            try:
                typed = widened(chunk, dtypes)
            except pl.exceptions.InvalidOperationError:
                cursor.fetchall()
                wanted = ", ".join(f"{name} {kind}" for name, kind in columns.items())
                raise Unavailable(f"The warehouse has a value outside the range of its type among {wanted}.") from None
            yield renamed(typed, columns)


def stream_user_query(session: Session, sql: str) -> Iterator[pl.DataFrame]:
    """Streams the result of a user's SELECT."""
    sql = _require_select(sql)
    try:
        with cursor_of(session) as cursor:
            cursor.execute(sql)
            names = distinct(name or "column" for name, *_ in cursor.description or ())
            for chunk in _chunks(cursor):
                yield renamed(chunk.cast({name: dtype_of(type_of(own)) for name, own in chunk.schema.items()}), names)
            if cursor.nextset():
                raise UsageError("A query must be one SELECT statement, and this has several.")
    except (mssql_python.DataError, mssql_python.ProgrammingError, mssql_python.NotSupportedError) as error:
        if "lock request time out" in message_of(error).lower():
            raise
        if isinstance(error, mssql_python.DataError) or not _MISTAKE.search(message_of(error)):
            raise FailedOnValue(message_of(error)) from None
        raise UsageError(f"The query cannot be run: {message_of(error)}") from None


def _require_select(sql: str) -> str:
    """Gives the query to run, or raises `UsageError` unless it is one SELECT.

    SQL Server has no read-only transaction, so the words of the query must show that it only reads.
    """
    import sqlglot  # slow to import

    try:
        texts = (sql[token.start : token.end + 1] for token in sqlglot.tokenize(sql, "tsql"))
        words = " ".join("x" if re.match(r"[nN]?'|[\"\[]", text) else text for text in texts).lstrip("; ")
        if not re.match(r"[( ]*(?:select|with)\b", words, re.IGNORECASE) or _NOT_A_QUERY.search(words):
            raise UsageError("A query must be one SELECT statement, which only reads.")
        has_inner_with = re.search(r"\( with \S+ (?:\(|as)", words, re.IGNORECASE)  # T-SQL wants it at the start
        return sqlglot.transpile(sql, "tsql")[0] if has_inner_with else sql
    except sqlglot.errors.SqlglotError:
        raise UsageError("The query is not valid SQL. Close its quotes, brackets and comments.") from None


def _chunks(cursor: mssql_python.Cursor) -> Iterator[pl.DataFrame]:
    """Yields the cursor's result in at least one chunk.

    If the caller stops early the rest is read and dropped, since cancelling it may end the transaction.
    """
    uuids = [f"c{position}" for position, column in enumerate(cursor.description or ()) if column[1] is UUID]
    most = chunk_rows(len(cursor.description or ()))
    batch = cursor.arrow_batch(_FIRST_ROWS)
    try:
        while True:
            chunk = pl.DataFrame([pl.Series(f"c{position}", column) for position, column in enumerate(batch.columns)])
            yield chunk.with_columns(
                pl.col(uuids).str.to_lowercase(), pl.col(pl.Datetime("us", "*")).dt.replace_time_zone(None)
            )
            if not batch.num_rows or not (batch := cursor.arrow_batch(min(most, 16 * batch.num_rows))).num_rows:
                return
    except GeneratorExit:
        while cursor.arrow_batch(most).num_rows:
            pass
        raise
