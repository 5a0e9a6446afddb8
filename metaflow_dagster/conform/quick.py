"""Conversion of whole columns. An attempt gives the value that `exact` would, or NULL where it is not sure."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

import polars as pl

from metaflow_dagster.conform import quick_moments, quick_numbers
from metaflow_dagster.conform.conversion import FALSE, TRUE, Conversion
from metaflow_dagster.frames.dtypes import dtype_of, type_of
from metaflow_dagster.frames.text import as_text, in_calendar
from metaflow_dagster.metadata.column_types import ColumnType

TEXT_FIELD = "text"


@lru_cache(maxsize=4096)
def first_attempt(field: str, dtype: pl.DataType, conversion: Conversion) -> pl.Expr:
    """The cheapest way to most values of a column."""
    values = pl.col(field)
    direct = _from_typed(values, dtype, conversion)
    if direct is not None:
        return direct
    return next(_from_text(as_text(values, dtype), for_text_of(dtype, conversion)), _nothing(values, conversion))


@lru_cache(maxsize=512)
def text_attempts(conversion: Conversion) -> tuple[pl.Expr, ...]:
    """Every attempt on TEXT_FIELD, in order."""
    return tuple(_from_text(pl.col(TEXT_FIELD), conversion))


def for_text_of(dtype: pl.DataType, conversion: Conversion) -> Conversion:
    """The conversion for the text that `as_text` makes of such values."""
    return conversion if dtype in (pl.String, pl.Categorical, pl.Enum) else replace(conversion, canonical=True)


def _nothing(values: pl.Expr, conversion: Conversion) -> pl.Expr:
    return pl.repeat(None, values.len(), dtype=dtype_of(conversion.type))


def _from_typed(values: pl.Expr, dtype: pl.DataType, conversion: Conversion) -> pl.Expr | None:
    target = conversion.type
    if isinstance(dtype, pl.Date | pl.Datetime) and target.kind in ("date", "timestamp"):
        return _from_moments(pl.when(in_calendar(values, dtype)).then(values), dtype, conversion)
    if dtype == pl.Time and target.kind == "time":
        return _in_microseconds(values, dtype, conversion)
    if dtype == pl.Binary and target.kind == "binary":
        return values if target.length is None else pl.when(values.bin.size() <= target.length).then(values)
    if dtype == pl.Boolean and dtype_of(target).is_numeric():
        return values.cast(pl.Int8).cast(dtype_of(target), strict=False)
    if dtype.is_numeric() and _casts_exactly(dtype, target):
        return values.cast(dtype_of(target), strict=False)
    return None


def _casts_exactly(dtype: pl.DataType, target: ColumnType) -> bool:
    """Whether a cast gives the same number or, past the target's range, NULL."""
    source = type_of(dtype)
    if target.kind == "double":
        return source.kind in ("int", "double")
    return target.kind in ("int", "bigint", "decimal") and source.kind != "double" and source.scale <= target.scale


def _from_moments(values: pl.Expr, dtype: pl.Date | pl.Datetime, conversion: Conversion) -> pl.Expr:
    if isinstance(dtype, pl.Date):
        dated = conversion.type.kind == "date"
        return values if dated else quick_moments.from_local(values.cast(pl.Datetime("us")), conversion)
    if dtype.time_unit == "ns":
        values = _in_microseconds(values, dtype, conversion)
    values = values.dt.cast_time_unit("us")
    if dtype.time_zone is None:
        return quick_moments.from_local(values, conversion)
    if conversion.type.kind == "date":
        return quick_moments.from_local(values.dt.replace_time_zone(None), conversion)
    return values.dt.convert_time_zone("UTC").dt.replace_time_zone(None)


def _in_microseconds(values: pl.Expr, dtype: pl.DataType, conversion: Conversion) -> pl.Expr:
    """Cuts the nanoseconds, or gives NULL where there are some and they must be kept."""
    ticks = values.to_physical()
    return pl.when(ticks % 1000 == 0).then(values) if conversion.keeps_digits else (ticks - ticks % 1000).cast(dtype)


def _from_text(text: pl.Expr, conversion: Conversion) -> Iterator[pl.Expr]:
    length = conversion.type.length
    match conversion.type.kind:
        case "text":
            yield text if length is None else pl.when(text.str.len_chars() <= length).then(text)
        case "boolean":
            yield _booleans(text, ("true", "1"), ("false", "0"))
            yield _booleans(text.str.to_lowercase(), TRUE, FALSE)
        case "uuid":
            yield from _uuids(text.str.to_lowercase())
        case "binary":
            yield from (_bytes(digits, length) for digits in (text, text.str.replace(r"^(?:0[xX]|\\x)", "")))
        case "date" | "time" | "timestamp":
            yield from quick_moments.attempts(text, conversion)
        case _:
            yield from quick_numbers.attempts(text, conversion)


def _booleans(text: pl.Expr, true: tuple[str, ...], false: tuple[str, ...]) -> pl.Expr:
    is_true, is_false = (pl.any_horizontal(text == word for word in words) for words in (true, false))
    return pl.when(is_true | is_false).then(is_true)


def _uuids(text: pl.Expr) -> Iterator[pl.Expr]:
    groups = [f"([0-9a-f]{{{size}}})" for size in (8, 4, 4, 4, 12)]
    yield pl.when(text.str.contains(f"^{'-'.join(groups)}$")).then(text)
    loose = rf"^\{{?{'-?'.join(groups)}\}}?$"
    yield pl.when(text.str.contains(loose)).then(text.str.replace(loose, "${1}-${2}-${3}-${4}-${5}"))


def _bytes(digits: pl.Expr, length: int | None) -> pl.Expr:
    fits = digits.str.len_bytes().is_between(1, 2 * length) if length else digits != ""
    return pl.when(fits).then(digits.str.decode("hex", strict=False))
