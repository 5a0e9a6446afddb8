"""Works out the options of datasets.csv under which a set of files reads right, and says why for each."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any, TypeVar

import polars as pl

from metaflow_dagster.conform.column_names import listed
from metaflow_dagster.datasets.files import FileReading, read_files
from metaflow_dagster.datasets.formats.json.envelopes import lists_of_objects
from metaflow_dagster.datasets.stores.base import SourceFile, Store
from metaflow_dagster.delimited.headers import FirstRows, Row, filled_width, looks_like_data
from metaflow_dagster.errors import Held, NeedsOption
from metaflow_dagster.frames.names import PROBLEM, RECORD, source_field
from metaflow_dagster.frames.reading import SourceColumn
from metaflow_dagster.home.discovery import file_headers
from metaflow_dagster.metadata.seed_files import DATASETS
from metaflow_dagster.metadata.specs import DatasetSpec

T = TypeVar("T")

_LONGEST_FOOTER = 30
_ODD_SEPARATOR = re.compile(r"[\x01-\x08~^¦:]+| {2,}")


@dataclass
class FileOptions:
    """Finds the options for one set of files. `dataset` gains each option as it is found."""

    store: Store
    files: Sequence[SourceFile]
    dataset: DatasetSpec
    declared: Collection[str] = ()  # options that the user has set, which stay
    cells: dict[str, str] = field(default_factory=dict)  # the options that were found
    notes: list[str] = field(default_factory=list)
    labels: Sequence[str] = ()  # the columns' names, where the header has several rows
    _top: tuple[DatasetSpec, tuple[SourceColumn, ...], FirstRows | None] | None = None  # as that dataset reads it

    def set(self, why: str, **cells: str) -> bool:
        """Sets options and notes why. Returns False, setting none, if the user has declared one of them."""
        if not cells.keys().isdisjoint(self.declared):
            return False
        values: dict[str, Any] = {name: DATASETS.by_name[name].parse(cell) for name, cell in cells.items()}
        self.dataset, self.cells = replace(self.dataset, **values), self.cells | cells
        shown = (f"{name} is {cell}" if cell.isalnum() else f"{name} is '{cell}'" for name, cell in cells.items())
        self.notes.append(f"{why}, so {' and '.join(shown)}.")
        return True

    def read(self, use: Callable[[FileReading], T], files: Sequence[SourceFile] | None = None) -> T:
        """Calls `use` on a reading of the files. If a hold names an option that fixes it, sets that and retries."""
        while True:
            try:
                with read_files(self.store, files or self.files, self.dataset) as reading:
                    return use(reading)
            except NeedsOption as need:
                why = str(need).partition(". Set ")[0].rpartition(": ")[2]
                if "skip_footer" in need.options and not all(map(self._ends_in_total, self.files)):
                    raise Held(f"{need} But not all the files of {self.dataset.path} end so.") from None
                if need.options.items() <= self.cells.items() or not self.set(why, **need.options):
                    raise

    @property
    def columns(self) -> tuple[SourceColumn, ...]:
        """The columns of the first file."""
        return self._read_top()[0]

    def find_top(self) -> None:
        """Finds from the first file where the records start: comments, titles, the header or a JSON envelope."""
        if not self._head():
            self._find_records()
            return
        if self._is_text and (head := self._head()) and file_headers.starts_with_comments(head):
            self.set("the first lines start with #", comment="#")
        if self._is_text and (head := self._head()) and any("\\N" in row for row in head.rows):
            self.set("\\N seems to stand for NULL", escape="\\")
        if (head := self._head()) and head.header is not None:
            self._find_header(head, head.header)
        if self._is_text and (head := self._head()):
            self._check_for_separator(head)

    def find_end(self) -> None:
        """Reads every record, to find escapes and a footer. Notes the records that are still bad."""
        found = self.read(_scan)
        if "set escape" in found.problem and self._improves(found, escape="\\"):
            self.set("a backslash escapes quotes or separators", escape="\\")
            found = self.read(_scan)
        notes = {self.read(_scan, [file]).notes for file in self.files} if len(self.files) > 1 else {found.notes}
        if len(notes) == 1 and (count := notes.pop()) and self._head():
            self.set(f"a footer seems to start at {found.note}", skip_footer=str(count + self.dataset.footer_rows))
            found = self.read(_scan)
        elif any(notes) and self._head():
            self.notes.append("some of the files end in lines of notes, which would load as records.")
        elif found.nearly_empty and "skip_footer" not in self.declared and self._head():
            self.notes.append(
                "the last lines are nearly empty, and were taken for records. If they are notes, set skip_footer to "
                f"{found.nearly_empty + self.dataset.footer_rows}."
            )
        if found.bad:
            bad = "1 record is" if found.bad == 1 else f"{found.bad:,} records are"
            self.notes.append(f"{bad} bad, which will hold the load. {found.problem}.")

    @property
    def _is_text(self) -> bool:
        return not self.columns[0].canonical

    def _head(self) -> FirstRows | None:
        return self._read_top()[1]

    def _read_top(self) -> tuple[tuple[SourceColumn, ...], FirstRows | None]:
        """Returns the first file's columns and first rows.

        They are cached, since opening a workbook reads all of it.
        """
        if self._top is None or self._top[0] is not self.dataset:
            columns, heads = self.read(lambda reading: (reading.columns, reading.heads()), self.files[:1])
            self._top = self.dataset, columns, next((head for _, head in heads[:1] if head.rows), None)
        return self._top[1:]

    def _ends_in_total(self, file: SourceFile) -> bool:
        """Whether the file's last record looks like a row of totals."""
        try:
            with read_files(self.store, [file], self.dataset) as reading:
                reading.endings()
        except NeedsOption:
            return True
        return False

    def _improves(self, found: "_Scan", **cells: Any) -> bool:
        """Whether these options give fewer bad records than were `found`."""
        try:
            with read_files(self.store, self.files, replace(self.dataset, **cells)) as reading:
                return _scan(reading).bad < found.bad
        except Held:
            return False

    def _find_records(self) -> None:
        """Sets `records` for a JSON file that is one object with a list of objects, most likely an envelope."""
        values = self.read(_only_record, self.files[:1]) if self.dataset.records is None else {}
        for path in list(lists_of_objects(values))[:1]:
            if self._improves(_Scan(bad=1), records=path):
                others = listed([name for name in values if name != path], 4)
                why = f"the records seem to be in the array '{path}'" + (f" (left out: {others})" if others else "")
                self.set(why, records=path)

    def _find_header(self, head: FirstRows, header: int) -> None:
        """Checks the reader's choice of header row.

        Sets `header` or `skip_rows` if it seems wrong, and notes doubts.
        """
        free = "skip_rows" not in self.declared
        lower = file_headers.lower_header(head) if free else None
        if lower is None and looks_like_data(head.rows[header], head.body):
            skip = {"skip_rows": str(head.skips[header])} if header and free else {}
            if self.set("it seems to have no header", header="false", **skip):
                self.notes.append("name its columns in columns.csv.")
                return
        found = header if lower is None else lower
        uppers = file_headers.upper_rows(head, found)
        if free and (doubtful := file_headers.doubtful_records(head, found, bool(uppers))):
            self.notes.append(
                f"{_shown(head.rows[doubtful[-1]])} was taken for a record. If it belongs to the header, set header to "
                f"false and skip_rows to {head.skips[doubtful[-1]] + 1}, and map the columns by position, as #1."
            )
        if uppers:
            self._join_header_rows(head, found, uppers)
        elif lower is not None:
            self.set(f"the header seems to be {_shown(head.rows[lower])}", skip_rows=str(head.skips[lower]))
        elif any(map(any, head.rows[:header])):
            self.notes.append(f"the header seems to be {_shown(head.rows[header])}. What is above it is passed over.")
        elif head.body and not file_headers.is_clearly_header(head) and "header" not in self.declared:
            self.notes.append(
                f"nothing shows whether {_shown(head.rows[header])} is the header. If it is a record, set header to "
                "false; if it is a title, set skip_rows."
            )

    def _join_header_rows(self, head: FirstRows, header: int, uppers: Sequence[Row]) -> None:
        """Sets the options and `labels` for a header of several rows.

        The lowest row is read as the header, unless it lacks the last column's name.
        """
        labels = file_headers.joined_names([*uppers, head.rows[header]])
        why = f"the header has {len(uppers) + 1} rows, which were joined into the columns' names"
        if len(labels) > filled_width(head.rows[header]):
            done = self.set(why, header="false", skip_rows=str(head.skips[header] + 1))
        else:
            done = self.set(why, skip_rows=str(head.skips[header]))
        self.labels = labels if done else ()

    def _check_for_separator(self, head: FirstRows) -> None:
        """Notes a file of one column whose lines all seem to have several."""
        if "delimiter" in self.declared or any(len(row) > 1 for row in head.rows):
            return
        marks = [set(_ODD_SEPARATOR.findall(re.sub(" {3,}", "  ", row[0]))) for row in head.rows if any(row)]
        for mark in sorted(set.intersection(*marks))[:1] if len(marks) > 1 else ():
            remedy = "set format to fixed" if mark.isspace() else f"set delimiter to {mark!a}"
            self.notes.append(f"it was read as one column. If it has several, {remedy} in datasets.csv.")


