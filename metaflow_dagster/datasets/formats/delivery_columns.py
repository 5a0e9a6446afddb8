"""The columns of a delivery of files: those of all its files, joined by name, and those from their paths."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import polars as pl

from metaflow_dagster.datasets.formats.base import FormatReader
from metaflow_dagster.datasets.formats.value_text import as_file_text
from metaflow_dagster.datasets.stores.base import SourceFile
from metaflow_dagster.delimited.limits import check_columns
from metaflow_dagster.errors import Held
from metaflow_dagster.frames.dtypes import dtype_of
from metaflow_dagster.frames.names import source_field
from metaflow_dagster.frames.reading import SourceColumn
from metaflow_dagster.metadata.column_types import DATE, MAX_PRECISION, TEXT, TIMESTAMP, ColumnType
from metaflow_dagster.metadata.specs import DatasetSpec

_ColumnKey = tuple[str, int]  # a name, and how many columns before it in its file have that name


@dataclass(frozen=True)
class JoinedColumns:
    """The columns of all the files of a delivery, and where each reader's own lie among them."""

    columns: tuple[SourceColumn, ...]
    places: list[list[int]]  # for each reader, where each of its columns went

    def arrange(self, frame: pl.DataFrame, index: int, reader: FormatReader, dataset: DatasetSpec) -> pl.DataFrame:
        """Gives a frame of the reader at `index` the fields and types of the whole delivery."""
        fields = {
            source_field(place): _as_joined_type(frame[source_field(own)], column, self.columns[place], dataset)
            for own, (place, column) in enumerate(zip(self.places[index], reader.columns, strict=True))
        }
        for place, column in enumerate(self.columns):
            if source_field(place) not in fields:
                fields[source_field(place)] = pl.Series(dtype=dtype_of(column.type or TEXT)).clear(frame.height)
        return pl.DataFrame(fields | {name: frame[name] for name in frame.columns if name.startswith("_")})


def join_columns(readers: Sequence[FormatReader]) -> JoinedColumns:
    """Matches the readers' columns by name, ignoring case, and gives each a type that holds all its values."""
    alike = _case_collisions(readers)
    keys = [_column_keys(reader.columns, alike) for reader in readers]
    found: dict[_ColumnKey, list[SourceColumn]] = {}
    for reader, own in zip(readers, keys, strict=True):
        for key, column in zip(own, reader.columns, strict=True):
            found.setdefault(key, []).append(column)
        check_columns(len(found), reader.contents[0].place)
    have = [(reader.contents[0].place, set(own)) for reader, own in zip(readers, keys, strict=True) if own]
    columns = [
        replace(
            _common_column(each, have[0][0]), missing_in=next((place for place, own in have if key not in own), None)
        )
        for key, each in found.items()
    ]
    places = {key: place for place, key in enumerate(found)}
    return JoinedColumns(tuple(columns), [[places[key] for key in own] for own in keys])


def _case_collisions(readers: Sequence[FormatReader]) -> set[str]:
    """Finds the names that one file has twice, differing only in case. These are matched by their exact spelling."""
    alike: set[str] = set()
    for reader in readers:
        counts = Counter(name.casefold() for name in {column.name for column in reader.columns})
        alike.update(name for name, count in counts.items() if count > 1)
    return alike


def _column_keys(columns: Sequence[SourceColumn], alike: set[str]) -> list[_ColumnKey]:
    seen: Counter[str] = Counter()
    keys = []
    for column in columns:
        name = column.name if column.name.casefold() in alike else column.name.casefold()
        keys.append((name, seen[name]))
        seen[name] += 1
    return keys


def _common_column(columns: Sequence[SourceColumn], place: str) -> SourceColumn:
    """Gives a column that holds every value of all of these. It is untyped text if no type does."""
    first, types = columns[0], {column.type for column in columns}
    kinds = {each.kind if each else None for each in types}
    if "binary" in kinds and len(kinds) > 1:
        raise Held(f"{place}: '{first.name}' is binary in only some of the delivery's files. Deliver it in one type.")
    widest = _widest([each for each in types if each]) if None not in types else None
    if widest:
        return SourceColumn(first.name, widest)
    return SourceColumn(first.name, canonical=all(column.type or column.canonical for column in columns))


def _widest(types: Sequence[ColumnType]) -> ColumnType | None:
    if len(types) == 1:
        return types[0]
    kinds = {each.kind for each in types}
    if kinds <= {"int", "bigint", "decimal"} and "decimal" in kinds:
        scale = max(each.scale for each in types)
        precision = max(each.whole_digits for each in types) + scale
        return ColumnType("decimal", precision=precision, scale=scale) if precision <= MAX_PRECISION else None
    if kinds in ({"int", "bigint"}, {"int", "double"}):
        return next(each for each in types if each.kind != "int")
    return None


def _as_joined_type(values: pl.Series, own: SourceColumn, joined: SourceColumn, dataset: DatasetSpec) -> pl.Series:
    """Converts one file's values to the joined column's type, or to text with its decimal mark."""
    if joined.type is not None:
        return values if own.type == joined.type else values.cast(dtype_of(joined.type))
    if own.type is not None and values.dtype != pl.String:
        numeric = values.dtype.is_numeric()
        values = as_file_text(values)
        return (
            values.str.replace(".", ",", literal=True) if numeric and _reads_decimal_comma(joined, dataset) else values
        )
    if own.canonical and _reads_decimal_comma(joined, dataset):
        return values.str.replace(r"^(-?\d+)\.(\d+(?:[eE][-+]?\d+)?)$", "${1},${2}")
    return values


def _reads_decimal_comma(joined: SourceColumn, dataset: DatasetSpec) -> bool:
    """Whether the column's numbers will be read with a decimal comma, because some of its files are plain text."""
    return dataset.decimal == "," and not joined.canonical


_TIME_IN_LAYOUT = re.compile(r"\{date:[^}]*%-?[HIMSfTRz]")


def path_columns(
    files: Sequence[SourceFile], dataset: DatasetSpec, data: Sequence[SourceColumn]
) -> list[tuple[SourceColumn, pl.Series]]:
    """Gives the columns that come from the files' paths, each with its value for each file.

    They follow the data's own columns and replace none. A parameter that is named like a data column is spelt like it
    too, so that mapping finds two and does not choose.
    """
    spelt = {column.name.casefold(): column.name for column in data}
    columns = [
        (
            SourceColumn(spelt.get(name.casefold(), name), origin="parameter"),
            pl.Series([file.parameters.get(name, "").strip() or None for file in files], dtype=pl.String),
        )
        for name in dict.fromkeys(name for file in files for name in file.parameters)
    ]
    if any(file.date for file in files):
        dates = pl.Series([file.date for file in files], dtype=pl.Datetime("us"))
        timed = _TIME_IN_LAYOUT.search(dataset.path)
        columns.append(
            (SourceColumn("date", TIMESTAMP if timed else DATE, "date"), dates if timed else dates.dt.date())
        )
    return columns
