"""Writes a table as a file, a chunk at a time. What cannot be written so that it reads back is held, never cut."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import polars as pl

from metaflow_dagster.datasets.formats.names import format_of
from metaflow_dagster.datasets.writers.base import Target
from metaflow_dagster.datasets.writers.csv import write_csv
from metaflow_dagster.datasets.writers.json import write_json, write_jsonl
from metaflow_dagster.datasets.writers.parquet import write_parquet
from metaflow_dagster.datasets.writers.xlsx import write_xlsx
from metaflow_dagster.frames.dtypes import dtype_of
from metaflow_dagster.frames.names import source_field
from metaflow_dagster.metadata.column_types import ColumnType
from metaflow_dagster.metadata.specs import DatasetSpec

_WRITERS = {"csv": write_csv, "parquet": write_parquet, "json": write_json, "jsonl": write_jsonl, "xlsx": write_xlsx}


def write_file(
    path: Path, name: str, dataset: DatasetSpec, columns: Mapping[str, ColumnType], chunks: Iterable[pl.DataFrame]
) -> None:
    """The chunks hold the columns in order, under any names. `name` is the final name of the file at `path`."""
    write = _WRITERS[format_of(name, dataset, name)]
    write(Target(path, name, dataset, columns), (_typed(chunk, columns) for chunk in chunks if chunk.height))


def _typed(chunk: pl.DataFrame, columns: Mapping[str, ColumnType]) -> pl.DataFrame:
    typed = enumerate(zip(chunk, map(dtype_of, columns.values()), strict=True))
    return pl.DataFrame({source_field(place): values.cast(dtype) for place, (values, dtype) in typed})
