"""What every format gives."""

from collections.abc import Collection, Iterator
from typing import Protocol

import polars as pl

from metaflow_dagster.datasets.formats.content import Content
from metaflow_dagster.delimited.headers import FirstRows
from metaflow_dagster.frames.names import FINGERPRINT, PROBLEM, UNPARSED
from metaflow_dagster.frames.reading import SourceColumn

ORIGIN = "_origin"  # Int64: where a record starts, as its file's index * LINES_PER_FILE + its line
SKIPPED = "_skipped"  # Int64: how many of the file's records before this one were left out as unchanged
BOOKKEEPING = (ORIGIN, SKIPPED, FINGERPRINT)
NOT_VALUES = (*BOOKKEEPING, PROBLEM, UNPARSED)
LINES_PER_FILE = 2**40
CHUNK_CELLS = 8_000_000


class Part(Protocol):
    """One file of a delivery, or several in a row that have the same columns."""

    @property
    def contents(self) -> list[Content]: ...

    @property
    def columns(self) -> tuple[SourceColumn, ...]: ...

    @property
    def head(self) -> FirstRows | None:
        """The first rows as they are written, in a format whose header is one of them."""

    @property
    def separator(self) -> str:
        """What stands between the values of a row that is shown as one line. Empty for a format with no footers."""

    @property
    def respelt(self) -> Collection[int]:
        """The columns in which the frames so far had a value that release 0.1.0 read differently."""

    def frames(self) -> Iterator[pl.DataFrame]:
        """Like a reading's chunks, with ORIGIN in place of RECORD. There may be none."""


def origin(content: Content, line: int) -> int:
    return content.index * LINES_PER_FILE + line


def numbers(start: int, count: int, name: str = ORIGIN) -> pl.Series:
    return pl.int_range(start, start + count, dtype=pl.Int64, eager=True).alias(name)


def chunk_rows(columns: int) -> int:
    return max(1, CHUNK_CELLS // max(columns, 16))
