"""Reads Parquet schemas with DuckDB, and the files with types that Polars misreads or refuses.

Polars clamps an INT96 time outside 1677 to 2262, reads 24:00 as NULL, gives a UUID or JSON as bytes, and fails on an
INTERVAL, a VARIANT and a decimal of more than 38 digits.
"""

import glob
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import duckdb
import polars as pl
from duckdb.sqltypes import VARCHAR, DuckDBPyType

from metaflow_dagster.errors import Held
from metaflow_dagster.metadata.column_types import MAX_PRECISION

if TYPE_CHECKING:
    from pyarrow import Array  # type: ignore[import-untyped]

_SOURCE = "read_parquet($1, hive_partitioning = false)"
_MISREAD_BY_POLARS = re.compile("INT96|UUID|JSON|INTERVAL|VARIANT", re.IGNORECASE)


@dataclass(frozen=True)
class ParquetColumn:
    """A column at the top of the file's schema."""

    name: str
    types: str  # the Parquet types of everything in it, as one text
    digits: int  # of the widest decimal in it
    nested: bool

    @property
    def needs_duckdb(self) -> bool:
        return self.digits > MAX_PRECISION or _MISREAD_BY_POLARS.search(self.types) is not None


Description = tuple[list[ParquetColumn], int]  # a file's columns, and how many bytes its pages unpack to


def describe(path: Path) -> Description:
    (description,) = _describe([path]).values()
    return description


def describe_together(paths: Sequence[Path]) -> dict[Path, Description]:
    """Describes several files ten times as fast as one by one. If one is damaged it gives none: use `describe`."""
    try:
        return _describe(paths)
    except duckdb.Error:
        return {}


def _describe(paths: Sequence[Path]) -> dict[Path, Description]:
    schemas = """SELECT file_name, name, concat_ws(' ', type, converted_type, logical_type, duckdb_type),
        coalesce(precision, 0), coalesce(num_children, 0) FROM parquet_schema($1)"""
    unpacked = "SELECT file_name, coalesce(sum(total_uncompressed_size), 0) FROM parquet_metadata($1) GROUP BY 1"
    patterns, fields = list(map(_escaped_path, dict.fromkeys(paths))), defaultdict(list)
    with _engine().cursor() as cursor:
        for file, name, types, digits, count in cursor.execute(schemas, [patterns]).fetchall():
            fields[file].append((name, types, digits, count))
        sizes = dict(cursor.execute(unpacked, [patterns]).fetchall())
    return {Path(file): (_top_columns(iter(own)), int(sizes.get(file, 0))) for file, own in fields.items()}


def _top_columns(fields: Iterator[tuple[str, str, int, int]]) -> list[ParquetColumn]:
    return [_column(fields) for _ in range(next(fields)[3])]


def has_end_of_day(path: Path, position: int) -> bool:
    """Whether a column holds the time 24:00."""
    query = f"SELECT bool_or(contains(#{position + 1}::text, '24:00:00')) FROM {_SOURCE}"
    with _engine().cursor() as cursor:
        return bool(cursor.execute(query, [_escaped_path(path)]).fetchall()[0][0])


