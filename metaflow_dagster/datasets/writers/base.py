"""What every writer is given."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, cast

import polars as pl

from metaflow_dagster.datasets.formats.names import is_gzip
from metaflow_dagster.metadata.column_types import ColumnType
from metaflow_dagster.metadata.specs import DatasetSpec


@dataclass(frozen=True)
class Target:
    path: Path
    name: str
    dataset: DatasetSpec
    columns: Mapping[str, ColumnType]

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Packs what is written if the name asks for it. Equal content gives equal bytes."""
        with self.path.open("wb") as file:
            if not is_gzip(self.name):
                yield file
                return
            from isal import igzip

            with igzip.IGzipFile("", "wb", fileobj=file, mtime=0) as packed:  # type: ignore[no-untyped-call]
                yield cast(IO[bytes], packed)

    def zoned(self, chunk: pl.DataFrame) -> pl.DataFrame:
        """Marks timestamps as UTC where the dataset would take a bare one for local time."""
        if self.dataset.timezone == "UTC":
            return chunk
        return chunk.with_columns(pl.col(pl.Datetime).dt.replace_time_zone("UTC"))
