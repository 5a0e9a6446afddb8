"""A database's values in one form, whichever way a read gave them.

One odd value, such as a zero date, makes a read give its whole column as text, and SQLite's types follow its values.
"""

from datetime import datetime

import polars as pl

from metaflow_dagster.frames.reading import SourceColumn

_ZONED = ("%F %T%.f%#z", "%F %R%#z")
_PLAIN = ("%F %T%.f", "%F %R", "%F")
_OFFSET = r":\d\d(?:\.\d+)? ?(?:Z|[+-]\d\d(?::?\d\d)?)$"
_NUMBERS = ("int", "bigint", "decimal", "double")


def is_moment(column: SourceColumn) -> bool:
    return column.type is not None and column.type.kind in ("date", "timestamp")


def _is_number(column: SourceColumn) -> bool:
    return column.type is not None and column.type.kind in _NUMBERS


def is_zoned(values: pl.Series) -> bool:
    if isinstance(values.dtype, pl.Datetime):
        return values.dtype.time_zone is not None
    return values.dtype == pl.String and values.str.contains(_OFFSET).any()


def ordered(values: pl.Series, column: SourceColumn) -> pl.Series:
    """As marks: times in UTC to the microsecond, and NULL for what has no place in the order."""
    if is_moment(column):
        moments = _moments(values)
        return moments.set(~moments.is_between(datetime.min, datetime.max).fill_null(True), None)
    if _is_number(column) and values.dtype == pl.String:
        return values.cast(pl.Decimal(38, 12), strict=False)
    return values.set(~values.is_finite().fill_null(True), None) if values.dtype.is_float() else values


def spelt(values: pl.Series, column: SourceColumn) -> pl.Series:
    """As something to hash, by which a value is known when it is read again."""
    if is_moment(column):
        text = _moments(values).to_physical().cast(pl.String)
        return text.fill_null(values) if values.dtype == pl.String else text
    if values.dtype == pl.Boolean:
        return values.cast(pl.Int8)
    if _is_number(column):
        return values.cast(pl.String).str.replace(r"(\.\d*[1-9])0+$|\.0+$", "$1")
    return values


def _moments(values: pl.Series) -> pl.Series:
    if values.dtype == pl.String:
        return values.to_frame("text").select(_parsed(pl.col("text")).alias(values.name)).to_series()
    if is_zoned(values):
        values = values.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
    return values.cast(pl.Datetime("us"))


def _parsed(text: pl.Expr) -> pl.Expr:
    text = text.str.replace("T", " ", literal=True)
    zoned = (text.str.to_datetime(layout, time_unit="us", strict=False) for layout in _ZONED)
    plain = (text.str.to_datetime(layout, time_unit="us", strict=False) for layout in _PLAIN)
    return pl.coalesce(*(moments.dt.replace_time_zone(None) for moments in zoned), *plain)


def before(marks: pl.Series, start: object) -> pl.Series:
    """Which marks come before `start` for certain. Databases agree on the order of texts only if just digits differ."""
    if start is None or marks.null_count() == marks.len():
        return pl.repeat(False, marks.len(), eager=True)
    mark, limit = pl.col("mark"), pl.lit(start)
    earlier = mark < limit
    if isinstance(start, str):
        earlier &= mark.str.replace_all("[0-9]", "0") == limit.str.replace_all("[0-9]", "0")
    return marks.to_frame("mark").select(earlier.fill_null(False)).to_series()
