"""Keeps the seeds' SQL from losing data, since DuckDB's casts round and guess in silence.

A written cast gets a guard, which fails on the rows where it would lose something. SQL to which DuckDB would add such a
cast by itself is refused.
"""

import json
from collections.abc import Iterator
from typing import Any

import duckdb

from metaflow_dagster.conform.sql_engine import CHUNK, Node, SqlError, parse, unparse

_INTEGER_TYPES = frozenset({
    "tinyint", "smallint", "integer", "bigint", "hugeint", "utinyint", "usmallint", "uinteger", "ubigint", "uhugeint",
    "int", "int1", "int2", "int4", "int8", "int16", "int32", "int64", "int128", "long", "short", "signed",
    "integral", "uint8", "uint16", "uint32", "uint64", "uint128",
})  # fmt: skip
_EXACT_TYPES = _INTEGER_TYPES | {"decimal", "numeric", "dec"}
_SINGLE_TYPES = frozenset({"float", "float4", "real"})
NUMBER_TYPES = _EXACT_TYPES | _SINGLE_TYPES | {"double", "float8"}

# Conditions on `given`, the value before the cast, and `got`, the value after it.
_DOUBLE, _TEXT = "TRY_CAST(given AS DOUBLE)", "CAST(given AS VARCHAR)"
_ROUNDED = f"""
    CASE WHEN abs({_DOUBLE}) < 1e9 THEN abs({_DOUBLE} - CAST(got AS DOUBLE)) > least(abs({_DOUBLE}) * 1e-13, 1e-6)
    ELSE abs(TRY_CAST({_TEXT} AS DECIMAL(38, 9)) - TRY_CAST(got AS DECIMAL(38, 9))) > 0.00001 END"""
_SHORTENED = f"{_DOUBLE} <> CAST(CAST(got AS VARCHAR) AS DOUBLE) AND {_DOUBLE} <> CAST(got AS DOUBLE)"
_EQUALITIES = (
    "COMPARE_EQUAL", "COMPARE_NOTEQUAL", "COMPARE_IN", "COMPARE_NOT_IN",
    "COMPARE_DISTINCT_FROM", "COMPARE_NOT_DISTINCT_FROM",
)  # fmt: skip
_SHORT_YEAR = r"^\s*\d{1,3}[-/ ]"
_TOO_FINE = r":\d\d\.\d{6}0*[1-9]"
_OFFSET = r":\d\d(\.\d+)? ?[+-][0:]*[1-9]"
_TIME_OF_DAY = r"[1-9]\d?:|:[0:.]*[1-9]"
_SHORT_YEAR_READ = f"year(got) < 100 AND NOT contains({_TEXT}, lpad(CAST(year(got) AS VARCHAR), 4, '0'))"


def _text_matches(*shapes: str) -> str:
    return f"typeof(given) = 'VARCHAR' AND regexp_matches({_TEXT}, '{'|'.join(shapes)}')"


_LOSSES = {
    **dict.fromkeys(_EXACT_TYPES, _ROUNDED),
    **dict.fromkeys(_SINGLE_TYPES, _SHORTENED),
    **dict.fromkeys(("timestamp", "datetime"), _text_matches(_SHORT_YEAR, _TOO_FINE, _OFFSET)),
    **dict.fromkeys(("timestamptz", "timestamp with time zone"), _text_matches(_SHORT_YEAR, _TOO_FINE)),
    "date": _text_matches(_SHORT_YEAR),
    "time": _text_matches(_TOO_FINE, _OFFSET),
}
_IMPLICIT_LOSSES = _LOSSES | {"date": _text_matches(_SHORT_YEAR, _TIME_OF_DAY)}  # only a written cast may drop the time
_TIME_TYPES = ("date", "time", "timestamp", "timestamp with time zone")
_ROUNDED_TO_MATCH = f"""
    CASE WHEN typeof(given) = 'VARCHAR' AND regexp_matches(typeof(other), 'INT(EGER)?$|^DECIMAL')
    THEN {_DOUBLE} <> TRY_CAST(cast_to_type({_TEXT}, other) AS DOUBLE)
    {" ".join(f"WHEN typeof(other) = '{kind.upper()}' THEN {_IMPLICIT_LOSSES[kind]}" for kind in _TIME_TYPES)} END"""


def cast_target(node: Node) -> str:
    """Gives the name of the type to which a node casts, or "" if it is no cast."""
    return str(node["type_expr"].get("type_name", "")).lower() if node.get("class") == "CAST" else ""


def guarded(node: Node) -> Node:
    """Wraps a cast, a `strptime` or an equality so that it fails where it would lose something. Other nodes stay."""
    if loss := _LOSSES.get(cast_target(node)):
        return _failing_if(loss, node["child"], node)
    if node.get("function_name") in ("strptime", "try_strptime") and node["arguments"]:
        return _failing_if(_SHORT_YEAR_READ, node["arguments"][0]["expression"], node)
    if str(node.get("type")) in _EQUALITIES:
        return _guarded_equality(node)
    return node


def _guarded_implicit_cast(text: Node, type_name: str) -> Node | None:
    """Builds the cast that DuckDB would add to a text, with its guard. Gives None if it can lose nothing."""
    loss = _IMPLICIT_LOSSES.get(type_name.partition("(")[0])
    return _failing_if(loss, text, fill_template(f"CAST(given AS {type_name})", given=text)) if loss else None


