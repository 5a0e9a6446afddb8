"""What every format gives."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol, TypeVar

import polars as pl

from metaflow_dagster.datasets.formats.content import Content
from metaflow_dagster.frames.reading import SourceColumn

T = TypeVar("T")

ORIGIN = "_origin"  # Int64: where a record starts, as its file's index * LINES_PER_FILE + its line
LINES_PER_FILE = 2**40
CHUNK_CELLS = 8_000_000


class Part(Protocol):
    """One file of a delivery, or several in a row that have the same columns."""

    @property
    def contents(self) -> list[Content]: ...

    @property
    def columns(self) -> tuple[SourceColumn, ...]: ...

    def frames(self) -> Iterator[pl.DataFrame]:
        """Like a reading's chunks, with ORIGIN in place of RECORD. There may be none."""


def origin(content: Content, line: int) -> int:
    return content.index * LINES_PER_FILE + line


def numbers(start: int, count: int, name: str = ORIGIN) -> pl.Series:
    return pl.int_range(start, start + count, dtype=pl.Int64, eager=True).alias(name)


def chunk_rows(columns: int) -> int:
    return max(1, CHUNK_CELLS // max(columns, 16))


def ahead(items: Iterator[T]) -> Iterator[T]:
    """The same items, each made in another thread while the one before it is used."""
    with ThreadPoolExecutor(1, "read-ahead") as pool:
        coming = pool.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = pool.submit(next, items, None)
            yield item
