"""Times that are counted from 1970, by a column's `format` or in an expression. They are UTC under any `timezone`."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from math import floor

import polars as pl

from metaflow_dagster.conform.spellings import too_fine
from metaflow_dagster.conform.sql_engine import Node, parse, unparse
from metaflow_dagster.conform.sql_guards import filled

MICROSECONDS = {"epoch_s": 1_000_000, "epoch_ms": 1_000, "epoch_us": 1}  # in one unit of each format

_COUNT = r"[+-]?[0-9]{1,18}(?:\.[0-9]{1,9})?(?:[eE]\+?[0-9]{1,2})?"
_PAST_9999 = 253_402_300_800_000_000
_FROM_A_COUNT = ("epoch_ms", "make_timestamp", "make_timestamp_ms", "make_timestamp_ns")
_MOVES_A_TIME = ("+", "-", "date_add", "date_trunc", "datetrunc", "time_bucket")


def read_epoch(text: str, name: str, keeps_digits: bool) -> datetime | None:
    """Reads one value. None if it is no number, or lies outside the calendar, as it may in the wrong unit."""
    if not re.fullmatch(_COUNT, text):
        return None
    count = Decimal(text) * MICROSECONDS[name]
    if keeps_digits and count != floor(count):
        raise too_fine()
    try:
        return datetime(1970, 1, 1, tzinfo=UTC) + timedelta(microseconds=floor(count))
    except OverflowError:
        return None


def epoch_attempts(text: pl.Expr, name: str) -> Iterator[pl.Expr]:
    """Reads a column: first the whole numbers, then those with a fraction. Each gives NULL for the rest."""
    unit = MICROSECONDS[name]
    places = len(str(unit)) - 1

    def as_time(whole: pl.Expr, fraction: pl.Expr | int) -> pl.Expr:
        count = whole.cast(pl.Int64, strict=False)
        return (pl.when(count < _PAST_9999 // unit).then(count) * unit + fraction).cast(pl.Datetime("us"))

    yield as_time(pl.when(text.str.contains("^[0-9]{1,18}$")).then(text), 0)
    if places:
        parts = text.str.extract_groups(rf"^([0-9]{{1,18}})\.([0-9]{{1,{places}}})$").struct
        yield as_time(parts[0], parts[1].str.pad_end(places, "0").cast(pl.Int64))


def with_epochs_zoned(sql: str) -> str:
    """Gives a zone, UTC, to each result of the expression that a function such as `epoch_ms` makes from a count.

    DuckDB gives those no zone, and they would then be taken for local times.
    """
    tree = parse(sql)
    zoned = _zoned(tree)
    return sql if zoned == tree else unparse(zoned)


def _zoned(node: Node) -> Node:
    if node.get("class") == "CASE":
        checks = [check | {"then_expr": _zoned(check["then_expr"])} for check in node["case_checks"]]
        return node | {"case_checks": checks, "else_expr": _zoned(node["else_expr"])}
    if node.get("type") in ("OPERATOR_COALESCE", "OPERATOR_TRY"):
        return node | {"children": [_zoned(child) for child in node["children"]]}
    if node.get("function_name") in ("greatest", "least"):
        return node | {"arguments": [each | {"expression": _zoned(each["expression"])} for each in node["arguments"]]}
    return filled("timezone('UTC', CAST(given AS TIMESTAMP))", given=node) if _is_epoch(node) else node


def _is_epoch(node: Node) -> bool:
    """Whether a value, which is known to be a time, was made from a count."""
    if node.get("class") == "CAST":
        return _is_epoch(node["child"])
    if node.get("class") == "CASE":
        return any(map(_is_epoch, [*(check["then_expr"] for check in node["case_checks"]), node["else_expr"]]))
    name, arguments = node.get("function_name"), [each["expression"] for each in node.get("arguments", ())]
    if name in _MOVES_A_TIME or node.get("type") == "OPERATOR_COALESCE":
        return any(map(_is_epoch, arguments or node.get("children", ())))
    return name in _FROM_A_COUNT and len(arguments) == 1