@dataclass
class _Scan:
    """What reading all the records has shown."""

    bad: int = 0  # how many records the reader could not take
    problem: str = ""  # the first of those, with its place
    notes: int = 0  # how many of the last records look like lines of notes
    note: str = ""  # the first of those
    nearly_empty: int = 0  # how many of the last records have far fewer values than those above, and so may be notes


def _scan(reading: FileReading) -> _Scan:
    """Reads every record, to count the bad ones and to find lines of notes at the end."""
    found, first, tail = _Scan(), None, pl.DataFrame()
    for chunk in reading.chunks():
        if PROBLEM in chunk:
            bad = chunk.filter(pl.col(PROBLEM).is_not_null())
            found.bad, first = found.bad + bad.height, first or bad.select(RECORD, PROBLEM).row(0)
        tail = pl.concat([tail, chunk.tail(_LONGEST_FOOTER)], how="diagonal_relaxed").tail(_LONGEST_FOOTER)
    if first:
        found.problem = f"{reading.locate([first[0]])[0]}: {first[1]}"
    fields = [source_field(at) for at, column in enumerate(reading.columns) if column.origin == "data"]
    last_rows = tail.to_dicts()
    sparse = list(takewhile(lambda row: _is_sparse(row, fields), reversed(last_rows)))
    while sparse and not (sparse[-1].get(PROBLEM) or _has_words(sparse[-1], fields)):
        sparse.pop()
    if len(sparse) < tail.height and any(_has_words(row, fields) for row in sparse):
        found.notes, found.note = len(sparse), _shown([str(sparse[-1][name] or "") for name in fields])
    found.nearly_empty = _nearly_empty_at_end(last_rows, fields)
    return found


