"""What the readers do alike to rows: drop empty ones, mark a repeated header, and apply `null_values`."""

from collections.abc import Sequence

import polars as pl

from metaflow_dagster.datasets.formats.base import BOOKKEEPING
from metaflow_dagster.frames.names import PROBLEM, UNPARSED, source_field

_REPEATED = "the header is repeated; remove it, or deliver each table in its own file"


def without_empty(frame: pl.DataFrame) -> pl.DataFrame:
    names = [name for name in frame.columns if name not in BOOKKEEPING]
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


def with_nulls(frame: pl.DataFrame, null_values: Sequence[str]) -> pl.DataFrame:
    text = pl.col(pl.String).exclude(PROBLEM, UNPARSED)
    return frame.with_columns(pl.when(~text.is_in(null_values)).then(text)) if null_values else frame
