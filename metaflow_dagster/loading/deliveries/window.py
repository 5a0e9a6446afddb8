"""The rows that a watermark will read again. They are known by a hash of each value, counting duplicates."""

from collections.abc import Iterable, Sequence

import polars as pl

from metaflow_dagster.frames.names import RECORD, source_field
from metaflow_dagster.frames.reading import SourceColumn
from metaflow_dagster.loading.deliveries.digests import encoded
from metaflow_dagster.loading.deliveries.marks import spelt
from metaflow_dagster.merge.row_hash import stable_hashes

_OCCURRENCE = "_occurrence"


def hashes(chunks: Iterable[pl.DataFrame], columns: Sequence[SourceColumn]) -> pl.DataFrame:
    """Column by column, so that the rows can still be known after a column is added or dropped."""
    return pl.concat(rows.select(RECORD, *(_hashed(rows, columns, n) for n in range(len(columns)))) for rows in chunks)


def repeated(
    chunks: Iterable[pl.DataFrame], columns: Sequence[SourceColumn], mark: int, window: pl.DataFrame
) -> pl.Series:
    """The records that the window had. `mark` is the position of the watermark's column."""
    marks = window[_name(columns[mark])].unique().implode()
    again = hashes((rows.filter(_hashed(rows, columns, mark).is_in(marks)) for rows in chunks), columns)
    shared = [name for name in again.columns if name != RECORD and name in window.columns]
    numbered = pl.int_range(pl.len()).over(shared).alias(_OCCURRENCE)
    return again.with_columns(numbered).join(window.with_columns(numbered), [*shared, _OCCURRENCE], "semi")[RECORD]


def _hashed(rows: pl.DataFrame, columns: Sequence[SourceColumn], position: int) -> pl.Series:
    values = spelt(rows[source_field(position)], columns[position]).to_frame("value")
    twin = any(_name(other) == _name(columns[position]) for other in columns[:position])
    name = f"{position}{_name(columns[position])}" if twin else _name(columns[position])
    return stable_hashes(encoded(values, ["value"])).cast(pl.String).alias(name)


def _name(column: SourceColumn) -> str:
    return f".{column.name.casefold()}"
