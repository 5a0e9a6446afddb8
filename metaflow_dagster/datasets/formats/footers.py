"""Handles the end of a text file or sheet: drops its footer, checks the row count in it, and notices a total row."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import polars as pl

from metaflow_dagster.datasets.formats.base import LINES_PER_FILE, NOT_VALUES, ORIGIN, SKIPPED, FormatReader
from metaflow_dagster.datasets.formats.content import FileContent
from metaflow_dagster.delimited.headers import kind_of
from metaflow_dagster.errors import Held, NeedsOption
from metaflow_dagster.frames.names import FINGERPRINT, UNPARSED
from metaflow_dagster.metadata.specs import DatasetSpec

Row = dict[str, Any]  # by field

_TOTAL = (
    r"(?i)^\W*(?:(?:grand|sub|overall|report)[ -]?)?(?:totals?|totale|totaal|totalt|totaux|sum|summe|summa|suma|soma"
    r"|somme|gesamt\w*|insgesamt|razem|celkem|toplam|yhteensä|i alt|итого|всего|合計|合计|总计|総計|합계)\b"
)
_FILE = pl.col(ORIGIN) // LINES_PER_FILE
_VALUES = pl.exclude(NOT_VALUES)
_ROUNDING = 1e-4  # by how much of itself a total may miss the sum of rounded values


class Footers:
    """Takes the footer off each file of one reader, and keeps it."""

    def __init__(self, reader: FormatReader, dataset: DatasetSpec) -> None:
        self._reader, self._dataset = reader, dataset
        self._footers: dict[int, list[Row]] = {}  # by file
        self._checked = False

    def data(self, frames: Iterator[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        """Yields the frames without footers, and then holds a file with a wrong count or a total in its last row."""
        if not self._reader.separator:
            yield from frames
            return
        last_rows: dict[int, Row] = {}
        counts: Counter[int] = Counter()
        for frame in filter(len, self._without_footers(frames)):
            one_file = frame[ORIGIN][0] // LINES_PER_FILE == frame[ORIGIN][-1] // LINES_PER_FILE
            ends = frame.tail(1) if one_file else frame.filter(_FILE.ne_missing(_FILE.shift(-1)))
            last_rows |= {row[ORIGIN] // LINES_PER_FILE: row for row in ends.to_dicts()}
            if self._dataset.footer_count:
                counts.update(dict(frame.group_by(_FILE).len().iter_rows()))
            yield frame
        if not self._checked:
            for content in self._reader.contents if self._dataset.footer_count else ():
                self._check_count(content, counts[content.index] + last_rows.get(content.index, {}).get(SKIPPED, 0))
            if self._dataset.skip_footer != 0:
                self._check_for_totals({file: row for file, row in last_rows.items() if _is_labelled_total(row)})
            self._checked = True

    def dropped(self, content: FileContent) -> pl.DataFrame | None:
        """Gives the footer of a file that has been read."""
        if not (rows := self._footers.get(content.index)):
            return None
        schema = {field: pl.Int64 if field == ORIGIN else pl.String for row in rows for field in row}
        return pl.DataFrame(rows, schema)

    def _without_footers(self, frames: Iterator[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        if not (count := self._dataset.footer_rows):
            yield from frames
            return
        waiting: list[pl.DataFrame] = []  # the last rows so far, which may turn out to be a footer
        for frame in frames:
            frame = pl.concat([*waiting, frame], how="diagonal")
            is_data = _FILE.eq_missing(_FILE.shift(-count))
            yield frame.filter(is_data)
            last, footers = frame.filter(~is_data), dict[int, list[Row]]()
            for row in last.drop(FINGERPRINT, SKIPPED, strict=False).to_dicts():
                footers.setdefault(row[ORIGIN] // LINES_PER_FILE, []).append(row)
            self._footers |= footers
            waiting = [last.filter(_FILE.eq(_FILE.last()))]

    def _check_count(self, content: FileContent, count: int) -> None:
        """Holds the file unless its footer states this many rows, in the place that `footer_count` matches."""
        pattern = self._dataset.footer_count or ""
        for row in self._footers.get(content.index, ()):
            line = row.get(UNPARSED) or self._reader.separator.join(value or "" for value in _values(row).values())
            if (found := re.search(pattern, line)) and (digits := re.sub("[^0-9]", "", found[1] or "")):
                if (digits.lstrip("0") or "0") == str(count):
                    return
                raise Held(
                    f"{content.place}:{row[ORIGIN] % LINES_PER_FILE}: the footer counts {found[1]} rows, and the file "
                    f"has {count:,}. Deliver it again, or correct footer_count in datasets.csv."
                )
        raise Held(
            f"{content.place}: /{pattern}/ finds no count at the end, so the file may be cut short. "
            "Deliver it again, or correct footer_count or skip_footer in datasets.csv."
        )

    def _check_for_totals(self, labelled: dict[int, Row]) -> None:
        """Holds a file whose last row is `labelled` as a total and does add up, with or without the subtotals.

        This reads the files once more.
        """
        figures = {file: _numbers_in(row) for file, row in labelled.items()}
        if not (fields := list({field for each in figures.values() for field in each})):
            return
        last = _FILE.replace_strict({file: row[ORIGIN] for file, row in labelled.items()}, default=None)
        subtotal = pl.any_horizontal(_VALUES.str.contains(_TOTAL)).fill_null(False)
        sums = pl.concat(
            frame.filter(pl.col(ORIGIN) < last).group_by(_FILE, subtotal=subtotal).agg(_sums(fields))
            for frame in self._reader.frames()
        )
        for content in (content for content in self._reader.contents if figures.get(content.index)):
            above = sums.filter(pl.col(ORIGIN) == content.index)
            totals = pl.DataFrame([figures[content.index]]).select(_sums(list(figures[content.index])))
            for name, total in totals.row(0, named=True).items():
                candidates = (above[name].sum(), above[name].filter(~above["subtotal"]).sum())
                if total and any(math.isclose(total, each, rel_tol=_ROUNDING) for each in candidates):
                    raise self._ends_in_total(content, labelled[content.index])

    def _ends_in_total(self, content: FileContent, row: Row) -> Held:
        count = self._dataset.footer_rows + 1
        keep = ", or to 0 if the row is data" if count == 1 else ""
        return NeedsOption(
            f"{content.place}:{row[ORIGIN] % LINES_PER_FILE}: the last row is a total of the rows above it. "
            f"Set skip_footer to {count} in datasets.csv{keep}.",
            {"skip_footer": str(count)},
        )


def _values(row: Row) -> dict[str, str | None]:
    return {field: value for field, value in row.items() if field not in NOT_VALUES}


def _is_labelled_total(row: Row) -> bool:
    return any(re.match(_TOTAL, value) for value in _values(row).values() if value)


def _numbers_in(row: Row) -> dict[str, str]:
    return {field: value for field, value in _values(row).items() if value and kind_of(value) == "number"}


def _sums(fields: list[str]) -> Iterator[pl.Expr]:
    """Sums each field under both decimal marks, since a total must be noticed even if `decimal` is not declared."""
    for field in fields:
        sign = pl.when(pl.col(field).str.contains(r"[-(\u2212]")).then(-1).otherwise(1)
        for mark in ".,":
            digits = pl.col(field).str.replace_all(f"[^0-9{mark}]", "").str.replace(",", ".", literal=True)
            yield (digits.cast(pl.Float64, strict=False) * sign).sum().alias(field + mark)