@dataclass(frozen=True)
class Scan:
    """The file's rows in types that Polars holds exactly. Its columns are named by their positions."""

    path: Path
    place: str
    columns: Sequence[ParquetColumn]

    def schema(self) -> pl.Schema:
        with _engine().cursor() as cursor:
            schema = pl.DataFrame(self._relation(cursor).limit(0)).schema
        return pl.Schema({name: pl.String() if int(name) in self._wide else kind for name, kind in schema.items()})

    def text_bytes(self) -> int:
        """Gives the size of all the file's text, which DuckDB counts without holding it."""
        with _engine().cursor() as cursor:
            relation = self._relation(cursor)
            typed = zip(relation.columns, relation.types, strict=True)
            sizes = [f'strlen("{name}"::text)' for name, kind in typed if re.search("VARCHAR|BLOB", str(kind))]
            totals = relation.aggregate(", ".join(f"sum({size})" for size in sizes)).fetchall()[0] if sizes else ()
        return sum(filter(None, totals))

    def batches(self, rows: int) -> Iterator[pl.DataFrame]:
        with _engine().cursor() as cursor:
            batches = pl.scan_arrow_c_stream(self._relation(cursor)).collect_batches(chunk_size=rows)
            if not self._wide:
                yield from batches
                return
            decimals, wide = self._wide_decimals(rows), pl.DataFrame()
            for batch in batches:
                while wide.height < batch.height:
                    wide = wide.vstack(next(decimals))
                yield batch.with_columns(*wide.head(batch.height))
                wide = wide.slice(batch.height)

    @property
    def _wide(self) -> list[int]:
        """The positions of the decimals that have too many digits for Polars and DuckDB."""
        return [position for position, column in enumerate(self.columns) if column.digits > MAX_PRECISION]

    def _relation(self, cursor: duckdb.DuckDBPyConnection) -> duckdb.DuckDBPyRelation:
        file = cursor.read_parquet(_escaped_path(self.path), hive_partitioning=False)
        return file.select(
            ", ".join(f'{_exact_selection(f"#{at + 1}", kind)} AS "{at}"' for at, kind in enumerate(file.types))
        )

    def _wide_decimals(self, rows: int) -> Iterator[pl.DataFrame]:
        """Reads the wide decimals as text with PyArrow, since DuckDB would round them to doubles."""
        wide = [self.columns[position] for position in self._wide]
        too_wide = f"{self.place}: '{wide[0].name}' has decimals of more than {MAX_PRECISION} digits"
        if any(column.nested for column in wide):
            raise Held(f"{too_wide} inside a list or a struct. Deliver them as text.")
        try:
            import pyarrow.parquet  # type: ignore[import-untyped]
        except ImportError:
            raise Held(f"{too_wide}, which only PyArrow reads. Run `pip install pyarrow`.") from None
        with pyarrow.parquet.ParquetFile(self.path) as file:
            for batch in file.iter_batches(rows, columns=[column.name for column in wide]):
                yield pl.DataFrame(dict(zip(map(str, self._wide), map(_decimal_text, batch.columns), strict=True)))


def _decimal_text(values: "Array") -> pl.Series:
    return pl.Series([None if value is None else format(value, "f") for value in values.to_pylist()], dtype=pl.String)


def _column(fields: Iterator[tuple[str, str, int, int]]) -> ParquetColumn:
    """Takes one field, and those below it, from the schema's list."""
    name, types, digits, count = next(fields)
    inner = [_column(fields) for _ in range(count)]
    digits = max([digits, *(each.digits for each in inner)])
    return ParquetColumn(name, " ".join([types, *(each.types for each in inner)]), digits, bool(inner))


def _exact_selection(column: str, kind: DuckDBPyType) -> str:
    """Gives SQL for a column's values, with text in place of each type that Polars lacks."""
    if "VARIANT" in str(kind):
        return f"CAST(CAST({column} AS JSON) AS VARCHAR)"
    return f"CAST({column} AS {_with_text(kind)})"


def _with_text(kind: DuckDBPyType) -> DuckDBPyType:
    if kind.id not in ("struct", "list", "map"):
        return VARCHAR if kind.id in ("uuid", "interval", "varchar", "geometry") else kind
    inner = {name: _with_text(each) for name, each in kind.children if isinstance(each, DuckDBPyType)}
    if kind.id == "struct":
        return duckdb.struct_type(inner)
    return duckdb.list_type(*inner.values()) if kind.id == "list" else duckdb.map_type(inner["key"], inner["value"])


def _escaped_path(path: Path) -> str:
    return glob.escape(str(path))


@cache
def _engine() -> duckdb.DuckDBPyConnection:
    engine = duckdb.connect(config={"autoinstall_known_extensions": False, "enable_external_file_cache": False})
    return engine.execute("SET GLOBAL TimeZone = 'UTC'")
