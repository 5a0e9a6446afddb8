"""A reading of a few texts that did not come from a file, so that they can be converted as a file's would be."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import polars as pl

from metaflow_dagster.frames.names import RECORD, source_field
from metaflow_dagster.frames.reading import SourceColumn


@dataclass(frozen=True)
class OneRow:
    place: str
    values: Mapping[str, str]

    @property
    def columns(self) -> tuple[SourceColumn, ...]:
        return tuple(map(SourceColumn, self.values))

    def chunks(self) -> Iterator[pl.DataFrame]:
        texts = (
            pl.Series(source_field(n), [text.strip() or None], pl.String) for n, text in enumerate(self.values.values())
        )
        yield pl.DataFrame([pl.Series(RECORD, [0], pl.Int64), *texts])

    def locate(self, records: Sequence[int]) -> list[str]:
        return [self.place] * len(records)
