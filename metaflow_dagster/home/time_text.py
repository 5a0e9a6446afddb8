"""Formats dates and times exactly. Python's own types have no nanoseconds, no year past 9999 and no infinity."""

import polars as pl

from metaflow_dagster.errors import UsageError
from metaflow_dagster.frames.dtypes import FARTHEST_DAY, ticks_a_day


def time_text(column: pl.Series, separator: str = " ") -> pl.Series:
    """Formats a column as ISO 8601, with `separator` between date and time. Other types stay as they are."""
    if isinstance(column.dtype, pl.Datetime):
        layout = f"%Y-%m-%d{separator}%H:%M:%S%.f{'%:z' if column.dtype.time_zone else ''}"
        return _format(column, layout, 2**63 - 1, ticks_a_day(column.dtype))
    if column.dtype == pl.Date:
        return _format(column, "%Y-%m-%d", 2**31 - 1, 1)
    if column.dtype == pl.Time:
        return column.dt.to_string("%H:%M:%S%.f")
    return column.dt.to_string("iso") if column.dtype == pl.Duration else column


def _format(column: pl.Series, layout: str, infinity: int, per_day: int) -> pl.Series:
    """Formats by `layout`. `infinity` is the number that stands for it: the largest that the type can hold."""
    frame, number = column.to_frame("v"), pl.col("v").to_physical()
    finite = number.is_between(-infinity, infinity, closed="none")
    if frame.select((finite & ((number // per_day).abs() > FARTHEST_DAY)).any()).item():
        raise UsageError("A date lies more than 250,000 years away, too far to be printed. Cast it to text in a query.")
    endless = pl.when(number > 0).then(pl.lit("infinity")).when(number < 0).then(pl.lit("-infinity"))
    text = pl.when(finite).then("v").dt.to_string(layout)
    return frame.select(pl.coalesce(text, endless).alias(column.name)).to_series()
