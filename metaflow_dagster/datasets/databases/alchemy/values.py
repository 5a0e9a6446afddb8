"""Turns a driver's Python values into a series. Values of mixed kinds become text, and none is rounded or dropped."""

import json
from collections.abc import Sequence
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from types import NoneType
from typing import Any

import polars as pl

from metaflow_dagster.datasets.databases.base import ResultColumn
from metaflow_dagster.datasets.databases.casting import as_decimal
from metaflow_dagster.frames.text import elapsed_time_text

_PLAIN: dict[type, pl.DataType] = {
    str: pl.String(),
    float: pl.Float64(),
    bool: pl.Boolean(),
    bytes: pl.Binary(),
    date: pl.Date(),
}
_BYTES = (bytes, bytearray, memoryview)
_EXACT_IN_A_DOUBLE = 2**53


def as_series(values: Sequence[Any], field: ResultColumn) -> pl.Series:
    kinds = set(map(type, values)) - {NoneType}
    declared = field.type.kind if field.type else None
    if declared == "binary" or (declared is None and kinds and kinds <= set(_BYTES)):
        return pl.Series(values if kinds == {bytes} else [_as_bytes(value) for value in values], dtype=pl.Binary)
    if (series := _uniform(values, kinds, field)) is not None:
        return series
    text = pl.Series([value if value is None else _as_text(value, field.zoned) for value in values], dtype=pl.String)
    return as_decimal(text) if declared is None and kinds <= {int, Decimal} else text


def _uniform(values: Sequence[Any], kinds: set[type], field: ResultColumn) -> pl.Series | None:
    """Gives a typed series if one Polars type holds all the values exactly, and otherwise None."""
    kind = next(iter(kinds)) if len(kinds) == 1 else None
    if kind in _PLAIN and kind is not bytes:
        return pl.Series(values, dtype=_PLAIN[kind])
    if kind is int:
        series = pl.Series(values, dtype=pl.Int64, strict=False)
        return series if series.null_count() == values.count(None) else None
    if kind is datetime:
        return _timestamps(values, field.zoned)
    if kind is time and not any(value.tzinfo for value in values if value is not None):
        return pl.Series(values, dtype=pl.Time)
    numbers = kinds == {int, float} and (field.type is None or field.type.kind == "double")
    if numbers and all(abs(value) <= _EXACT_IN_A_DOUBLE for value in values if isinstance(value, int)):
        return pl.Series(values, dtype=pl.Float64, strict=False)
    return None


def _timestamps(values: Sequence[datetime | None], zoned: bool) -> pl.Series | None:
    """Gives a series of timestamps, or None if only some of them have a zone."""
    naive = {value.tzinfo is None for value in values if value is not None}
    if naive == {True}:
        series = pl.Series(values, dtype=pl.Datetime("us"))
        return series.dt.replace_time_zone("UTC") if zoned else series
    if naive == {False}:
        local = pl.Series([value and value.replace(tzinfo=None) for value in values], dtype=pl.Datetime("us"))
        offsets = pl.Series([value and value.utcoffset() for value in values], dtype=pl.Duration("us"))
        return (local - offsets).dt.replace_time_zone("UTC")
    return None


def _as_bytes(value: object) -> bytes | None:
    if value is None:
        return None
    return bytes(value) if isinstance(value, _BYTES) else str(value).encode()


def _as_text(value: object, zoned: bool) -> str:
    match value:
        case Decimal():
            return f"{value:f}"
        case datetime() if zoned and value.tzinfo is None:
            return str(value.replace(tzinfo=UTC))
        case timedelta():
            return elapsed_time_text(value)
        case bytes() | bytearray() | memoryview():
            return _bytes_as_text(bytes(value))
        case dict() | list():
            return json.dumps(value, default=str, ensure_ascii=False)
    return str(value)


def _bytes_as_text(content: bytes) -> str:
    try:
        return content.decode()
    except UnicodeDecodeError:
        return f"\\x{content.hex()}"
