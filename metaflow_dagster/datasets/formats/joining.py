"""The columns of several files as one list, joined by name and ignoring case."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import polars as pl

from metaflow_dagster.datasets.formats.base import Part
from metaflow_dagster.datasets.formats.spelling import as_text
from metaflow_dagster.delimited.limits import check_columns
from metaflow_dagster.errors import Held
from metaflow_dagster.frames.dtypes import dtype_of
from metaflow_dagster.frames.names import source_field
from metaflow_dagster.frames.reading import SourceColumn
from metaflow_dagster.metadata.column_types import MAX_PRECISION, TEXT, ColumnType
from metaflow_dagster.metadata.specs import DatasetSpec

Key = tuple[str, int]  # a name, and how many columns before it in its file have that name


@dataclass(frozen=True)
class Joined:
    columns: tuple[SourceColumn, ...]
    places: list[list[int]]  # for each part, where each of its columns went

    def arrange(self, frame: pl.DataFrame, index: int, part: Part, dataset: DatasetSpec) -> pl.DataFrame:
        """A frame of one part, with the fields of the whole."""
        fields = {
            source_field(place): _converted(frame[source_field(own)], column, self.columns[place], dataset)
            for own, (place, column) in enumerate(zip(self.places[index], part.columns, strict=True))
        }
        for place, column in enumerate(self.columns):
            if source_field(place) not in fields:
                fields[source_field(place)] = pl.Series(dtype=dtype_of(column.type or TEXT)).clear(frame.height)
        return pl.DataFrame(fields | {name: frame[name] for name in frame.columns if name.startswith("_")})


def join_columns(parts: Sequence[Part]) -> Joined:
    alike = _alike_but_for_case(parts)
    keys = [_keys(part.columns, alike) for part in parts]
    found: dict[Key, list[SourceColumn]] = {}
    for part, own in zip(parts, keys, strict=True):
        for key, column in zip(own, part.columns, strict=True):
            found.setdefault(key, []).append(column)
        check_columns(len(found), part.contents[0].place)
    have = [(part.contents[0].place, set(own)) for part, own in zip(parts, keys, strict=True) if own]
    columns = [
        replace(_common(each, have[0][0]), missing_in=next((place for place, own in have if key not in own), None))
        for key, each in found.items()
    ]
    places = {key: place for place, key in enumerate(found)}
    return Joined(tuple(columns), [[places[key] for key in own] for own in keys])


def _alike_but_for_case(parts: Sequence[Part]) -> set[str]:
    """Names that one file spells in two ways. These are joined by their exact spelling."""
    alike: set[str] = set()
    for part in parts:
        counts = Counter(name.casefold() for name in {column.name for column in part.columns})
        alike.update(name for name, count in counts.items() if count > 1)
    return alike


def _keys(columns: Sequence[SourceColumn], alike: set[str]) -> list[Key]:
    seen: Counter[str] = Counter()
    keys = []
    for column in columns:
        name = column.name if column.name.casefold() in alike else column.name.casefold()
        keys.append((name, seen[name]))
        seen[name] += 1
    return keys


def _common(columns: Sequence[SourceColumn], place: str) -> SourceColumn:
    """A column that holds every value of all of these."""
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


def _converted(values: pl.Series, own: SourceColumn, joined: SourceColumn, dataset: DatasetSpec) -> pl.Series:
    if joined.type is not None:
        return values if own.type == joined.type else values.cast(dtype_of(joined.type))
    if own.type is not None and values.dtype != pl.String:
        numeric = values.dtype.is_numeric()
        values = as_text(values)
        return values.str.replace(".", ",", literal=True) if numeric and _commas(joined, dataset) else values
    if own.canonical and _commas(joined, dataset):
        return values.str.replace(r"^(-?\d+)\.(\d+(?:[eE][-+]?\d+)?)$", "${1},${2}")
    return values


def _commas(joined: SourceColumn, dataset: DatasetSpec) -> bool:
    """Whether the column's numbers will be read with a decimal comma, because some of its files are plain text."""
    return dataset.decimal == "," and not joined.canonical
