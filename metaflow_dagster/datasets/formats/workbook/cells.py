"""Writes cells as text, and records where calamine's value for a cell would mislead.

Calamine holds a sheet as one rectangle, which a single stray cell can make larger than any memory. It gives a formula
that was never calculated as an empty cell or as 0, a number shown as 00081 as 81, and a negative date as a time of day.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import cache
from typing import Any

from python_calamine import CellError

from metaflow_dagster.delimited.dialect import SPACES
from metaflow_dagster.errors import Held
from metaflow_dagster.frames.text import elapsed_time_text

MAX_CELLS = 25_000_000
_BUILT_IN_DATES = {*range(14, 23), *range(27, 37), 45, 47, *range(50, 59), *range(71, 82)}
_BRACKETS = re.compile(r"\[[^]]*\]")

MergedCells = tuple[tuple[int, int], tuple[int, int]]  # the first cell and the last


@dataclass
class SheetScan:
    """What a scan of a sheet found beside its cells' values. Rows and columns are counted from 0."""

    rows: int = 0  # up to the last cell with content
    columns: int = 0
    uncalculated: dict[int, int] = field(default_factory=dict)  # by row, a column with a formula that has no value
    padded: dict[int, dict[int, str]] = field(default_factory=lambda: defaultdict(dict))  # by row and column
    negative_dates: dict[int, dict[int, str]] = field(default_factory=lambda: defaultdict(dict))  # as numbers
    merges: list[MergedCells] | None = None  # None: calamine knows them

    def note_number(self, row: int, column: int, value: float, code: str) -> None:
        """Notes a number if its format `code` makes calamine's value misleading."""
        if value < 0 and is_date_format(code):
            self.negative_dates[row][column] = number_text(value)
        elif value.is_integer() and 0 <= value < 10 ** (padded_digits(code) - 1):
            self.padded[row][column] = str(int(value)).zfill(padded_digits(code))

    def check_size(self, sheet: str, place: str) -> None:
        """Holds a sheet that would be too large for calamine to load."""
        if self.rows * self.columns > MAX_CELLS:
            raise Held(
                f"{place}: the sheet '{sheet}' reaches row {self.rows:,} and column {self.columns:,}, and the limit "
                f"is {MAX_CELLS:,} cells. Delete stray cells far from the table, or deliver it as CSV."
            )


def format_code(number: int, custom: Mapping[int, str]) -> str:
    """Gives the code of a number format. Of the built-in ones, only the dates matter here."""
    return custom.get(number, "yyyy-mm-dd" if number in _BUILT_IN_DATES else "General")


@cache
def padded_digits(code: str) -> int:
    """Tells to how many digits a format such as `00000` or `000-00-0000` pads a number. Any other format gives 1."""
    first = _BRACKETS.sub("", code).partition(";")[0]
    return first.count("0") if re.fullmatch(r'0[-0 \\"]*', first) else 1


@cache
def is_date_format(code: str) -> bool:
    return re.search("[dmyhs]", re.sub(r'"[^"]*"|[\\_].', "", _BRACKETS.sub("", code)), re.IGNORECASE) is not None


def number_text(value: float) -> str:
    """Writes a number in its shortest form, without an exponent unless it is beyond any decimal."""
    text = repr(value)
    return format(Decimal(text), "f") if "e" in text and 1e-20 < abs(value) < 1e38 else text.removesuffix(".0")


_TO_TEXT: dict[type, Callable[[Any], str]] = {
    float: number_text,
    int: str,
    bool: lambda value: "true" if value else "false",
    date: date.isoformat,
    datetime: str,
    time: time.isoformat,
    timedelta: elapsed_time_text,
    CellError: lambda error: error.value,
}


def cell_texts(cells: Sequence[Any]) -> list[str]:
    """Writes the values that calamine gives as trimmed text that loses nothing."""
    return [cell.strip(SPACES) if type(cell) is str else _TO_TEXT[type(cell)](cell) for cell in cells]
