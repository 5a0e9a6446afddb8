"""Converts a column: one cheap attempt on all of it, more on what is left, and the exact rules on the rest."""

from collections.abc import Iterator
from dataclasses import dataclass

import polars as pl

from metaflow_dagster.conform.conversion import Conversion, Unfit
from metaflow_dagster.conform.quick import TEXT_FIELD, first_attempt, for_text_of, text_attempts
from metaflow_dagster.frames.text import as_text

ROW, WHY = "row", "why"


@dataclass(frozen=True)
class Converted:
    values: pl.Series  # NULL where a value does not fit
    unfit: pl.DataFrame | None = None  # ROW, TEXT_FIELD and WHY of those


def convert(source: pl.Series, conversion: Conversion) -> Converted:
    tried = source.to_frame("source").select(first_attempt("source", source.dtype, conversion)).to_series()
    return finish(source, tried, conversion, masked=False)


def finish(source: pl.Series, tried: pl.Series, conversion: Conversion, masked: bool) -> Converted:
    """Settles the values for which the first attempt, `tried`, gave NULL."""
    if tried.null_count() == source.null_count():
        return Converted(tried)
    rows = (tried.is_null() & source.is_not_null()).arg_true()
    text = as_text(pl.col(TEXT_FIELD), source.dtype).alias(TEXT_FIELD)
    left = pl.DataFrame({ROW: rows, TEXT_FIELD: source.gather(rows)}).with_columns(text)
    conversion = for_text_of(source.dtype, conversion)
    for attempt in text_attempts(conversion)[source.dtype == pl.String :]:
        found = left.select(attempt).to_series()
        tried, left = _filled(tried, left[ROW], found), left.filter(found.is_null())
        if left.is_empty():
            return Converted(tried)
    return _by_the_rules(tried, left, conversion, masked)


def _by_the_rules(tried: pl.Series, left: pl.DataFrame, conversion: Conversion, masked: bool) -> Converted:
    texts = left[TEXT_FIELD].unique()
    values, whys = zip(*_judge(texts.to_list(), conversion, masked), strict=True)
    verdicts = pl.DataFrame([texts, pl.Series("value", values, tried.dtype), pl.Series(WHY, whys, pl.String)])
    left = left.join(verdicts, on=TEXT_FIELD, maintain_order="left")
    unfit = left.drop("value").drop_nulls(WHY)
    return Converted(_filled(tried, left[ROW], left["value"]), None if unfit.is_empty() else unfit)


def _judge(texts: list[str], conversion: Conversion, masked: bool) -> Iterator[tuple[object, str | None]]:
    from metaflow_dagster.conform.exact import convert_value  # its patterns take 4 ms to compile

    for text in texts:
        try:
            yield convert_value(text, conversion), None
        except Unfit as unfit:
            yield None, unfit.sentence(masked)


def _filled(values: pl.Series, rows: pl.Series, found: pl.Series) -> pl.Series:
    if found.null_count() == len(found):
        return values
    if len(found) == len(values):
        return found.alias(values.name)
    places = pl.repeat(None, len(values), dtype=rows.dtype, eager=True)
    places.scatter(rows, pl.int_range(len(rows), dtype=pl.UInt32, eager=True))
    return values.zip_with(values.is_not_null(), found.gather(places))
