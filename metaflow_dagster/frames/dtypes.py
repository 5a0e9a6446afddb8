"""Translates between column types and Polars types, and gives the range that dates and timestamps can have."""

from datetime import date

import polars as pl

from metaflow_dagster.metadata.column_types import MAX_PRECISION, ColumnType, Kind

_DTYPES: dict[Kind, pl.DataType] = {
    "text": pl.String(),
    "int": pl.Int32(),
    "bigint": pl.Int64(),
    "double": pl.Float64(),
    "boolean": pl.Boolean(),
    "date": pl.Date(),
    "time": pl.Time(),
    "timestamp": pl.Datetime("us"),
    "binary": pl.Binary(),
    "uuid": pl.String(),  # lower case, with hyphens
}
_KINDS: dict[Kind, tuple[type[pl.DataType], ...]] = {
    "int": (pl.Int8, pl.Int16, pl.Int32, pl.UInt8, pl.UInt16),
    "bigint": (pl.Int64, pl.UInt32),
    "double": (pl.Float32, pl.Float64),
    "boolean": (pl.Boolean,),
    "date": (pl.Date,),
    "time": (pl.Time,),
    "timestamp": (pl.Datetime,),
    "binary": (pl.Binary,),
}


def dtype_of(column_type: ColumnType) -> pl.DataType:
    """Gives the Polars type in which frames hold a column of this type."""
    if column_type.kind == "decimal":
        return pl.Decimal(column_type.precision, column_type.scale)
    return _DTYPES[column_type.kind]


def type_of(dtype: pl.DataType) -> ColumnType:
    """Gives the column type that holds the values of a Polars type. It is text where no other type does."""
    if isinstance(dtype, pl.Decimal):
        return ColumnType("decimal", precision=dtype.precision or MAX_PRECISION, scale=dtype.scale)
    if isinstance(dtype, pl.UInt64 | pl.Int128):
        return ColumnType("decimal", precision=20 if dtype == pl.UInt64 else MAX_PRECISION)
    return ColumnType(next((kind for kind, dtypes in _KINDS.items() if isinstance(dtype, dtypes)), "text"))


# Polars stores a date or a timestamp as a count of ticks since 1970: days, milliseconds, microseconds or nanoseconds.

FARTHEST_DAY = 94_000_000  # from 1970: about as far as Polars can write a date
_EPOCH = date(1970, 1, 1).toordinal()
_TICKS_A_DAY = {"ms": 86_400 * 10**3, "us": 86_400 * 10**6, "ns": 86_400 * 10**9}
_LAST_FINITE = 2**63 - 2


def ticks_a_day(dtype: pl.Date | pl.Datetime) -> int:
    """Gives how many of the type's units, its ticks, make one day."""
    return _TICKS_A_DAY[dtype.time_unit] if isinstance(dtype, pl.Datetime) else 1


def calendar_ticks(dtype: pl.Date | pl.Datetime) -> tuple[int, int]:
    """Gives the first and the last tick that lie in the years 1 to 9999."""
    unit = ticks_a_day(dtype)
    first, last = (date.min.toordinal() - _EPOCH) * unit, (date.max.toordinal() + 1 - _EPOCH) * unit - 1
    return max(first, -_LAST_FINITE), min(last, _LAST_FINITE)


def farthest_tick(dtype: pl.Date | pl.Datetime) -> int:
    """Gives how many ticks from 1970, in either direction, Polars can still write as text."""
    return min(FARTHEST_DAY * ticks_a_day(dtype), _LAST_FINITE)
