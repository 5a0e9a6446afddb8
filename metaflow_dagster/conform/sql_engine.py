"""The DuckDB that parses and evaluates the seeds' SQL. It is in memory, and can reach no file."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any

import duckdb
import polars as pl

Node = dict[str, Any]  # of DuckDB's syntax tree

CHUNK = "chunk"


class SqlError(Exception):
    """Some SQL of the seeds cannot be used. The message is a sentence that says why."""


def parse(sql: str) -> Node:
    """Gives the syntax tree of one expression. It is cached and shared, so never change it."""
    statements = _statements(f"SELECT ({sql}\n)")
    if len(statements) != 1 or len(statements[0]["node"].get("select_list", ())) != 1:
        raise SqlError("It is not one expression.")
    tree: Node = statements[0]["node"]["select_list"][0]
    return tree


def unparse(tree: Node) -> str:
    """Writes a syntax tree as SQL."""
    statement = _statements("SELECT 1")[0]
    document = {"error": False, "statements": [statement | {"node": statement["node"] | {"select_list": [tree]}}]}
    return _call("json_deserialize_sql", json.dumps(document)).removeprefix("SELECT ")


@contextmanager
def session(chunk: pl.DataFrame, timezone: str) -> Iterator[duckdb.DuckDBPyConnection]:
    """Opens a connection in which the frame is the table CHUNK. It is not shared, so tables can load in parallel."""
    with _engine().cursor() as cursor:
        cursor.execute("SET TimeZone = ?", [timezone]).fetchall()
        cursor.register(CHUNK, _ArrowStream(chunk))
        yield cursor


class _ArrowStream:
    """Shows a frame to DuckDB as a plain Arrow stream. Given the frame itself, DuckDB would import PyArrow."""

    def __init__(self, frame: pl.DataFrame) -> None:
        self._frame = frame

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self._frame.__arrow_c_stream__(requested_schema)


@cache
def _engine() -> duckdb.DuckDBPyConnection:
    closed = ("enable_external_access", "autoinstall_known_extensions", "python_enable_replacements")
    return duckdb.connect(config=dict.fromkeys(closed, False))


@lru_cache(maxsize=1024)
def _statements(query: str) -> list[Node]:
    document = json.loads(_call("json_serialize_sql", query))
    if document["error"]:
        raise SqlError(f"It does not parse: {document['error_message']}.")
    return list(document["statements"])


def _call(function: str, argument: str) -> str:
    with _engine().cursor() as cursor:
        return str(cursor.execute(f"SELECT {function}(CAST(? AS VARCHAR))", [argument]).fetchall()[0][0])
