"""DuckDB's casts round and guess in silence. These wrap them so that they fail instead."""

from typing import Any

from metaflow_dagster.conform.sql_engine import Node, parse

INTEGERS = frozenset({
    "tinyint", "smallint", "integer", "bigint", "hugeint", "utinyint", "usmallint", "uinteger", "ubigint", "uhugeint",
    "int", "int1", "int2", "int4", "int8", "int16", "int32", "int64", "int128", "long", "short", "signed",
    "integral", "uint8", "uint16", "uint32", "uint64", "uint128",
})  # fmt: skip
EXACT = INTEGERS | {"decimal", "numeric", "dec"}
SINGLE = frozenset({"float", "float4", "real"})
NUMBERS = EXACT | SINGLE | {"double", "float8"}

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


def _spelt(*shapes: str) -> str:
    return f"typeof(given) = 'VARCHAR' AND regexp_matches({_TEXT}, '{'|'.join(shapes)}')"


_LOSSES = {
    **dict.fromkeys(EXACT, _ROUNDED),
    **dict.fromkeys(SINGLE, _SHORTENED),
    **dict.fromkeys(("timestamp", "datetime"), _spelt(_SHORT_YEAR, _TOO_FINE, _OFFSET)),
    **dict.fromkeys(("timestamptz", "timestamp with time zone"), _spelt(_SHORT_YEAR, _TOO_FINE)),
    "date": _spelt(_SHORT_YEAR),
    "time": _spelt(_TOO_FINE, _OFFSET),
}
_IMPLICIT_LOSSES = _LOSSES | {"date": _spelt(_SHORT_YEAR, _TIME_OF_DAY)}  # only a written cast may drop the time
_MOMENTS = ("date", "time", "timestamp", "timestamp with time zone")
_ROUNDED_TO_MATCH = f"""
    CASE WHEN typeof(given) = 'VARCHAR' AND regexp_matches(typeof(other), 'INT(EGER)?$|^DECIMAL')
    THEN {_DOUBLE} <> TRY_CAST(cast_to_type({_TEXT}, other) AS DOUBLE)
    {" ".join(f"WHEN typeof(other) = '{kind.upper()}' THEN {_IMPLICIT_LOSSES[kind]}" for kind in _MOMENTS)} END"""


def cast_target(node: Node) -> str:
    return str(node["type_expr"].get("type_name", "")).lower() if node.get("class") == "CAST" else ""


def guarded(node: Node) -> Node:
    """The node itself, unless it is a cast, a `strptime` or an equality that can lose something."""
    if loss := _LOSSES.get(cast_target(node)):
        return _failing_if(loss, node["child"], node)
    if node.get("function_name") in ("strptime", "try_strptime") and node["arguments"]:
        return _failing_if(_SHORT_YEAR_READ, node["arguments"][0]["expression"], node)
    if str(node.get("type")) in _EQUALITIES:
        return _guarded_equality(node)
    return node


def coerced(text: Node, type_name: str) -> Node | None:
    """The cast that DuckDB would add, guarded. None if it can lose nothing."""
    loss = _IMPLICIT_LOSSES.get(type_name.partition("(")[0])
    return _failing_if(loss, text, filled(f"CAST(given AS {type_name})", given=text)) if loss else None


def _guarded_equality(node: Node) -> Node:
    """Text that meets a number or a time is cast to that one's type, though the SQL does not say so."""
    first, *rest = node.get("children") or (node["left"], node["right"])
    unlike = {_literal_kind(side) or at: side for at, side in enumerate(rest)}  # one literal stands for its kind
    for given, other in (pair for side in unlike.values() for pair in ((first, side), (side, first))):
        if not _literal_kind(given) and _literal_kind(other) not in ("STRING", "NULL_LITERAL"):
            node = _failing_if(_ROUNDED_TO_MATCH, given, node, other=other)
    return node


def _literal_kind(node: Node) -> str:
    return str(node.get("literal", {}).get("kind", ""))


def filled(template: str, **parts: Node) -> Node:
    """The template's tree, with a part in place of each column of that name."""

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
    """A node that gives `got`, or fails."""

    got: Node


def _failing_if(loss: str, given: Node, got: Node, **others: Node) -> Node:
    """Fails by a cast, since TRY cannot hold `error()`."""
    parts = {name: _unguarded(part) for name, part in {"given": given, "got": got, **others}.items()}
    template = f"CASE WHEN CAST(CASE WHEN {loss} THEN 'inexact' ELSE 'true' END AS BOOLEAN) THEN result END"
    guard = _Guard(filled(template, result=got, **parts))
    guard.got = got
    return guard


def _unguarded(node: Any) -> Any:
    """A loss repeats its parts many times, so with their guards nested casts would grow exponentially."""
    if isinstance(node, _Guard):
        return _unguarded(node.got)
    if isinstance(node, list):
        return [_unguarded(item) for item in node]
    return {key: _unguarded(value) for key, value in node.items()} if isinstance(node, dict) else node
