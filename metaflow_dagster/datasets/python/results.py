"""Turns what a function returns or yields into flat frames, and those into one reading."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, date, datetime, time
from decimal import Decimal
from enum import Enum
from itertools import chain
from typing import Any

import polars as pl

from metaflow_dagster.datasets.databases import DatabaseReading, arrow
from metaflow_dagster.datasets.databases.base import ResultColumn, ResultSet
from metaflow_dagster.datasets.databases.casting import as_decimal
from metaflow_dagster.datasets.formats.parquet import flat_columns
from metaflow_dagster.delimited.limits import check_columns
from metaflow_dagster.errors import Held
from metaflow_dagster.frames.dtypes import type_of
from metaflow_dagster.frames.reading import SourceColumn
from metaflow_dagster.frames.spool import Spool
from metaflow_dagster.metadata.column_types import MAX_PRECISION

_RECORDS_AT_ONCE = 20_000
_KINDS = (bool, int, float, str, bytes, Decimal, datetime, date, time)  # a subclass comes before its base
_FLAT = frozenset({*_KINDS, type(None)})
_DTYPES = {bool: pl.Boolean, str: pl.String, float: pl.Float64, bytes: pl.Binary, date: pl.Date}


def frames_of(result: object, place: str) -> Iterator[pl.DataFrame]:
    """Gives the result's rows in order. Nested fields get dotted names, and lists become JSON text, as in a file."""
    records: list[dict[str, Any]] = []
    for item in _items(result, place):
        if isinstance(item, dict):
            records.append(item.copy() if _FLAT.issuperset(map(type, item.values())) else _flat(item, place))
        if records and (len(records) == _RECORDS_AT_ONCE or not isinstance(item, dict)):
            yield _from_records(records, place)
            records = []
        if not isinstance(item, dict):
            yield _frame_of(flat_columns(item), place)
    if records:
        yield _from_records(records, place)


def _items(result: Any, place: str) -> Iterator[dict[str, Any] | pl.DataFrame]:
    """Yields the dicts and frames in a result, however it nests them."""
    if isinstance(result, dict | pl.DataFrame):
        yield result
    elif isinstance(result, Mapping):
        yield dict(result)
    elif isinstance(result, pl.LazyFrame):
        yield pl.DataFrame(schema=result.collect_schema())
        yield from result.collect_batches()
    elif any(base.__name__ == "DataFrame" and base.__module__.startswith("pandas") for base in type(result).__mro__):
        yield pl.from_pandas(result.reset_index() if any(result.index.names) else result)
    elif hasattr(type(result), "__arrow_c_stream__"):
        yield from map(pl.DataFrame, arrow.batches(result))
    elif isinstance(result, Iterable) and not isinstance(result, str | bytes):
        for item in result:
            yield from (item,) if type(item) is dict else _items(item, place)
    else:
        given = "None" if result is None else f"a value of the type {type(result).__name__}"
        raise Held(
            f"{place} gave {given}. Return or yield dicts, Polars or pandas frames, Arrow data or a dlt resource."
        )


def _flat(record: Mapping[Any, Any], place: str, prefix: str = "") -> dict[str, Any]:
    """Flattens a record into dotted names. It makes a copy, since the function may go on to change the record."""
    values: dict[str, Any] = {}
    for key, value in record.items():
        name = f"{prefix}{key}"
        if type(value) in _FLAT and name not in values:
            values[name] = value
            continue
        if isinstance(value, Mapping):
            inner = _flat(value, place, f"{name}.") or {name: None}
        else:
            inner = {name: _scalar(value, name, place)}
        if not values.keys().isdisjoint(inner):
            raise Held(f"{place}: a key with a dot in it has the same name as a field within '{name}'. Rename one.")
        values |= inner
    return values


def _scalar(value: Any, name: str, place: str) -> object:
    """Gives one value as a plain one. Refuses an object whose only text is its address in memory."""
    if isinstance(value, Enum):
        return _scalar(value.value, name, place)
    if type(value).__module__ == "numpy" and value.dtype.kind != "M":
        return _scalar(value.tolist(), name, place)
    if type(value).__name__ in ("NaTType", "NAType"):  # pandas' missing values
        return None
    if value is None or isinstance(value, _KINDS):
        return value
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if isinstance(value, list | tuple):
        return json.dumps(
            value, ensure_ascii=False, separators=(",", ":"), default=lambda item: _text(_scalar(item, name, place))
        )
    if not any("__str__" in vars(base) for base in type(value).__mro__[:-1]):
        raise Held(f"{place}: '{name}' has the type {type(value).__name__}. Give text, numbers, times, lists or dicts.")
    return str(value)


