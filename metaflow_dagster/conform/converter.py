"""Converts a column to a type, exactly.

One cheap attempt of `vectorized` runs on all the values, and its other attempts on those that are left. Each distinct
value that remains goes to `scalar`, which converts it or says why it cannot.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import polars as pl

from metaflow_dagster.conform.conversion import Conversion, ConversionError
from metaflow_dagster.conform.vectorized import TEXT_FIELD, first_attempt, for_text_of, text_attempts
from metaflow_dagster.frames.text import as_text

ROW, WHY = "row", "why"


@dataclass(frozen=True)
class Converted:
    """A converted column, with the values that did not convert."""

    values: pl.Series  # NULL where a value did not convert
    failures: pl.DataFrame | None = None  # ROW, TEXT_FIELD and WHY of those


def convert(source: pl.Series, conversion: Conversion) -> Converted:
    """Converts a column. A value that does not convert exactly becomes NULL, and is listed with the reason."""
    tried = source.to_frame("source").select(first_attempt("source", source.dtype, conversion)).to_series()
    return convert_remaining(source, tried, conversion, masked=False)


def convert_remaining(source: pl.Series, tried: pl.Series, conversion: Conversion, masked: bool) -> Converted:
    """Converts the values for which the first attempt, `tried`, gave NULL. If `masked`, no reason shows a value."""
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
    return _convert_one_by_one(tried, left, conversion, masked)


def _convert_one_by_one(tried: pl.Series, left: pl.DataFrame, conversion: Conversion, masked: bool) -> Converted:
    texts = left[TEXT_FIELD].unique()
    values, whys = zip(*_value_or_reason(texts.to_list(), conversion, masked), strict=True)
    verdicts = pl.DataFrame([texts, pl.Series("value", values, tried.dtype), pl.Series(WHY, whys, pl.String)])
    left = left.join(verdicts, on=TEXT_FIELD, maintain_order="left")
    failures = left.drop("value").drop_nulls(WHY)
    return Converted(_filled(tried, left[ROW], left["value"]), None if failures.is_empty() else failures)


def _value_or_reason(texts: list[str], conversion: Conversion, masked: bool) -> Iterator[tuple[object, str | None]]:
    from metaflow_dagster.conform.scalar import convert_value  # its patterns take 4 ms to compile

    for text in texts:
        try:
            yield convert_value(text, conversion), None
        except ConversionError as error:
            yield None, error.sentence(masked)


def _filled(values: pl.Series, rows: pl.Series, found: pl.Series) -> pl.Series:
    """Puts the values `found` at these `rows`, where `values` has NULL."""
    if found.null_count() == len(found):
        return values
    if len(found) == len(values):
        return found.alias(values.name)
    places = pl.repeat(None, len(values), dtype=rows.dtype, eager=True)
    places.scatter(rows, pl.int_range(len(rows), dtype=pl.UInt32, eager=True))
    return values.zip_with(values.is_not_null(), found.gather(places))
