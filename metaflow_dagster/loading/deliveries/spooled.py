"""A reading of a source that can be read only once, or not while other things are."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import polars as pl

from metaflow_dagster.frames.names import RECORD, source_field
from metaflow_dagster.frames.reading import SourceColumn
from metaflow_dagster.frames.spool import Spool


@dataclass
class Spooled:
    place: str
    columns: tuple[SourceColumn, ...]
    spool: Spool

    def chunks(self) -> Iterator[pl.DataFrame]:
        return iter(self.spool)

    def locate(self, records: Sequence[int]) -> list[str]:
        return [f"{self.place}, row {record + 1}" for record in records]


def as_chunk(rows: pl.DataFrame, first_record: int) -> pl.DataFrame:
    fields = [column.alias(source_field(position)) for position, column in enumerate(rows)]
    records = pl.int_range(first_record, first_record + rows.height, dtype=pl.Int64, eager=True)
    return pl.DataFrame([*fields, records.alias(RECORD)])
