"""Settles a column's type from all of its batches, so that no chunk differs from another."""

from collections.abc import Sequence
from decimal import Decimal

import polars as pl

from metaflow_dagster.datasets.databases.base import Field
from metaflow_dagster.datasets.databases.fitting import as_text, declared_dtype, fit
from metaflow_dagster.frames.dtypes import dtype_of, type_of
from metaflow_dagster.frames.reading import SourceColumn
from metaflow_dagster.metadata.column_types import BIGINT, DOUBLE, MAX_PRECISION, TEXT, ColumnType

_ROOM = 18  # whole digits for a number of no declared size, so that its type seldom changes between reads
_EXACT_IN_A_DOUBLE = 15


class Settler:
    def __init__(self, field: Field, null_values: Sequence[str] = ()) -> None:
        self._field = field
        # Some drivers send numbers and times as text. A value that fits such a column is no text, whoever sends it.
        self._null_values = [text for text in null_values if fit(pl.Series([text]), field).dtype == pl.String]
        self._dtypes: set[pl.DataType] = set()
        self._whole_digits = 0

    def take(self, values: pl.Series) -> pl.Series:
        """The batch as it is to be kept."""
        values = fit(values, self._field)
        if self._null_values and values.dtype == pl.String:
            values = fit(values.set(values.is_in(self._null_values).fill_null(False), None), self._field)
        if values.null_count() < len(values):
            self._dtypes.add(values.dtype)
            if self._field.type is None and (values.dtype.is_decimal() or values.dtype.is_integer()):
                ends = (Decimal(str(end)).adjusted() + 1 for end in (values.min(), values.max()))
                self._whole_digits = max(self._whole_digits, *ends)
        return values

    def settle(self) -> tuple[SourceColumn, pl.DataType]:
        column_type = self._field.type or self._seen_type()
        if column_type is None:
            dtype: pl.DataType = pl.String()
        elif len(self._dtypes) == 1 and column_type.kind != "decimal":
            dtype = next(iter(self._dtypes))
        elif pl.String in self._dtypes or (self._dtypes and column_type.kind == "timestamp"):
            dtype = pl.String()
        else:
            dtype = declared_dtype(self._field) if self._field.type else dtype_of(column_type)
        canonical = dtype == pl.String and (column_type is None or column_type.kind != "text" or self._field.numeric)
        name = self._field.name.strip()
        return SourceColumn(name, column_type, canonical=canonical, numeric=self._field.numeric), dtype

    def _seen_type(self) -> ColumnType | None:
        dtypes = self._dtypes
        if not dtypes:
            return None
        if all(dtype.is_integer() or dtype.is_decimal() for dtype in dtypes):
            return self._exact_type()
        if dtypes == {pl.Int64(), pl.Float64()} and self._whole_digits <= _EXACT_IN_A_DOUBLE:
            return DOUBLE
        return type_of(next(iter(dtypes))) if len(dtypes) == 1 else TEXT

    def _exact_type(self) -> ColumnType:
        if self._dtypes == {pl.Int64()} and not self._field.numeric:
            return BIGINT
        scale = max(getattr(dtype, "scale", 0) for dtype in self._dtypes)
        if self._whole_digits + scale > MAX_PRECISION:
            return TEXT
        return ColumnType("decimal", precision=min(max(self._whole_digits, _ROOM) + scale, MAX_PRECISION), scale=scale)


def as_settled(values: pl.Series, dtype: pl.DataType) -> pl.Series:
    if values.dtype == dtype:
        return values
    if values.null_count() == len(values):
        return pl.Series(values.name, dtype=dtype).extend_constant(None, len(values))
    return as_text(values) if dtype == pl.String else values.cast(dtype)
