"""Whole columns of dates and times from text. Each attempt gives the exact value, or NULL where it is not sure."""

from collections.abc import Iterator
from datetime import date, datetime, time

import polars as pl

from metaflow_dagster.conform.conversion import Conversion
from metaflow_dagster.conform.epochs import MICROSECONDS, epoch_attempts
from metaflow_dagster.conform.layouts import Layout, layout_of

_DAY = "[1-9][0-9]{3}-[0-9]{2}-[0-9]{2}"
_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_EXACT_FRACTION, _ANY_FRACTION = r"\.[0-9]{1,6}0{0,3}", r"\.[0-9]{1,9}"
_CLOCK = f"{_MINUTE}:[0-5][0-9](?:{_EXACT_FRACTION})?"
_OFFSET = "(?:Z|[+-](?:[01][0-9]|2[0-3])(?::?[0-5][0-9])?)"
_ISO = (  # shape and layout, the likeliest first
    (f"{_DAY} {_CLOCK}", "%Y-%m-%d %H:%M:%S%.f"),
    (f"{_DAY}T{_CLOCK}", "%Y-%m-%dT%H:%M:%S%.f"),
    (f"{_DAY}T{_CLOCK}{_OFFSET}", "%Y-%m-%dT%H:%M:%S%.f%#z"),
    (f"{_DAY} {_CLOCK} ?{_OFFSET}", "%Y-%m-%d %H:%M:%S%.f %#z"),
    (_DAY, "%Y-%m-%d"),
    (f"{_DAY} {_MINUTE}", "%Y-%m-%d %H:%M"),
    (f"{_DAY}T{_MINUTE}", "%Y-%m-%dT%H:%M"),
)
_ZONE_RULES_KNOWN = (datetime(1970, 1, 2), datetime(2099, 1, 1))  # Polars has no summer time after that


def attempts(text: pl.Expr, conversion: Conversion) -> Iterator[pl.Expr]:
    if conversion.canonical or not conversion.formats:
        yield from _iso(text, conversion)
    if conversion.type.kind != "time":
        yield from _by_formats(text, conversion)


def from_local(moments: pl.Expr, conversion: Conversion) -> pl.Expr:
    """Timestamps without a zone, as the conversion's date or timestamp."""
    if conversion.type.kind == "date":
        return pl.when(moments.dt.time() == time()).then(moments.dt.date())
    if conversion.timezone == "UTC":
        return moments
    known = pl.when(moments.is_between(*_ZONE_RULES_KNOWN)).then(moments)
    zoned = known.dt.replace_time_zone(conversion.timezone, ambiguous="null", non_existent="null")
    return zoned.dt.convert_time_zone("UTC").dt.replace_time_zone(None)


def _iso(text: pl.Expr, conversion: Conversion) -> Iterator[pl.Expr]:
    if conversion.type.kind == "time":
        yield _shaped(_cut(text, conversion), _CLOCK).str.to_time("%H:%M:%S%.f", strict=False, cache=False)
        return
    if conversion.type.kind == "date" and not conversion.formats:
        day = text.str.to_date("%Y-%m-%d", strict=False, cache=False)
        yield pl.when((text.str.len_bytes() == 10) & day.is_between(date(1000, 1, 1), date.max)).then(day)
    for shape, layout in _ISO:
        taken = shape if conversion.keeps_digits else shape.replace(_EXACT_FRACTION, _ANY_FRACTION)
        yield from _parse(_shaped(text, taken), layout, conversion)


def _cut(text: pl.Expr, conversion: Conversion) -> pl.Expr:
    return text if conversion.keeps_digits else text.str.replace("([.,][0-9]{6})[0-9]+", "${1}")


def _by_formats(text: pl.Expr, conversion: Conversion) -> Iterator[pl.Expr]:
    """A value is only ever read by the first format whose shape it has."""
    if conversion.canonical and conversion.formats:
        text = pl.when(~text.str.contains("^[0-9]{4}-[0-9]{2}-[0-9]{2}|^[0-9]{2}:")).then(text)
    for name in conversion.formats:
        if name in MICROSECONDS:
            yield from epoch_attempts(text, name) if conversion.type.kind == "timestamp" else ()
            text = pl.when(~text.str.contains("^[-+.0-9eE]+$")).then(text)
            continue
        layout = layout_of(name)
        if layout.for_polars is None:
            return
        given = _cut(text, conversion) if "%f" in layout.tokens else text
        yield from (_in_sure_years(value, layout) for value in _read(given, layout, conversion))
        text = pl.when(~given.str.contains(f"^{layout.shape}$")).then(text)


def _read(text: pl.Expr, layout: Layout, conversion: Conversion) -> Iterator[pl.Expr]:
    return _parse(_shaped(text, layout.shape), layout.for_polars or "", conversion)


def _in_sure_years(values: pl.Expr, layout: Layout) -> pl.Expr:
    """Polars has a year 0, and reads 69 as 2069 where POSIX says 1969."""
    return pl.when(values.dt.year().is_between(*((1970, 2067) if "%y" in layout.tokens else (2, 9998)))).then(values)


def _shaped(text: pl.Expr, shape: str) -> pl.Expr:
    return pl.when(text.str.contains(f"^{shape}$")).then(text)


def _parse(text: pl.Expr, layout: str, conversion: Conversion) -> Iterator[pl.Expr]:
    moments = text.str.to_datetime(layout, time_unit="us", strict=False, cache=False)
    if "%#z" not in layout:
        yield from_local(moments, conversion)
    elif conversion.type.kind == "timestamp":
        utc = moments.dt.replace_time_zone(None)
        yield pl.when(utc <= datetime.max).then(utc)