def _nearly_empty_at_end(rows: Sequence[dict[str, Any]], fields: Sequence[str]) -> int:
    """Counts the last rows that fill at most a third of the columns. Gives 0 if such rows also occur further up."""
    empty = [3 * _filled(row, fields) <= len(fields) for row in rows]
    count = sum(empty)
    return count if 0 < count < len(rows) and all(empty[-count:]) else 0


def _is_sparse(row: dict[str, Any], fields: Sequence[str]) -> bool:
    """Whether a record fills so few of the columns that it may be a line of notes."""
    filled = _filled(row, fields)
    return 2 * filled <= len(fields) if row.get(PROBLEM) else filled == 1 and len(fields) > 2


def _filled(row: dict[str, Any], fields: Sequence[str]) -> int:
    """Counts the record's values that are not NULL."""
    return sum(row[name] is not None for name in fields)


def _has_words(row: dict[str, Any], fields: Sequence[str]) -> bool:
    """Whether a record reads like `Source: survey` or a sentence. If it lacks fields, `END` will do."""
    pattern = r"[^\W\d]{3}" if row.get(PROBLEM) else r"\w: \S|(\S+ +){3}\S"
    return any(isinstance(row[name], str) and re.search(pattern, row[name]) for name in fields)


def _only_record(reading: FileReading) -> dict[str, str | None]:
    """The values of a JSON file's only record, by name. Empty for any other file."""
    data = [column.name for column in reading.columns if column.canonical]
    if not data or (chunk := next(reading.chunks())).height != 1:
        return {}
    return {name: chunk[source_field(at)].item() for at, name in enumerate(data)}


def _shown(row: Row) -> str:
    """Quotes the start of a row, for a note."""
    cells = [cell[:30] for cell in row if cell]
    return "'{}'".format(", ".join(cells[:4]) + ", ..." * (len(cells) > 4))
