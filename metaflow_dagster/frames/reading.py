"""One delivery's content, as any source gives it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import polars as pl

from metaflow_dagster.metadata.column_types import ColumnType


@dataclass(frozen=True)
class SourceColumn:
    name: str  # as the source spells it, trimmed; may be empty or repeated
    type: ColumnType | None = None  # None: untyped text, trimmed, with empty cells NULL
    origin: Literal["data", "parameter", "date"] = "data"  # path parameters and {date} follow the data's columns
    missing_in: str | None = None  # in a delivery of several files, one that lacks this column
    # Untyped text that the reader wrote from typed cells (JSON, xlsx): its numbers use a point whatever the
    # dataset's `decimal` says, and its dates are ISO 8601 whatever the column's `format` says.
    canonical: bool = False


class Reading(Protocol):
    @property
    def place(self) -> str:
        """The file, or the connection and table, as a message names it."""

    @property
    def columns(self) -> tuple[SourceColumn, ...]: ...

    def chunks(self) -> Iterator[pl.DataFrame]:
        """The records in source order, from the start on each call. There is at least one chunk, perhaps empty.

        A chunk has RECORD and one `source_field` per column. If one of its records has a problem, it has PROBLEM and
        UNPARSED too, and that record's fields are filled by position as far as they go. A typed column has its
        type's dtype or a finer one (nanoseconds, a time zone), or is String where the source's values may not fit.
        """

    def locate(self, records: Sequence[int]) -> list[str]:
        """Where each record starts, as `file:line`. This may read the source again."""
