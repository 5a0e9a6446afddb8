"""Casts the values that a driver gives to their column's declared type, where that is exact."""

import polars as pl

from metaflow_dagster.datasets.databases.base import ResultColumn
from metaflow_dagster.frames.dtypes import calendar_ticks, dtype_of, farthest_tick, ticks_a_day
from metaflow_dagster.frames.reading import SourceColumn
from metaflow_dagster.metadata.column_types import MAX_PRECISION

_DAY, _CLOCK = r"[1-9]\d{3}-\d\d-\d\d", r"\d\d:\d\d:[0-5]\d(?:\.\d{1,6}0{0,3})?"
_MOMENT = "%Y-%m-%d %H:%M:%S%.f"
# Infinity is the largest integer. PostgreSQL's Arrow driver shifts it from the year 2000 to 1970, and it wraps.
_SHIFTS = {32: 10_957, 64: 10_957 * ticks_a_day(pl.Datetime("us"))}
_INFINITIES = {
    bits: {top: "infinity", -top: "-infinity", shift - top - 2: "infinity", shift - top - 1: "-infinity"}
    for bits, shift in _SHIFTS.items()
    for top in [2 ** (bits - 1) - 1]
}


def cast_or_text(values: pl.Series, field: ResultColumn) -> pl.Series:
    """Casts one batch of a column to its declared type. If any value does not fit, the whole batch becomes text."""
    if field.padded and values.dtype == pl.String:
        values = values.str.strip_chars_end(" ")
    if values.dtype == pl.Float32 or field.single:
        values = values.cast(pl.Float32).cast(pl.String).cast(pl.Float64)  # 1.1, as it was entered, not 1.100000023
    if isinstance(values.dtype, pl.Date | pl.Datetime):
        zoned = isinstance(values.dtype, pl.Datetime) and values.dtype.time_zone not in (None, "UTC")
        values = _within_calendar(values.dt.convert_time_zone("UTC") if zoned else values, values.dtype)
    if field.type is None:
        return as_decimal(values) if field.numeric and values.dtype == pl.String else values
    target = declared_dtype(field)
    if values.dtype == target or (isinstance(values.dtype, pl.Datetime) and target == pl.Datetime):
        return values
    if values.null_count() == len(values):
        return pl.Series(dtype=target).extend_constant(None, len(values))
    fitted = _try_cast(values, target)
    return fitted if fitted is not None and fitted.null_count() == values.null_count() else as_database_text(values)


def comparable(values: pl.Series, column: SourceColumn) -> pl.Series:
    """Gives a reading's column in a form that sorts as its type does: NULL for values that do not fit, and no zones.

    One value that does not fit turns a whole column into text, where 9 comes after 10 and "infinity" after every date.
    """
    if values.dtype == pl.String and column.type and column.type.kind == "timestamp":
        text = values.str.replace(r"(\.\d{6})\d+", "$1")
        return _parse_naive(text).fill_null(_parse_zoned(text).dt.replace_time_zone(None))
    if values.dtype == pl.String and column.type:
        typed = _from_text(values, dtype_of(column.type))
        return values if typed is None else typed
    return values.dt.replace_time_zone(None) if isinstance(values.dtype, pl.Datetime) else values


def declared_dtype(field: ResultColumn) -> pl.DataType:
    if field.type is None:
        return pl.String()
    return pl.Datetime("us", "UTC") if field.zoned else dtype_of(field.type)


def as_database_text(values: pl.Series) -> pl.Series:
    """Writes values as text, with a boolean as 0 or 1 and bytes in hexadecimal."""
    if values.dtype == pl.Boolean:
        values = values.cast(pl.Int8)  # as it stands in the databases whose flags can hold other numbers too
    return values.bin.encode("hex") if values.dtype == pl.Binary else values.cast(pl.String)


def as_decimal(text: pl.Series) -> pl.Series:
    """Casts texts to a decimal with the longest scale among them. They stay text if no decimal holds them all."""
    scale = text.str.extract(r"\.(\d+)$").str.len_bytes().fill_null(0).max()
    if not isinstance(scale, int) or scale > MAX_PRECISION:
        return text
    numbers = _from_text(text, pl.Decimal(MAX_PRECISION, scale))
    return numbers if numbers is not None and numbers.null_count() == text.null_count() else text


def _try_cast(values: pl.Series, target: pl.DataType) -> pl.Series | None:
    """Casts values. Where they do not fit it gives NULL, or None for the whole batch."""
    if not values.dtype.is_integer():
        return _from_text(as_database_text(values), target)
    if target.is_integer() or target.is_decimal():
        return values.cast(target, strict=False)
    if target == pl.Boolean:
        return values.cast(target) if values.is_between(0, 1).all() else None
    return _from_text(as_database_text(values), target)


def _from_text(text: pl.Series, target: pl.DataType) -> pl.Series | None:
    if isinstance(target, pl.Decimal):
        return _only_matching(text, rf"-?\d+(?:\.\d{{0,{target.scale}}}0*)?").cast(target, strict=False)
    if target.is_numeric():
        return text.cast(target, strict=False)
    if target == pl.Date:
        return _only_matching(text, _DAY).str.to_date("%Y-%m-%d", strict=False)
    if target == pl.Time:
        return _only_matching(text, _CLOCK).str.to_time("%H:%M:%S%.f", strict=False)
    if target == pl.Datetime:
        naive = _parse_naive(text)
        return naive if naive.null_count() == text.null_count() else _parse_zoned(text)
    return None


def _parse_naive(text: pl.Series) -> pl.Series:
    whole = _only_matching(text, f"{_DAY}(?:[ T]{_CLOCK})?").str.replace("T", " ", literal=True)
    return whole.str.replace(r"^(.{10})$", "$1 00:00:00").str.to_datetime(_MOMENT, time_unit="us", strict=False)


def _parse_zoned(text: pl.Series) -> pl.Series:
    whole = _only_matching(text, rf"{_DAY}[ T]{_CLOCK}(?:Z|[+-]\d\d:\d\d)").str.replace_many(
        ["T", "Z"], [" ", "+00:00"]
    )
    return whole.str.to_datetime(f"{_MOMENT}%:z", time_unit="us", time_zone="UTC", strict=False)


def _only_matching(text: pl.Series, pattern: str) -> pl.Series:
    fits = text.str.contains(f"^{pattern}$")
    return text if fits.all() else text.set(~fits.fill_null(True), None)


def _within_calendar(values: pl.Series, dtype: pl.Date | pl.Datetime) -> pl.Series:
    """Turns dates or timestamps into text if any is infinite or lies outside the years 1 to 9999."""
    ticks = values.to_physical()
    bits, (first, last) = 64 if isinstance(dtype, pl.Datetime) else 32, calendar_ticks(dtype)
    low, high = ticks.min(), ticks.max()
    if not isinstance(low, int) or not isinstance(high, int) or first <= low <= high <= last:
        return values
    words = ticks.replace_strict(_INFINITIES[bits], default="outside the years 1 to 9999", return_dtype=pl.String)
    farthest = farthest_tick(dtype)
    inside = ticks.is_between(-farthest, farthest).fill_null(True)
    return pl.select(pl.when(inside).then(pl.when(inside).then(values).cast(pl.String)).otherwise(words)).to_series()
