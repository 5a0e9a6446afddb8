"""`FormatReader`, which each format implements, and the steps that the readers share."""

from collections.abc import Collection, Iterator, Sequence
from typing import Protocol

import polars as pl

from metaflow_dagster.datasets.formats.content import FileContent
from metaflow_dagster.delimited.headers import FirstRows
from metaflow_dagster.frames.names import FINGERPRINT, PROBLEM, UNPARSED, source_field
from metaflow_dagster.frames.reading import SourceColumn

ORIGIN = "_origin"  # Int64: where a record starts, as its file's index * LINES_PER_FILE + its line
SKIPPED = "_skipped"  # Int64: how many of the file's records before this one were left out as unchanged
BOOKKEEPING = (ORIGIN, SKIPPED, FINGERPRINT)
NOT_VALUES = (*BOOKKEEPING, PROBLEM, UNPARSED)
LINES_PER_FILE = 2**40
CHUNK_CELLS = 8_000_000


class FormatReader(Protocol):
    """Reads one file of a delivery, or several in a row that have the same columns.

    It raises `Held` for a file that is damaged. A format with typed columns and no header or footer has None for
    `head`, "" for `separator` and nothing in `respelt`.
    """

    @property
    def contents(self) -> list[FileContent]:
        """The files that it reads."""

    @property
    def columns(self) -> tuple[SourceColumn, ...]:
        """The columns, in the order of their fields."""

    @property
    def head(self) -> FirstRows | None:
        """The first rows as they are written, in a format whose header is one of them."""

    @property
    def separator(self) -> str:
        """What stands between the values of a row that is shown as one line. Empty for a format with no footers."""

    @property
    def respelt(self) -> Collection[int]:
        """The positions of the columns in which a value so far was one that release 0.1.0 read differently.

        A key that was stored by that release would no longer be found, so the load checks for those.
        """

    def frames(self) -> Iterator[pl.DataFrame]:
        """Yields frames like a reading's chunks, but with ORIGIN in place of RECORD. There may be none."""


def origin(content: FileContent, line: int) -> int:
    """Gives the ORIGIN of a line of a file."""
    return content.index * LINES_PER_FILE + line


def row_numbers(start: int, count: int, name: str = ORIGIN) -> pl.Series:
    """Gives `count` numbers that rise from `start`."""
    return pl.int_range(start, start + count, dtype=pl.Int64, eager=True).alias(name)


def chunk_rows(columns: int) -> int:
    """Gives how many rows a chunk of so many columns may have."""
    return max(1, CHUNK_CELLS // max(columns, 16))


# Steps that several readers take

_REPEATED = "the header is repeated; remove it, or deliver each table in its own file"


def without_empty_rows(frame: pl.DataFrame) -> pl.DataFrame:
    names = [name for name in frame.columns if name not in BOOKKEEPING]
    if not all(frame[name].has_nulls() for name in names):
        return frame
    return frame.filter(pl.any_horizontal(pl.col(names).is_not_null()))


def mark_repeated_headers(frame: pl.DataFrame, names: Sequence[str], delimiter: str) -> pl.DataFrame:
    """Gives a problem to each row that repeats the header, in any case."""
    named = {source_field(place): name for place, name in enumerate(names) if name}
    field, name = next(iter(named.items()))
    spellings = {name, name.lower(), name.upper(), name.title(), f"\ufeff{name}", f'\ufeff"{name}"'}
    if not any((frame[field] == spelling).any() for spelling in spellings):
        return frame
    same = [
        pl.col(field).str.strip_chars('\ufeff"').str.to_lowercase() == name.lower().strip('"')
        for field, name in named.items()
    ]
    text = pl.concat_str(pl.col(map(source_field, range(len(names)))).fill_null(""), separator=delimiter)
    return with_problem(frame, pl.all_horizontal(same), pl.lit(_REPEATED), text)


def with_problem(frame: pl.DataFrame, bad: pl.Expr, problem: pl.Expr, text: pl.Expr) -> pl.DataFrame:
    """Sets PROBLEM and UNPARSED on the rows where `bad` is true. A row keeps a problem that it already has."""
    added: dict[str, pl.Expr] = {PROBLEM: pl.when(bad).then(problem), UNPARSED: pl.when(bad).then(text)}
    if PROBLEM in frame.columns:
        added = {name: pl.coalesce(name, value) for name, value in added.items()}
    return frame.with_columns(**added)


def with_null_values(frame: pl.DataFrame, null_values: Sequence[str]) -> pl.DataFrame:
    """Makes NULL each text that is one of the dataset's `null_values`."""
    text = pl.col(pl.String).exclude(PROBLEM, UNPARSED)
    return frame.with_columns(pl.when(~text.is_in(null_values)).then(text)) if null_values else frame
