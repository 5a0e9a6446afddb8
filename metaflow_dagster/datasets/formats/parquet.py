"""A Parquet file, in its own types."""

import glob
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

from metaflow_dagster.datasets.formats.base import chunk_rows, numbers, origin
from metaflow_dagster.datasets.formats.content import Content
from metaflow_dagster.datasets.formats.spelling import as_json, as_text
from metaflow_dagster.delimited.limits import check_columns
from metaflow_dagster.errors import Held
from metaflow_dagster.frames.dtypes import dtype_of, type_of
from metaflow_dagster.frames.names import source_field
from metaflow_dagster.frames.reading import SourceColumn

_SMALL_BYTES = 2**18


@dataclass
class ParquetPart:
    contents: list[Content]
    columns: tuple[SourceColumn, ...]
    scan: pl.LazyFrame

    @classmethod
    def open(cls, content: Content) -> "ParquetPart":
        with _readable(content):
            source = content.random_access()
            scan = pl.scan_parquet(source, glob=False, hive_partitioning=False)
            schema = scan.collect_schema()
        columns = tuple(column for name, dtype in schema.items() for column in _columns(name, dtype))
        check_columns(len(columns), content.place)
        if timed := [place for place, dtype in enumerate(schema.dtypes()) if re.search(r"\bTime\b", str(dtype))]:
            _refuse_end_of_day(content, source, {place: schema.names()[place] for place in timed})
        return cls([content], columns, scan)

    def frames(self) -> Iterator[pl.DataFrame]:
        content, row = self.contents[0], 1
        with _readable(content):
            for batch in self._batches():
                leaves = (leaf for values in batch for leaf in _leaves(values))
                fields = [_plain(leaf).alias(source_field(place)) for place, leaf in enumerate(leaves)]
                yield pl.DataFrame([*fields, numbers(origin(content, row), batch.height)])
                row += batch.height
        content.digest()

    def _batches(self) -> Iterator[pl.DataFrame]:
        rows = chunk_rows(len(self.columns))
        if self.contents[0].size < _SMALL_BYTES and (whole := self.scan.head(rows).collect()).height < rows:
            return iter([whole])
        return self.scan.collect_batches(chunk_size=rows // 2)


@contextmanager
def _readable(content: Content, also: type[Exception] = OSError) -> Iterator[None]:
    try:
        yield
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError, also) as fault:
        raise Held(
            f"{content.place}: this cannot be read as Parquet ({str(fault).partition(chr(10))[0]}). "
            "Deliver it again, or set format in datasets.csv."
        ) from None


def _refuse_end_of_day(content: Content, source: Path | bytes, columns: Mapping[int, str]) -> None:
    """Polars reads the time 24:00 as NULL, so DuckDB looks for it."""
    import duckdb

    tests = ", ".join(f"bool_or(contains(#{place + 1}::text, '24:00:00'))" for place in columns)
    with TemporaryDirectory() as folder, duckdb.connect() as engine, _readable(content, duckdb.Error):
        path = source if isinstance(source, Path) else Path(folder, "unpacked")
        if isinstance(source, bytes):
            path.write_bytes(source)
        query = f"SELECT {tests} FROM read_parquet($1, hive_partitioning = false)"
        (found,) = engine.execute(query, [glob.escape(str(path))]).fetchall()
    for name in compress(columns.values(), found):
        raise Held(f"{content.place}: '{name}' holds the time 24:00, which cannot be stored. Deliver it as text.")


def _columns(name: str, dtype: pl.DataType) -> Iterator[SourceColumn]:
    if isinstance(dtype, pl.Struct):
        for inner, inner_dtype in dtype.to_schema().items():
            yield from _columns(f"{name}.{inner}", inner_dtype)  # type: ignore[arg-type]
    else:
        yield SourceColumn(name.strip(), type_of(pl.Float64() if dtype.is_float() else dtype))


def _leaves(values: pl.Series) -> Iterator[pl.Series]:
    if isinstance(values.dtype, pl.Struct):
        for inner in values.alias("values").struct.unnest():
            yield from _leaves(inner)
    else:
        yield values.alias("values")


def _plain(values: pl.Series) -> pl.Series:
    dtype = values.dtype
    if dtype.is_nested():
        return as_json(values)
    if isinstance(dtype, pl.Datetime):
        return values.dt.cast_time_unit("us") if dtype.time_unit == "ms" else values
    if dtype.is_float() and dtype != pl.Float64:
        # By way of its shortest spelling, so that 0.1 does not become 0.10000000149.
        return values.cast(pl.String).cast(pl.Float64)
    target = dtype_of(type_of(dtype))
    if dtype == target:
        return values
    return as_text(values) if target == pl.String or dtype == pl.Int128 else values.cast(target)
