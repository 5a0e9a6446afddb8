"""Finds the header of one sheet, and gives its records as frames."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from datetime import time
from functools import cached_property
from itertools import islice
from typing import Any

import polars as pl
from python_calamine import CalamineSheet

from metaflow_dagster.datasets.formats.base import (
    ORIGIN,
    chunk_rows,
    mark_repeated_headers,
    origin,
    row_numbers,
    with_problem,
    without_empty_rows,
)
from metaflow_dagster.datasets.formats.content import FileContent
from metaflow_dagster.datasets.formats.workbook.cells import MergedCells, SheetScan, cell_texts
from metaflow_dagster.delimited.headers import HEAD_ROWS, FirstRows, filled_width, find_header
from metaflow_dagster.delimited.layout import default_column_names
from metaflow_dagster.delimited.limits import check_columns
from metaflow_dagster.frames.names import source_field
from metaflow_dagster.metadata.specs import DatasetSpec

_BEYOND = "there is a value outside the header's columns; name its column in the header, or clear it"
_UNCALCULATED = " holds a formula that was never calculated; open the workbook in Excel and save it"


@dataclass
class Sheet:
    """One loaded sheet. Call `find_header` before `frames`."""

    cells: CalamineSheet
    scan: SheetScan
    merges: list[MergedCells]
    dataset: DatasetSpec
    names: tuple[str, ...] = ()
    above: int = 0  # how many rows lie above the first record
    margin: int = 0  # how many columns left of the table hold nothing but titles
    head: FirstRows | None = None
    respelt: set[int] = field(default_factory=set)  # the columns in which a record was corrected

    def find_header(self, expected: Collection[str], place: str) -> None:
        """Sets the column names, and where the table lies on the sheet. An empty sheet gets no names."""
        self.above = self.dataset.skip_rows or 0
        if not (head := self._first_rows()):
            return
        rows, lines, found = list(head.values()), list(head), None
        if not self.dataset.header:
            self.names = default_column_names(len(rows[0]))
        else:
            found = find_header(rows, expected) if self.dataset.skip_rows is None else 0
            found = self._last_header_row(head, found)
            self.margin = min(len(row) - filled_width(row[::-1]) for row in rows[found:])
            self.above, self.names = lines[found], tuple(rows[found][self.margin : filled_width(rows[found])])
        self.head = FirstRows([row[self.margin :] for row in rows], [line - 1 for line in lines], found)
        check_columns(len(self.names), place)

    def frames(self, content: FileContent) -> Iterator[pl.DataFrame]:
        self.respelt.clear()
        rows, line = islice(self._rows(), self.above, None), self.above + 1
        while batch := list(islice(rows, chunk_rows(self.cells.width) // 10 + 1)):
            columns = [cell_texts(cells) for cells in zip(*batch, strict=True)]
            columns = columns[self.margin :] + columns[: self.margin]
            frame = pl.DataFrame([pl.Series(source_field(at), cells, pl.String) for at, cells in enumerate(columns)])
            frame = frame.select(pl.when(pl.all() != "").then(pl.all()))
            yield self._with_problems(frame.with_columns(row_numbers(origin(content, line), len(batch))), content)
            line += len(batch)

    def _last_header_row(self, head: dict[int, list[str]], found: int) -> int:
        """Finds the header's last row. It goes down as far as one of its cells is merged, if those rows have names."""
        lines = list(head)
        last = max((end[0] + 1 for start, end in self.merges if start[0] + 1 == lines[found]), default=0)
        return max(at for at, line in enumerate(lines) if at == found or (line <= last and any(head[line])))

    def _rows(self) -> Iterator[list[Any]]:
        """Yields the rows from the first. Calamine omits empty columns on the left, which count without a header."""
        if self.cells.start is None:
            return iter(())
        rows: Iterator[list[Any]] = self.cells.iter_rows(preserve_errors=True)
        if not self.dataset.header:
            left: list[Any] = [""] * self.cells.start[1]
            rows = (left + row for row in rows)
        plain = not (self.merges or self.scan.padded or self.scan.negative_dates)
        return rows if plain else self._corrected(rows, self.cells.start[1] if self.dataset.header else 0)

    def _corrected(self, rows: Iterator[list[Any]], left: int) -> Iterator[list[Any]]:
        """Applies the scan, and gives a merged cell's value to each of its rows that has anything else in it.

        `left` is the sheet's column at which the rows start.
        """
        starting: dict[int, list[tuple[int, int]]] = {}  # by first row, the column and last row of each tall cell
        for (first, column), (last, _) in self.merges:
            if last > first and column >= left:
                starting.setdefault(first, []).append((column - left, last))
        merged: list[tuple[int, int, Any]] = []
        for number, row in enumerate(rows):
            values = {column - left: text for column, text in self.scan.padded.get(number, {}).items()}
            negative = {column - left: text for column, text in self.scan.negative_dates.get(number, {}).items()}
            values |= {at: text for at, text in negative.items() if type(row[at]) is time}
            merged = [each for each in merged if each[1] >= number]
            if merged and any(cell != "" for cell in row):
                values |= {at: value for at, _, value in merged if value != ""}
            for at, value in values.items():
                row[at] = value
                self.respelt.update([at - self.margin] if number >= self.above else ())
            merged += [(at, last, row[at]) for at, last in starting.get(number, ()) if at < len(row)]
            yield row

    def _first_rows(self) -> dict[int, list[str]]:
        """Gives the first rows by number, with each run of empty ones cut to one."""
        head: dict[int, list[str]] = {}
        filled = 0
        for number, cells in enumerate(islice(self._rows(), self.above, None), self.above + 1):
            empty = cells.count("") == len(cells) or not any(cell_texts(cells))
            if not empty or any(head.get(number - 1, ())):
                head[number] = cell_texts(cells)
            filled += not empty
            if filled == HEAD_ROWS:
                break
        return head

    @cached_property
    def _uncalculated(self) -> dict[int, str]:
        return {row: f"{_column_letters(column)}{row + 1}" for row, column in self.scan.uncalculated.items()}

    def _with_problems(self, frame: pl.DataFrame, content: FileContent) -> pl.DataFrame:
        """Drops empty rows, and marks those with an uncalculated formula, a stray value or a repeated header."""
        extras = frame.columns[len(self.names) : -1]
        text = pl.concat_str(pl.col(frame.columns[:-1]).fill_null(""), separator="\t")
        if self._uncalculated:
            cell = (pl.col(ORIGIN) - origin(content, 1)).replace_strict(self._uncalculated, default=None)
            frame = with_problem(frame, cell.is_not_null(), "the cell " + cell + _UNCALCULATED, text)
        frame = without_empty_rows(frame)
        if extras:
            beyond = pl.any_horizontal(pl.col(extras).is_not_null())
            frame = with_problem(frame, beyond, pl.lit(_BEYOND), text).drop(extras)
        return mark_repeated_headers(frame, self.names, "\t") if self.dataset.header else frame


def _column_letters(column: int) -> str:
    """Gives a column's name, such as AB."""
    return (_column_letters(column // 26 - 1) if column >= 26 else "") + chr(ord("A") + column % 26)
