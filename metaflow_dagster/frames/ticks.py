"""The ranges of dates and timestamps, in the numbers that Polars keeps them as."""

from datetime import date

import polars as pl

FARTHEST_DAY = 94_000_000  # from 1970: about as far as Polars can write a date
_EPOCH = date(1970, 1, 1).toordinal()
_TICKS_A_DAY = {"ms": 86_400 * 10**3, "us": 86_400 * 10**6, "ns": 86_400 * 10**9}
_LAST_FINITE = 2**63 - 2


def ticks_a_day(dtype: pl.Date | pl.Datetime) -> int:
    return _TICKS_A_DAY[dtype.time_unit] if isinstance(dtype, pl.Datetime) else 1


def calendar_ticks(dtype: pl.Date | pl.Datetime) -> tuple[int, int]:
    """The first and the last in the years 1 to 9999."""
    unit = ticks_a_day(dtype)
    first, last = (date.min.toordinal() - _EPOCH) * unit, (date.max.toordinal() + 1 - _EPOCH) * unit - 1
    return max(first, -_LAST_FINITE), min(last, _LAST_FINITE)


def farthest_tick(dtype: pl.Date | pl.Datetime) -> int:
    """How far from 1970, either way, Polars can write a value."""
    return min(FARTHEST_DAY * ticks_a_day(dtype), _LAST_FINITE)
