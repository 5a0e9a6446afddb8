"""A database's values in one form, whichever way a read gave them.

One odd value, such as a zero date, makes a read give its whole column as text, and SQLite's types follow its values.
"""

import polars as pl

from metaflow_dagster.datasets.databases.fitting import as_text, comparable
from metaflow_dagster.frames.reading import SourceColumn

_OFFSET = r":\d\d(?:\.\d+)?(?:Z|[+-]\d\d:\d\d)$"


def is_zoned(values: pl.Series) -> bool:
    if isinstance(values.dtype, pl.Datetime):
        return values.dtype.time_zone is not None
    return values.dtype == pl.String and values.str.contains(_OFFSET).any()


def ordered(values: pl.Series, column: SourceColumn) -> pl.Series:
    """As marks: dates and times in UTC to the microsecond, and NULL for what has no place in the order."""
    typed = comparable(values, column)
    if isinstance(typed.dtype, pl.Date | pl.Datetime):
        return typed.cast(pl.Datetime("us"))
    return typed.set(~typed.is_finite().fill_null(True), None) if typed.dtype.is_float() else typed


def spelt(values: pl.Series, column: SourceColumn) -> pl.Series:
    """As the text by which a value is known when it is read again."""
    typed = comparable(values, column)
    text = as_text(typed.cast(pl.Datetime("us")) if isinstance(typed.dtype, pl.Datetime) else typed)
    if values.dtype == pl.String:
        text = text.fill_null(values)
    numeric = typed.dtype.is_numeric() or (typed.dtype == pl.String and column.canonical)
    return text.str.replace(r"(\.\d*[1-9])0+$|\.0+$", "$1") if numeric else text


def before(marks: pl.Series, start: object) -> pl.Series:
    """Which marks come before `start` for certain. Databases agree on the order of texts only if just digits differ."""
    if start is None or marks.null_count() == marks.len():
        return pl.repeat(False, marks.len(), eager=True)
    mark, limit = pl.col("mark"), pl.lit(start)
    earlier = mark < limit
    if isinstance(start, str):
        earlier &= mark.str.replace_all("[0-9]", "0") == limit.str.replace_all("[0-9]", "0")
    return marks.to_frame("mark").select(earlier.fill_null(False)).to_series()
