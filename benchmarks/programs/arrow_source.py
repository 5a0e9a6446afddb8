"""A Python source of Arrow data. mfd and dlt both call `batches`."""

import tomllib
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet


def batches(folder: str, table: str) -> Iterator[pa.RecordBatch]:
    for file in sorted(Path(folder, table).glob("*.parquet")):
        yield from pyarrow.parquet.ParquetFile(file).iter_batches(100_000)


def for_mfd(table: str) -> Iterator[pa.RecordBatch]:
    settings = tomllib.loads(Path("metadata_seeds/settings.toml").read_text())
    return batches(settings["connections"]["input"]["url"], table)
