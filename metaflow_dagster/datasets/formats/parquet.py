"""Reads Parquet files in their own types, with Polars or, where that would misread them, with DuckDB."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import duckdb
import polars as pl

from metaflow_dagster.datasets.formats import parquet_by_duckdb as by_duckdb
from metaflow_dagster.datasets.formats.base import chunk_rows, origin, row_numbers
from metaflow_dagster.datasets.formats.content import FileContent
from metaflow_dagster.datasets.formats.spooling import DeliverySpool
from metaflow_dagster.datasets.formats.value_text import as_file_text, as_json
from metaflow_dagster.delimited.limits import check_columns
from metaflow_dagster.errors import Held
from metaflow_dagster.frames.dtypes import dtype_of, type_of
from metaflow_dagster.frames.names import source_field
from metaflow_dagster.frames.reading import SourceColumn
from metaflow_dagster.metadata.column_types import UUID

MAX_EXPANSION = 2000  # times the file's size ...
FREE_EXPANSION_BYTES = 2**30  # ... once this much is unpacked
FRAME_BYTES = 2**27
_SMALL_BYTES = 2**18


@dataclass
class ParquetReader:
    """Reads one Parquet file."""

    contents: list[FileContent]
    columns: tuple[SourceColumn, ...]
    batches: Callable[[], Iterator[pl.DataFrame]]
    respelt: Collection[int] = ()
    head: None = None
    separator: str = ""

    @classmethod
    def open(cls, content: FileContent, path: Path, described: by_duckdb.Description | None = None) -> "ParquetReader":
        """Reads the schema, and chooses between Polars and DuckDB. `path` has the file's bytes, unpacked."""
        with _holding_if_damaged(content):
            stored, unpacked = described or by_duckdb.describe(path)
            _check_size(unpacked, content)
            _refuse_end_of_day(content, path, stored)
            if any(column.needs_duckdb for column in stored):
                return cls._by_duckdb(content, by_duckdb.Scan(path, content.place, stored))
            scan = pl.scan_parquet(path, glob=False, hive_partitioning=False)
            schema = scan.collect_schema()
        columns = tuple(column for name, dtype in schema.items() for column in _leaf_columns(name, dtype))
        check_columns(len(columns), content.place)
        return cls([content], columns, partial(_batches, scan, chunk_rows(len(columns)), content.size))

    @classmethod
    def _by_duckdb(cls, content: FileContent, scan: by_duckdb.Scan) -> "ParquetReader":
        columns: list[SourceColumn] = []
        respelt: list[int] = []
        for stored, dtype in zip(scan.columns, scan.schema().dtypes(), strict=True):
            own = list(_leaf_columns(stored.name, dtype))
            if "UUID" in stored.types or "JSON" in stored.types:
                respelt += range(len(columns), len(columns) + len(own))
            if "UUID" in stored.types and not stored.nested:
                own = [replace(own[0], type=UUID)]
            columns += own
        check_columns(len(columns), content.place)
        _check_size(size := scan.text_bytes(), content)
        rows = chunk_rows(len(columns)) // 2 if size < FREE_EXPANSION_BYTES else 2**14
        return cls([content], tuple(columns), partial(scan.batches, rows), respelt)

    def frames(self) -> Iterator[pl.DataFrame]:
        content, row = self.contents[0], 1
        with _holding_if_damaged(content):
            for batch in self._limited_batches():
                fields = [leaf.alias(source_field(place)) for place, leaf in enumerate(flat_columns(batch))]
                yield pl.DataFrame([*fields, row_numbers(origin(content, row), batch.height)])
                row += batch.height
        content.digest()

    def _limited_batches(self) -> Iterator[pl.DataFrame]:
        """Cuts batches to FRAME_BYTES. A repeated text takes no room in a batch, but does once it is converted."""
        total = 0
        for batch in self.batches():
            size = int(batch.estimated_size())
            _check_size(total := total + size, self.contents[0])
            yield from batch.iter_slices(max(1, batch.height * FRAME_BYTES // max(size, FRAME_BYTES)))


def open_together(contents: Sequence[FileContent], spool: DeliverySpool) -> list[ParquetReader]:
    """Opens several files, with one query for all their schemas."""
    paths = list(map(spool.unpacked, contents))
    described = by_duckdb.describe_together(paths)
    return [
        ParquetReader.open(content, path, described.get(path)) for content, path in zip(contents, paths, strict=True)
    ]


def _batches(scan: pl.LazyFrame, rows: int, size: int) -> Iterator[pl.DataFrame]:
    """Reads a file of `size` bytes in batches of at most `rows` rows. A small file is read in one go."""
    if size < _SMALL_BYTES and (whole := scan.head(rows).collect()).height < rows:
        return iter([whole])
    return scan.collect_batches(chunk_size=rows // 2)


def _check_size(unpacked: int, content: FileContent) -> None:
    if unpacked > max(FREE_EXPANSION_BYTES, MAX_EXPANSION * content.size):
        raise Held(
            f"{content.place}: it unpacks to more than {FREE_EXPANSION_BYTES // 2**30} GiB and more than "
            f"{MAX_EXPANSION:,} times its size, which is the limit. If it is sound, deliver it in smaller files."
        )


@contextmanager
def _holding_if_damaged(content: FileContent) -> Iterator[None]:
    try:
        yield
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, duckdb.Error, OSError) as fault:
        raise Held(
            f"{content.place}: this cannot be read as Parquet ({str(fault).partition(chr(10))[0]}). "
            "Deliver it again, or set format in datasets.csv."
        ) from None


def _refuse_end_of_day(content: FileContent, path: Path, columns: list[by_duckdb.ParquetColumn]) -> None:
    for position, column in enumerate(columns):
        if ("TimeType" in column.types or "TIME_" in column.types) and by_duckdb.has_end_of_day(path, position):
            found = f"'{column.name}' holds the time 24:00, which cannot be stored"
            raise Held(f"{content.place}: {found}. Deliver it as text.")


def flat_columns(frame: pl.DataFrame) -> Iterator[pl.Series]:
    """Gives a typed frame's columns as a table can store them: a struct's fields by dotted names, a list as JSON."""
    for values in frame:
        for column, leaf in zip(_leaf_columns(values.name, values.dtype), _leaf_values(values), strict=True):
            yield _as_column_type(leaf).alias(column.name)


def _leaf_columns(name: str, dtype: pl.DataType) -> Iterator[SourceColumn]:
    """Yields the source column for a Parquet column, or one for each field if it is a struct."""
    if isinstance(dtype, pl.Struct):
        for inner, inner_dtype in dtype.to_schema().items():
            yield from _leaf_columns(f"{name}.{inner}", inner_dtype)  # type: ignore[arg-type]
    else:
        yield SourceColumn(name.strip(), type_of(pl.Float64() if dtype.is_float() else dtype))


def _leaf_values(values: pl.Series) -> Iterator[pl.Series]:
    if isinstance(values.dtype, pl.Struct):
        for inner in values.alias("values").struct.unnest():
            yield from _leaf_values(inner)
    else:
        yield values.alias("values")


def _as_column_type(values: pl.Series) -> pl.Series:
    """Converts values to the dtype of a column type. A list or a map becomes JSON."""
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
    return as_file_text(values) if target == pl.String or dtype == pl.Int128 else values.cast(target)