def _guarded_equality(node: Node) -> Node:
    """Guards an equality. DuckDB casts text that meets a number or a time, though the SQL does not say so."""
    first, *rest = node.get("children") or (node["left"], node["right"])
    unlike = {_literal_kind(side) or at: side for at, side in enumerate(rest)}  # one literal stands for its kind
    for given, other in (pair for side in unlike.values() for pair in ((first, side), (side, first))):
        if not _literal_kind(given) and _literal_kind(other) not in ("STRING", "NULL_LITERAL"):
            node = _failing_if(_ROUNDED_TO_MATCH, given, node, other=other)
    return node


def _literal_kind(node: Node) -> str:
    return str(node.get("literal", {}).get("kind", ""))


def fill_template(template: str, **parts: Node) -> Node:
    """Parses a template, and puts each part in place of the column of that name."""

    def fill(node: Any) -> Any:
        if isinstance(node, list):
            return [fill(item) for item in node]
        if not isinstance(node, dict):
            return node
        if node.get("class") == "COLUMN_REF":
            return parts[node["column_names"][0]]
        return {key: fill(value) for key, value in node.items()}

    return dict(fill(parse(template)))


class _Guard(dict[str, Any]):
    """A node that gives `got` or fails. It remembers `got`, so that the guard can be taken off again."""

    got: Node


def _failing_if(loss: str, given: Node, got: Node, **others: Node) -> Node:
    """Wraps `got` so that it fails where the condition `loss` is true. It fails by a cast, as TRY refuses `error()`."""
    parts = {name: _unguarded(part) for name, part in {"given": given, "got": got, **others}.items()}
    template = f"CASE WHEN CAST(CASE WHEN {loss} THEN 'inexact' ELSE 'true' END AS BOOLEAN) THEN result END"
    guard = _Guard(fill_template(template, result=got, **parts))
    guard.got = got
    return guard


def _unguarded(node: Any) -> Any:
    """Takes the guards off a tree. A condition repeats its parts, so nested guards would grow exponentially."""
    if isinstance(node, _Guard):
        return _unguarded(node.got)
    if isinstance(node, list):
        return [_unguarded(item) for item in node]
    return {key: _unguarded(value) for key, value in node.items()} if isinstance(node, dict) else node


# Casts that DuckDB adds by itself

_NESTED = ("LIST", "ARRAY", "STRUCT", "TUPLE", "MAP", "UNION")


def refuse_lossy_implicit_casts(cursor: duckdb.DuckDBPyConnection, sql: str) -> None:
    """Raises SqlError if DuckDB would add a cast that loses something, as its plan shows.

    Text that is not a constant is cast only for an equality, which has a guard of its own.
    """
    query, constants = _on_nulls(cursor, sql), []
    for cast in _casts(_plan(cursor, query)):
        given, target = cast["children"][0], cast["return_type"]
        source = given.get("return_type") or given.get("value", {}).get("type") or {"id": "BOOLEAN"}  # AND, BETWEEN
        if target["id"] in _NESTED and _count_text_types(source) > _count_text_types(target):
            raise SqlError("It casts text inside a list or struct, which may round it. Cast each value by itself.")
        if source["id"] == target["id"] == "DECIMAL" and _scale(source) > _scale(target) and _is_implicit(cast, query):
            raise SqlError(f"It would round {_type_name(source)} to {_type_name(target)}. Cast both to one type.")
        if source["id"] == "VARCHAR" and "value" in given.get("value", ()) and _is_implicit(cast, query):
            constants.append((given["value"]["value"], _type_name(target)))
    for text, type_name in dict.fromkeys(constants):
        _refuse_inexact(cursor, text, type_name)


def _on_nulls(cursor: duckdb.DuckDBPyConnection, sql: str) -> str:
    """Gives a query with the expression over one row of typed NULLs. A plan that scans a frame cannot be serialized."""
    chunk = cursor.table(CHUNK)
    row = ", ".join(f"NULL::{kind} AS {name}" for name, kind in zip(chunk.columns, chunk.types, strict=True))
    return f"SELECT {sql} FROM (SELECT {row})"


def _plan(cursor: duckdb.DuckDBPyConnection, query: str) -> Any:
    [(text,)] = cursor.execute("SELECT json_serialize_plan(?::VARCHAR, optimize := false)", [query]).fetchall()
    if (plan := json.loads(text))["error"]:
        raise SqlError(f"Its casts cannot be checked: {plan['error_message']}. Write it another way.")
    return plan


def _is_implicit(cast: Node, query: str) -> bool:
    """Tells whether DuckDB added the cast. Such a cast has its operand's location, which may be a written cast's."""
    at = cast["query_location"]
    return at == cast["children"][0]["query_location"] or not query.encode().startswith((b"CAST(", b"TRY_CAST("), at)


def _casts(node: Any) -> Iterator[Node]:
    if isinstance(node, dict) and node.get("type") == "OPERATOR_CAST":
        yield node
    if isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _casts(child)


def _refuse_inexact(cursor: duckdb.DuckDBPyConnection, text: str, type_name: str) -> None:
    """Raises SqlError unless the type holds this text constant exactly."""
    constant = parse("''") | {"literal": {"kind": "STRING", "text": text}}
    cast = _guarded_implicit_cast(constant, type_name)
    if cast and cursor.execute(f"SELECT TRY({unparse(cast)}) IS NULL").fetchall()[0][0]:
        raise SqlError(
            f"It would read '{text}' as {type_name}, which cannot hold that exactly. "
            "Write a number without quotes, or cast the text to the type that you mean."
        )


def _count_text_types(kind: Node) -> int:
    return json.dumps(kind).count('"id": "VARCHAR"')


def _scale(kind: Node) -> int:
    return int(kind["type_info"]["scale"])


def _type_name(kind: Node) -> str:
    return f"decimal({kind['type_info']['width']},{_scale(kind)})" if kind["id"] == "DECIMAL" else kind["id"].lower()
