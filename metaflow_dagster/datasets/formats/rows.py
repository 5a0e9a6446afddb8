"""Rows of a sheet or of delimited text that are not data: empty ones, the header again, and the footer."""

from collections.abc import Iterable, Iterator, Sequence

import polars as pl

from metaflow_dagster.datasets.formats.base import LINES_PER_FILE, ORIGIN
from metaflow_dagster.frames.names import PROBLEM, UNPARSED, source_field

_REPEATED = "the header is repeated; remove it, or deliver each table in its own file"


def without_empty(frame: pl.DataFrame) -> pl.DataFrame:
    names = [name for name in frame.columns if name != ORIGIN]
    if not all(frame[name].has_nulls() for name in names):
        return frame
    return frame.filter(pl.any_horizontal(pl.col(names).is_not_null()))


def mark_headers(frame: pl.DataFrame, names: Sequence[str], delimiter: str) -> pl.DataFrame:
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
    """A row keeps a problem that it already has."""
    added: dict[str, pl.Expr] = {PROBLEM: pl.when(bad).then(problem), UNPARSED: pl.when(bad).then(text)}
    if PROBLEM in frame.columns:
        added = {name: pl.coalesce(name, value) for name, value in added.items()}
    return frame.with_columns(**added)


def without_footers(frames: Iterable[pl.DataFrame], count: int) -> Iterator[pl.DataFrame]:
    """Drops the last `count` rows of each file."""
    if not count:
        yield from frames
        return
    file = pl.col(ORIGIN) // LINES_PER_FILE
    waiting: list[pl.DataFrame] = []
    for frame in frames:
        frame = pl.concat([*waiting, frame], how="diagonal")
        yield frame.filter(file == file.shift(-count))
        waiting = [frame.tail(count)]
