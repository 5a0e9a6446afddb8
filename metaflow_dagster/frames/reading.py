"""`Reading`: the columns and rows of one delivery, in the form in which every kind of source gives them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

import polars as pl

from metaflow_dagster.frames.names import RECORD, source_field
from metaflow_dagster.frames.spool import Spool
from metaflow_dagster.metadata.column_types import ColumnType


class Notation(NamedTuple):
    """How the file behind a staging table wrote its numbers and times."""

    canonical: bool
    decimal: str | None
    timezone: str


@dataclass(frozen=True)
class SourceColumn:
    """One column of a source, as the reader found it.

    Its `repr` is part of the fingerprints' salt, so renaming it or an attribute makes stored fingerprints stop
    matching.
    """

    name: str  # as the source spells it, trimmed; may be empty or repeated
    type: ColumnType | None = None  # None: untyped text, trimmed, with empty cells NULL
    origin: Literal["data", "parameter", "date"] = "data"  # path parameters and {date} follow the data's columns
    missing_in: str | None = None  # in a delivery of several files, one that lacks this column
    # Untyped text that the reader wrote from typed cells (JSON, xlsx): its numbers use a point whatever the
    # dataset's `decimal` says, and its dates are ISO 8601 whatever the column's `format` says.
    canonical: bool = False
    notation: Notation | None = None  # set for text that staging has passed on as it was written
    numeric: bool = field(default=False, compare=False)  # known to hold numbers, even if it has no type yet


class Reading(Protocol):
    """The content of one delivery. It can be read any number of times, a chunk at a time."""

    @property
    def place(self) -> str:
        """The file, or the connection and table, as a message names it."""

    @property
    def columns(self) -> tuple[SourceColumn, ...]:
        """The source's columns, in order."""

    def chunks(self) -> Iterator[pl.DataFrame]:
        """Yields the records in source order, from the start on each call. There is at least one chunk, perhaps empty.

        A chunk has RECORD and one `source_field` per column. If one of its records has a problem, it has PROBLEM and
        UNPARSED too, and that record's fields are filled by position as far as they go. A typed column has its type's
        dtype or a finer one (nanoseconds, a time zone), or is String where the source's values may not fit.
        """

    def locate(self, records: Sequence[int]) -> list[str]:
        """Gives where each record starts, as `file:line`. This may read the source again."""


@dataclass
class SpooledReading:
    """A reading whose chunks have been copied to a spool, because its source cannot be read a second time."""

    place: str
    columns: tuple[SourceColumn, ...]
    spool: Spool

    def chunks(self) -> Iterator[pl.DataFrame]:
        return iter(self.spool)

    def locate(self, records: Sequence[int]) -> list[str]:
        return [f"{self.place}, row {record + 1}" for record in records]


def as_chunk(rows: pl.DataFrame, first_record: int) -> pl.DataFrame:
    """Turns a frame into a chunk: names its columns by position, and numbers its rows from `first_record`."""
    fields = [column.alias(source_field(position)) for position, column in enumerate(rows)]
    records = pl.int_range(first_record, first_record + rows.height, dtype=pl.Int64, eager=True)
    return pl.DataFrame([*fields, records.alias(RECORD)])


@dataclass(frozen=True)
class OneRowReading:
    """A reading of one row of texts, such as a key given on the command line, to convert them as a file's would be."""

    place: str
    values: Mapping[str, str]

    @property
    def columns(self) -> tuple[SourceColumn, ...]:
        return tuple(map(SourceColumn, self.values))

    def chunks(self) -> Iterator[pl.DataFrame]:
        texts = (
            pl.Series(source_field(n), [text.strip() or None], pl.String) for n, text in enumerate(self.values.values())
        )
        yield pl.DataFrame([pl.Series(RECORD, [0], pl.Int64), *texts])

    def locate(self, records: Sequence[int]) -> list[str]:
        return [self.place] * len(records)