def _from_records(records: Sequence[Mapping[Any, Any]], place: str) -> pl.DataFrame:
    names = dict.fromkeys(chain.from_iterable(records))
    check_columns(len(names), place)
    return _frame_of((_column([record.get(name) for record in records]).alias(str(name)) for name in names), place)


def _column(values: list[Any]) -> pl.Series:
    """Gives the values the one type that holds them all exactly, and otherwise makes them text."""
    types = set(map(type, values)) - {type(None)}
    kinds = {next(kind for kind in _KINDS if issubclass(each, kind)) for each in types}
    if not kinds:
        return pl.Series(values, dtype=pl.Null)
    if len(kinds) == 1 and (dtype := _DTYPES.get(next(iter(kinds)))):
        return pl.Series(values, dtype=dtype)
    if kinds <= {int, float}:
        limit, dtype = (2**63, pl.Int64) if kinds == {int} else (2**53, pl.Float64)
        if all(abs(value) < limit for value in values if isinstance(value, int)):
            return pl.Series(values, dtype=dtype, strict=False)
    if kinds in ({datetime}, {time}):
        naive = {value.utcoffset() is None for value in values if value is not None}
        if naive == {True}:
            return pl.Series(values, dtype=pl.Time if time in kinds else pl.Datetime("us"))
        if naive == {False} and datetime in kinds:
            return pl.Series([value and value.astimezone(UTC) for value in values], dtype=pl.Datetime("us", "UTC"))
    texts = pl.Series([None if value is None else _text(value) for value in values], dtype=pl.String)
    return as_decimal(texts) if kinds <= {int, Decimal} else texts


def _text(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return format(value, "f") if isinstance(value, Decimal) else value.hex() if isinstance(value, bytes) else str(value)


def _frame_of(columns: Iterable[pl.Series], place: str) -> pl.DataFrame:
    """Makes a frame of the columns, and holds the delivery if two have one name."""
    found: dict[str, pl.Series] = {}
    for values in columns:
        if found.setdefault(values.name, values) is not values:
            raise Held(f"{place} gives two columns named '{values.name}'. Rename one.")
    return pl.DataFrame(found)


def read_frames(
    frames: Iterable[pl.DataFrame], spool: Spool, place: str, null_values: Sequence[str], known: Sequence[SourceColumn]
) -> DatabaseReading:
    """Reads all the frames, which may differ in their columns and types, as one table.

    `known` are the columns of the last read. A result with no rows has those, and an object that is NULL in every row
    has the fields that it had then.
    """
    started = datetime.now(UTC)
    dtypes: dict[str, set[pl.DataType]] = {}
    for frame in frames:
        for values in frame:
            seen = dtypes.setdefault(values.name, set())
            seen.update([values.dtype] if values.dtype != pl.Null else [])
        check_columns(len(dtypes), place)
        if frame.height:
            spool.append(frame)
    fields = _fields(dtypes, known) if dtypes else [ResultColumn(column.name, column.type) for column in known]
    batches = ([_values(frame, field) for field in fields] for frame in spool)
    reading = DatabaseReading(place, ResultSet(fields, batches), (), null_values)
    reading.read_at = started  # a row may have changed since its page was read
    spool.clear()
    return reading


def _fields(dtypes: Mapping[str, set[pl.DataType]], known: Sequence[SourceColumn]) -> list[ResultColumn]:
    """Describes the result's columns from the dtypes seen. One that was NULL throughout keeps its `known` type."""
    empty = tuple(f"{name}." for name, seen in dtypes.items() if not seen)
    found = {**dtypes, **{c.name: set() for c in known if c.name.startswith(empty) and c.name not in dtypes}}
    parents = {name[:at] for name in found for at, mark in enumerate(name) if mark == "."}
    earlier = {column.name: column.type for column in known}
    return [
        _field(name, seen) if seen else ResultColumn(name, earlier.get(name))
        for name, seen in found.items()
        if seen or name not in parents
    ]


def _field(name: str, dtypes: set[pl.DataType]) -> ResultColumn:
    """Describes one column. Where the frames disagree, or a decimal has no size of its own, the values decide."""
    dtype, *others = dtypes
    if others or (isinstance(dtype, pl.Decimal) and dtype.precision == MAX_PRECISION):
        return ResultColumn(name)
    return ResultColumn(name, type_of(dtype), zoned=isinstance(dtype, pl.Datetime) and dtype.time_zone is not None)


def _values(frame: pl.DataFrame, field: ResultColumn) -> pl.Series:
    if field.name not in frame.columns:
        return pl.repeat(None, frame.height, eager=True)
    values = frame[field.name]
    return values.cast(pl.Int64) if field.type is None and values.dtype == pl.Int32 else values
