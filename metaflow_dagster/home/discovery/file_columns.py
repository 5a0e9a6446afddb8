"""The columns of a set of files, with types judged on every row."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import polars as pl

from metaflow_dagster.conform.conversion import Conversion
from metaflow_dagster.conform.inference import Evidence, infer_types, sound_chunks
from metaflow_dagster.errors import Held
from metaflow_dagster.frames.names import RECORD, source_field
from metaflow_dagster.frames.reading import Reading
from metaflow_dagster.home.discovery.draft import DraftColumn
from metaflow_dagster.metadata.column_types import BIGINT, INT, MAX_PRECISION, TEXT, ColumnType

_ROOMY_DIGITS = 14  # before the decimal mark
_VALUE = re.compile(r"-?\d[\d.:\- ]*|true|false")
_PERIOD = re.compile(r"(19|20)\d\d(-\d\d){0,2}")  # as a header, over a column of numbers


def columns_of(reading: Reading) -> tuple[DraftColumn, ...]:
    """All but {date}, which comes last."""
    columns = [column for column in reading.columns if column.origin != "date"]
    if not any(column.origin == "data" for column in columns):
        raise Held(f"{reading.place}: it has no columns.")
    untyped = {
        n: Evidence(Conversion(TEXT, canonical=column.canonical), None)
        for n, column in enumerate(columns)
        if column.type is None and column.origin == "data"
    }
    types = {n: _roomy(kind) for n, kind in infer_types(reading, untyped).items() if untyped[n].needs}
    return tuple(
        DraftColumn(column.name, column.type or types.get(n, TEXT), optional=column.missing_in is not None)
        for n, column in enumerate(columns)
    )


def header_is_data(columns: Sequence[DraftColumn]) -> bool:
    """Whether every column of numbers or dates is headed by one more of them."""
    typed = [column for column in columns if column.type and column.type != TEXT and column.header]
    periods = all(_PERIOD.fullmatch(c.header) and c.type and c.type.kind != "date" for c in typed)
    return not periods and all(_VALUE.fullmatch(column.header) for column in typed)


def values_of(reading: Reading, headers: Mapping[int, str]) -> Iterator[pl.DataFrame]:
    """RECORD, and some of one file's columns as text, under their positions in the whole set."""
    own = {column.name.casefold(): n for n, column in enumerate(reading.columns) if column.origin != "date"}
    found = {n: own.get(header.casefold()) for n, header in headers.items()}
    fields = {source_field(n): pl.lit(None) if at is None else pl.col(source_field(at)) for n, at in found.items()}
    for chunk in sound_chunks(reading):
        yield chunk.with_columns(**fields).select(RECORD, pl.col(list(fields)).cast(pl.String))


def _roomy(kind: ColumnType) -> ColumnType:
    """A declared type is not widened by later files, so it leaves room for them."""
    if kind.kind == "decimal":
        return replace(kind, precision=min(MAX_PRECISION, max(kind.precision, _ROOMY_DIGITS + kind.scale)))
    return BIGINT if kind == INT else kind
