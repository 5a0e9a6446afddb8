"""The standard text form of a value: a decimal point, ISO 8601, hexadecimal bytes, and JSON for nested values."""

from collections.abc import Mapping
from datetime import datetime, timedelta

import polars as pl

from metaflow_dagster.frames.dtypes import calendar_ticks, farthest_tick


def as_text(values: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    """Writes values of any type in the standard text form."""
    if dtype == pl.String:
        return values
    if isinstance(dtype, pl.Date | pl.Datetime):
        return _date_as_text(values, dtype)
    if dtype == pl.Time:
        return _trim_fraction(values.dt.to_string("%H:%M:%S%.9f"))
    if dtype == pl.Binary:
        return values.bin.encode("hex")
    if dtype == pl.Duration:
        return values.dt.to_string("iso")
    if dtype.is_nested():
        wrapped = pl.struct(values.alias("v")).struct.json_encode()
        return pl.when(values.is_not_null()).then(wrapped.str.strip_prefix('{"v":').str.strip_suffix("}"))
    return values.cast(pl.String)


def in_calendar(values: pl.Expr, dtype: pl.Date | pl.Datetime) -> pl.Expr:
    """Tells whether each value lies in the years 1 to 9999. Databases also have infinite dates."""
    return values.to_physical().is_between(*calendar_ticks(dtype))


def _date_as_text(values: pl.Expr, dtype: pl.Date | pl.Datetime) -> pl.Expr:
    """Writes dates or timestamps, with words such as `infinity` for those that Polars cannot write."""
    ticks, infinity = values.to_physical(), 2**31 - 1 if isinstance(dtype, pl.Date) else 2**63 - 1
    farthest = farthest_tick(dtype)
    known = pl.when(ticks.is_between(-farthest, farthest)).then(values)
    if isinstance(dtype, pl.Date):
        text = known.dt.to_string("%Y-%m-%d")
    else:
        text = _trim_fraction(known.dt.to_string("%Y-%m-%d %H:%M:%S%.9f"))
        text = text + known.dt.to_string("%:z") if dtype.time_zone else text
    words = {"infinity": ticks == infinity, "-infinity": ticks == -infinity}
    words |= {"after 9999": ticks > farthest, "before 0001": ticks < -farthest}
    return pl.coalesce(text, *(pl.when(applies).then(pl.lit(word)) for word, applies in words.items()))


def _trim_fraction(text: pl.Expr) -> pl.Expr:
    return text.str.strip_chars_end("0").str.strip_suffix(".")


def key_text(values: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    """Writes a part of a key for the ledger, in a form that stays the same if its column is widened later."""
    return without_trailing_zeros(as_text(values, dtype), dtype)


def without_trailing_zeros(text: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    """Removes what a wider type would add to a value's text: `1.50` becomes `1.5`, and a time of midnight goes."""
    if not (dtype.is_decimal() or dtype.is_float() or dtype in (pl.Datetime, pl.Time)):
        return text
    return text.str.replace(r"(\.\d*[1-9])0+$|\.0+$", "$1").str.strip_suffix(" 00:00:00")


def widened(rows: pl.DataFrame, dtypes: Mapping[str, pl.DataType], strict: bool = True) -> pl.DataFrame:
    """Casts the fields that `dtypes` names, with the result that widening their columns in the warehouse has."""
    differing = ((name, own) for name, own in rows.schema.items() if dtypes.get(name, own) != own)
    return rows.with_columns(
        as_text(pl.col(name), own).alias(name)
        if dtypes[name] == pl.String
        else pl.col(name).cast(dtypes[name], strict=strict)
        for name, own in differing
    )


def elapsed_time_text(value: timedelta) -> str:
    """Writes a length of time as Excel and MySQL show it: it may be negative, and its hours go past 24."""
    minutes, rest = divmod(abs(value), timedelta(minutes=1))
    seconds = (datetime.min + rest).time().isoformat()[6:]
    return f"{'-' if value < timedelta() else ''}{minutes // 60:02}:{minutes % 60:02}:{seconds}"
