"""A cell's value as text that loses nothing."""

from collections.abc import Callable, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any

from python_calamine import CellError

from metaflow_dagster.delimited.dialect import SPACES


def number_text(value: float) -> str:
    text = repr(value)
    return format(Decimal(text), "f") if "e" in text and 1e-20 < abs(value) < 1e38 else text.removesuffix(".0")


def _duration(value: timedelta) -> str:
    """As Excel shows it: the hours go past 24."""
    minutes, rest = divmod(abs(value), timedelta(minutes=1))
    seconds = (datetime.min + rest).time().isoformat()[6:]
    return f"{'-' if value < timedelta() else ''}{minutes // 60:02}:{minutes % 60:02}:{seconds}"


_SPELLINGS: dict[type, Callable[[Any], str]] = {
    float: number_text,
    int: str,
    bool: lambda value: "true" if value else "false",
    date: date.isoformat,
    datetime: str,
    time: time.isoformat,
    timedelta: _duration,
    CellError: lambda error: error.value,
}


def spelt(cells: Sequence[Any]) -> list[str]:
    return [cell.strip(SPACES) if type(cell) is str else _SPELLINGS[type(cell)](cell) for cell in cells]
