"""A sheet's rows, its header, and its records as frames."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import polars as pl
from python_calamine import CalamineSheet

from metaflow_dagster.datasets.formats import rows as table_rows
from metaflow_dagster.datasets.formats.base import ORIGIN, chunk_rows, numbers, origin
from metaflow_dagster.datasets.formats.content import Content
from metaflow_dagster.datasets.formats.xlsx.cells import spelt
from metaflow_dagster.delimited.headers import HEAD_ROWS, extent, find_header
from metaflow_dagster.delimited.layout import numbered
from metaflow_dagster.delimited.limits import check_columns
from metaflow_dagster.frames.names import source_field
from metaflow_dagster.metadata.specs import DatasetSpec

_BEYOND = "there is a value outside the header's columns; name its column in the header, or clear it"
_UNCALCULATED = " holds a formula that was never calculated; open the workbook in Excel and save it"


@dataclass
class Sheet:
    cells: CalamineSheet
    uncalculated: dict[int, str]
    dataset: DatasetSpec
    names: tuple[str, ...] = ()
    above: int = 0  # how many rows lie above the first record
    margin: int = 0  # how many columns left of the table hold nothing but titles

    def find_header(self, expected: Collection[str], place: str) -> None:
        self.above = self.dataset.skip_rows or 0
        if not (head := self._head()):
            return
        rows = list(head.values())
        if not self.dataset.header:
            self.names = numbered(len(rows[0]))
        else:
            found = find_header(rows, expected) if self.dataset.skip_rows is None else 0
            self.margin = min(len(row) - extent(row[::-1]) for row in rows[found:])
            self.above, self.names = list(head)[found], tuple(rows[found][self.margin : extent(rows[found])])
        check_columns(len(self.names), place)

    def frames(self, content: Content) -> Iterator[pl.DataFrame]:
        rows, line = islice(self._rows(), self.above, None), self.above + 1
        while batch := list(islice(rows, chunk_rows(self.cells.width) // 10 + 1)):
            columns = [spelt(cells) for cells in zip(*batch, strict=True)]
            columns = columns[self.margin :] + columns[: self.margin]
            frame = pl.DataFrame([pl.Series(source_field(at), cells, pl.String) for at, cells in enumerate(columns)])
            frame = frame.select(pl.when(pl.all() != "").then(pl.all()))
            yield self._data(frame.with_columns(numbers(origin(content, line), len(batch))), content)
            line += len(batch)

    def _rows(self) -> Iterator[list[Any]]:
        """From the first row. The library leaves out empty columns on the left, which count if there is no header."""
        if self.cells.start is None:
            return iter(())
        left: list[Any] = [] if self.dataset.header else [""] * self.cells.start[1]
        return (left + row for row in self.cells.iter_rows(preserve_errors=True))

    def _head(self) -> dict[int, list[str]]:
        """The first rows by number, with each run of empty ones cut to one."""
        head: dict[int, list[str]] = {}
        filled = 0
        for number, cells in enumerate(islice(self._rows(), self.above, None), self.above + 1):
            empty = cells.count("") == len(cells) or not any(spelt(cells))
            if not empty or any(head.get(number - 1, ())):
                head[number] = spelt(cells)
            filled += not empty
            if filled == HEAD_ROWS:
                break
        return head

    def _data(self, frame: pl.DataFrame, content: Content) -> pl.DataFrame:
        extras = frame.columns[len(self.names) : -1]
        text = pl.concat_str(pl.col(frame.columns[:-1]).fill_null(""), separator="\t")
        if self.uncalculated:
            cell = (pl.col(ORIGIN) - origin(content, 0)).replace_strict(self.uncalculated, default=None)
            frame = table_rows.with_problem(frame, cell.is_not_null(), "the cell " + cell + _UNCALCULATED, text)
        frame = table_rows.without_empty(frame)
        if extras:
            beyond = pl.any_horizontal(pl.col(extras).is_not_null())
            frame = table_rows.with_problem(frame, beyond, pl.lit(_BEYOND), text).drop(extras)
        return table_rows.mark_headers(frame, self.names, "\t") if self.dataset.header else frame
