"""Reads fixed-width text. It has one column for each range of characters, such as `@1-5`, that the seeds map."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import polars as pl

from metaflow_dagster.datasets.formats.base import chunk_rows, origin, row_numbers
from metaflow_dagster.datasets.formats.content import FileContent
from metaflow_dagster.datasets.formats.csv.fast_path import read_lines
from metaflow_dagster.datasets.formats.csv.trimming import trimmed
from metaflow_dagster.delimited.headers import HEAD_ROWS, count_expected, kind_of, typed_columns
from metaflow_dagster.delimited.layout import no_header_error
from metaflow_dagster.delimited.limits import check_columns
from metaflow_dagster.delimited.lines import without_lone_returns
from metaflow_dagster.errors import Held
from metaflow_dagster.frames.names import PROBLEM, UNPARSED, source_field
from metaflow_dagster.frames.reading import SourceColumn
from metaflow_dagster.metadata.source_cells import character_range
from metaflow_dagster.metadata.specs import DatasetSpec

_LINE = pl.col(UNPARSED)
_DAMAGED = "the record holds NUL characters, so the file may be damaged; deliver it again"


@dataclass
class FixedWidthReader:
    """Reads one fixed-width file."""

    contents: list[FileContent]
    dataset: DatasetSpec
    ranges: dict[str, range]  # by column name; characters are counted from 0
    head: None = None
    separator: str = " "
    respelt: Collection[int] = ()

    @classmethod
    def open(cls, content: FileContent, dataset: DatasetSpec, expected: Collection[str]) -> "FixedWidthReader":
        found = {name: span for name in expected if (span := character_range(name))}
        if not found:
            raise Held(
                f"{content.place}: a fixed-width file does not say where its columns are. "
                "In columns.csv, give each its characters as its source, such as @1-5."
            )
        check_columns(len(found), content.place)
        reader = cls([content], dataset, dict(sorted(found.items(), key=lambda item: (item[1].start, item[1].stop))))
        if dataset.header:
            reader._check_header(expected)
        return reader

    @property
    def columns(self) -> tuple[SourceColumn, ...]:
        return tuple(map(SourceColumn, self.ranges))

    def frames(self) -> Iterator[pl.DataFrame]:
        header = int(self.dataset.header)
        for lines in self._lines():
            for some in lines.slice(header).iter_slices(chunk_rows(len(self.ranges))):
                problem = pl.when(_LINE.str.contains("\0", literal=True)).then(pl.lit(_DAMAGED))
                yield some.with_columns(*self._fields(some), problem.alias(PROBLEM))
            header = 0

    def _fields(self, lines: pl.DataFrame) -> pl.DataFrame:
        spans = enumerate(self.ranges.values())
        fields = lines.select(_LINE.str.slice(span.start, len(span)).alias(source_field(at)) for at, span in spans)
        return fields.select(trimmed(pl.all()))

    def _lines(self) -> Iterator[pl.DataFrame]:
        """Yields the lines below `skip_rows` that are neither blank nor comments. No frame is empty."""
        content, line, skip = self.contents[0], 1, self.dataset.skip_rows or 0
        for data in content.lines():
            texts = read_lines(without_lone_returns(data))
            lines = pl.DataFrame([texts, row_numbers(origin(content, line), len(texts))])
            if self.dataset.comment:
                lines = lines.filter(~_LINE.str.starts_with(self.dataset.comment))
            yield from filter(len, [lines.slice(skip).filter(_LINE.str.contains(r"\S"))])
            line, skip = line + len(texts), max(0, skip - lines.height)

    def _check_header(self, expected: Collection[str]) -> None:
        """Holds the file if its first line may be a record, since the header is skipped and that would lose it."""
        place = self.contents[0].place
        if (lines := next(self._lines(), None)) is None:
            raise no_header_error(place)
        first, *below = self._fields(lines.head(HEAD_ROWS)).fill_null("").rows()
        typed = typed_columns(below)
        words_over_values = bool(typed) and all(first[at] and kind_of(first[at]) == "text" for at in typed)
        if not (words_over_values or count_expected(first, expected)):
            raise Held(
                f"{place}: the first line does not look like a header. Set header to false in datasets.csv, "
                "and skip_rows if any lines come before the records."
            )
