"""The casts that DuckDB adds by itself, as its plan shows them. SQL in which one would lose something is refused."""

import json
from collections.abc import Iterator
from typing import Any

import duckdb

from metaflow_dagster.conform.sql_engine import CHUNK, Node, SqlFault, parse, unparse
from metaflow_dagster.conform.sql_guards import coerced

_NESTED = ("LIST", "ARRAY", "STRUCT", "TUPLE", "MAP", "UNION")


def refuse_lossy_coercions(cursor: duckdb.DuckDBPyConnection, sql: str) -> None:
    """Raises SqlFault. Text that is not a constant is cast only for an equality, which has a guard of its own."""
    query, constants = _on_nulls(cursor, sql), []
    for cast in _casts(_plan(cursor, query)):
        given, target = cast["children"][0], cast["return_type"]
        source = given.get("return_type") or given.get("value", {}).get("type") or {"id": "BOOLEAN"}  # AND, BETWEEN
        if target["id"] in _NESTED and _texts(source) > _texts(target):
            raise SqlFault("It casts text inside a list or struct, which may round it. Cast each value by itself.")
        if source["id"] == target["id"] == "DECIMAL" and _scale(source) > _scale(target) and _added(cast, query):
            raise SqlFault(f"It would round {_name(source)} to {_name(target)}. Cast both to one type.")
        if source["id"] == "VARCHAR" and "value" in given.get("value", ()) and _added(cast, query):
            constants.append((given["value"]["value"], _name(target)))
    for text, type_name in dict.fromkeys(constants):
        _refuse_inexact(cursor, text, type_name)


def _on_nulls(cursor: duckdb.DuckDBPyConnection, sql: str) -> str:
    """The scan of a frame cannot be serialized."""
    chunk = cursor.table(CHUNK)
    row = ", ".join(f"NULL::{kind} AS {name}" for name, kind in zip(chunk.columns, chunk.types, strict=True))
    return f"SELECT {sql} FROM (SELECT {row})"


def _plan(cursor: duckdb.DuckDBPyConnection, query: str) -> Any:
    [(text,)] = cursor.execute("SELECT json_serialize_plan(?::VARCHAR, optimize := false)", [query]).fetchall()
    if (plan := json.loads(text))["error"]:
        raise SqlFault(f"Its casts cannot be checked: {plan['error_message']}. Write it another way.")
    return plan


def _added(cast: Node, query: str) -> bool:
    """A cast that DuckDB adds takes the place of its operand, which may be a cast that is written out."""
    at = cast["query_location"]
    return at == cast["children"][0]["query_location"] or not query.encode().startswith((b"CAST(", b"TRY_CAST("), at)


def _casts(node: Any) -> Iterator[Node]:
    if isinstance(node, dict) and node.get("type") == "OPERATOR_CAST":
        yield node
    if isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _casts(child)


def _refuse_inexact(cursor: duckdb.DuckDBPyConnection, text: str, type_name: str) -> None:
    constant = parse("''") | {"literal": {"kind": "STRING", "text": text}}
    cast = coerced(constant, type_name)
    if cast and cursor.execute(f"SELECT TRY({unparse(cast)}) IS NULL").fetchall()[0][0]:
        raise SqlFault(
            f"It would read '{text}' as {type_name}, which cannot hold that exactly. "
            "Write a number without quotes, or cast the text to the type that you mean."
        )


def _texts(kind: Node) -> int:
    return json.dumps(kind).count('"id": "VARCHAR"')


def _scale(kind: Node) -> int:
    return int(kind["type_info"]["scale"])


def _name(kind: Node) -> str:
    return f"decimal({kind['type_info']['width']},{_scale(kind)})" if kind["id"] == "DECIMAL" else kind["id"].lower()
