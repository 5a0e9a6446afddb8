"""Column types as Polars types, and back."""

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
    if column_type.kind == "decimal":
        return pl.Decimal(column_type.precision, column_type.scale)
    return _DTYPES[column_type.kind]


def type_of(dtype: pl.DataType) -> ColumnType:
    """The column type for values of a Polars type; text for those that have none."""
    if isinstance(dtype, pl.Decimal):
        return ColumnType("decimal", precision=dtype.precision or MAX_PRECISION, scale=dtype.scale)
    if isinstance(dtype, pl.UInt64 | pl.Int128):
        return ColumnType("decimal", precision=20 if dtype == pl.UInt64 else MAX_PRECISION)
    return ColumnType(next((kind for kind, dtypes in _KINDS.items() if isinstance(dtype, dtypes)), "text"))
