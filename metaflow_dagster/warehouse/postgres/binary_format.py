"""Encodes frames in the binary format of COPY, a column at a time.

A row is its number of fields, then each field's length (-1 for NULL) and bytes. All numbers are big-endian.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import add
from typing import Any

import polars as pl
import pyarrow as pa  # type: ignore[import-untyped]
import pyarrow.compute as pc  # type: ignore[import-untyped]

HEADER = b"PGCOPY\n\xff\r\n\0" + bytes(8)
TRAILER = b"\xff\xff"

_EPOCH_DAYS = 10_957  # PostgreSQL counts from 2000-01-01
_EPOCH_MICROSECONDS = _EPOCH_DAYS * 86_400_000_000
_NEGATIVE = 0x4000
_INT64_DIGITS = 18
_INTEGERS = (pl.Int8, pl.Int16, pl.Int32, pl.Int64, pl.UInt8, pl.UInt16, pl.UInt32)
_OFTEN_CONSTANT = (pl.Int64, pl.Boolean, pl.Datetime)
_INTEGER_TYPES = {"smallint": pl.Int16(), "integer": pl.Int32(), "bigint": pl.Int64()}

Bytes = Any  # an Arrow array of large_binary, or one scalar for all rows


def encode(rows: pl.DataFrame, native_types: Sequence[str]) -> memoryview:
    """Encodes the rows, without the header and trailer. Each column must have passed `can_encode`."""
    parts = [_constant(rows.width.to_bytes(2))]
    for values, native in zip(rows.get_columns(), native_types, strict=True):
        for part in _field(values.alias("value"), native):
            both_constant = isinstance(part, pa.Scalar) and isinstance(parts[-1], pa.Scalar)
            parts.append(_constant(parts.pop().as_py() + part.as_py()) if both_constant else part)
    if len(parts) == 1:
        return memoryview(parts[0].as_py() * rows.height)
    joined = pc.binary_join_element_wise(*parts, _constant(b""), null_handling="replace", null_replacement="")
    return memoryview(joined.buffers()[2])[: pc.sum(pc.binary_length(joined)).as_py()]


def can_encode(values: pl.Series, native: str) -> bool:
    """Whether the values fit the column as they are. It is for the server to convert or refuse the others."""
    if values.dtype == pl.Null:
        return True
    if native not in _ENCODERS or not isinstance(values.dtype, _ENCODERS[native][0]):
        return False
    if native in _INTEGER_TYPES:
        return values.cast(_INTEGER_TYPES[native], strict=False).null_count() == values.null_count()
    return not isinstance(values.dtype, pl.Datetime) or values.dtype.time_unit == "us"


def _field(values: pl.Series, native: str) -> list[Bytes]:
    """Encodes a column as its lengths and its contents. A constant one, as most audit columns are, is encoded once."""
    if values.null_count() == values.len():
        return [_constant((-1).to_bytes(4, signed=True))]
    if isinstance(values.dtype, _OFTEN_CONSTANT) and not values.has_nulls() and (values == values.head(1)).all():
        value = _ENCODERS[native][1](values.head(1))[0].as_py()
        return [_constant(len(value).to_bytes(4) + value)]
    content = _ENCODERS[native][1](values)
    lengths = pc.binary_length(content)
    extremes = pc.min_max(lengths).as_py()
    if not content.null_count and extremes["min"] == extremes["max"]:
        return [_constant(extremes["min"].to_bytes(4)), content]
    return [_reversed(lengths.cast(pa.int32()).fill_null(-1)), content]


def _constant(value: bytes) -> Bytes:
    return pa.scalar(value, pa.large_binary())


def _arrow(values: pl.Series) -> Any:
    return values.rechunk().to_arrow(compat_level=pl.CompatLevel.oldest())


def _reversed(numbers: Any) -> Bytes:
    """Gives each number's bytes in reverse order, which turns little-endian into big-endian."""
    return pc.binary_reverse(numbers.view(pa.binary(numbers.type.byte_width)).cast(pa.large_binary()))


def _big_endian(numbers: pl.Series) -> Bytes:
    return _reversed(_arrow(numbers))


def _as_is(values: pl.Series) -> Bytes:
    return _arrow(values).view(pa.large_binary())


def _numeric(values: pl.Series) -> Bytes:
    """Encodes decimals as digits in base 10,000, equally many in each row: the server strips the outer zeros."""
    assert isinstance(values.dtype, pl.Decimal)
    precision, scale = values.dtype.precision, values.dtype.scale
    unscaled = values.to_physical().cast(pl.Int64 if precision <= _INT64_DIGITS else pl.Int128)
    lowest, highest = -scale // 4, (precision - scale - 1) // 4  # weights of digits
    weights, magnitude = range(lowest, highest + 1, 4), unscaled.abs()
    digits = [_big_endian(_four_digits(magnitude, scale + 4 * weight)) for weight in reversed(weights)]
    sign = _big_endian((unscaled < 0).cast(pl.Int16) * _NEGATIVE)
    head = _constant((4 * len(weights)).to_bytes(2) + (weights[-1] + 3).to_bytes(2, signed=True))
    return pc.binary_join_element_wise(head, sign, _constant(scale.to_bytes(2)), *digits, _constant(b""))


def _four_digits(magnitude: pl.Series, place: int) -> pl.Series:
    """Packs the 16 decimal places from `place` upwards into four 16-bit digits. Places below zero hold zeros."""

    def power(exponent: int) -> pl.Series:
        return pl.Series([10**exponent], dtype=magnitude.dtype)

    part = magnitude % power(16 + place) * power(-place) if place < 0 else magnitude // power(place) % power(16)
    part = part.cast(pl.Int64)
    digits = (part // 10 ** (4 * digit) % 10_000 * (1 << 16 * digit) for digit in range(4))
    packed: pl.Series = reduce(add, digits)
    return packed


def _integer(dtype: pl.DataType, values: pl.Series) -> Bytes:
    return _big_endian(values.cast(dtype))


_ENCODERS: dict[str, tuple[tuple[type[pl.DataType], ...], Callable[[pl.Series], Bytes]]] = {
    **dict.fromkeys(["text", "character varying", "bpchar", "json"], ((pl.String,), _as_is)),
    **dict.fromkeys(
        ["timestamp without time zone", "timestamp with time zone"],
        ((pl.Datetime,), lambda values: _big_endian(values.to_physical() - _EPOCH_MICROSECONDS)),
    ),
    "bytea": ((pl.Binary,), _as_is),
    "uuid": ((pl.String,), lambda values: _as_is(values.str.replace_all("-", "", literal=True).str.decode("hex"))),
    "boolean": ((pl.Boolean,), lambda values: _big_endian(values.cast(pl.Int8))),
    **{native: (_INTEGERS, partial(_integer, dtype)) for native, dtype in _INTEGER_TYPES.items()},
    "double precision": ((pl.Float64,), _big_endian),
    "numeric": ((pl.Decimal,), _numeric),
    "date": ((pl.Date,), lambda values: _big_endian(values.to_physical() - _EPOCH_DAYS)),
    "time without time zone": ((pl.Time,), lambda values: _big_endian(values.to_physical() // 1000)),
}
