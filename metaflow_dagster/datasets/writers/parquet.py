"""Parquet."""

from collections.abc import Iterable
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

import polars as pl

from metaflow_dagster.datasets.formats.names import is_gzip
from metaflow_dagster.datasets.writers.base import Target
from metaflow_dagster.frames.dtypes import dtype_of


def write_parquet(target: Target, chunks: Iterable[pl.DataFrame]) -> None:
    """Polars cannot add to a file, and would pull chunks from another thread, so several wait on disk first."""
    compression: Literal["gzip", "zstd"] = "gzip" if is_gzip(target.name) else "zstd"
    named = (pl.DataFrame(dict(zip(target.columns, target.zoned(chunk), strict=True))) for chunk in chunks)
    first = list(islice(named, 2))
    with target.path.open("wb") as file:
        if len(first) < 2:
            (first[0] if first else _empty(target)).write_parquet(file, compression=compression)
            return
        with TemporaryDirectory(prefix="mfd-", ignore_cleanup_errors=True) as folder:
            paths = [_parked(chunk, Path(folder, str(place))) for place, chunk in enumerate(chain(first, named))]
            pl.scan_ipc(paths, glob=False).sink_parquet(file, compression=compression)


def _empty(target: Target) -> pl.DataFrame:
    return target.zoned(pl.DataFrame(schema={name: dtype_of(each) for name, each in target.columns.items()}))


def _parked(chunk: pl.DataFrame, path: Path) -> Path:
    chunk.write_ipc(path, compression="lz4")
    return path
