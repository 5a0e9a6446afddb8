"""Whole columns of numbers from text. Each attempt gives the exact value, or NULL where it is not sure."""

from collections.abc import Iterator
from dataclasses import replace

import polars as pl

from metaflow_dagster.conform import numbers
from metaflow_dagster.conform.conversion import Conversion
from metaflow_dagster.frames.dtypes import dtype_of
from metaflow_dagster.metadata.column_types import MAX_PRECISION, ColumnType


def attempts(text: pl.Expr, conversion: Conversion) -> Iterator[pl.Expr]:
    by_type = _doubles if conversion.type.kind == "double" else _exact_numbers
    if conversion.decimal != "," or conversion.canonical:
        yield from by_type(text, conversion.type)
    else:
        comma = pl.when(~text.str.contains(".", literal=True)).then(text.str.replace(",", ".", literal=True))
        yield next(by_type(comma, conversion.type))
    if conversion.decimal:
        yield from by_type(with_point(text, conversion), conversion.type)
        yield from by_type(from_accounts(text, conversion), conversion.type)


def from_accounts(text: pl.Expr, conversion: Conversion) -> pl.Expr:
    """Like `with_point`, for numbers that may have a currency sign, brackets or a minus at the end."""
    declared = with_point(with_minus(text), replace(conversion, canonical=False))
    return _unless_canonical(text, declared) if conversion.canonical else declared


def with_minus(text: pl.Expr) -> pl.Expr:
    """Without a currency sign, and with a plain minus at the front of a negative number."""
    for pattern, replacement in numbers.accounting_steps("${{{}}}"):
        text = text.str.replace(pattern, replacement)
    return text


def with_point(text: pl.Expr, conversion: Conversion) -> pl.Expr:
    """Numbers without grouping and with a decimal point; NULL where the declared marks are misplaced."""
    if conversion.decimal is None:
        return text
    plain = text.str.replace_all(numbers.group_marks(conversion.decimal), "").str.replace(",", ".", literal=True)
    declared = pl.when(text.str.contains(f"^{numbers.declared_shape(conversion.decimal)}$")).then(plain)
    return _unless_canonical(text, declared) if conversion.canonical else declared


def _unless_canonical(text: pl.Expr, declared: pl.Expr) -> pl.Expr:
    """A typed cell's `1.001` has a decimal point, whatever mark the dataset declares."""
    return pl.when(text.cast(pl.Float64, strict=False).is_not_null()).then(text).otherwise(declared)


def _exact_numbers(text: pl.Expr, target: ColumnType) -> Iterator[pl.Expr]:
    dtype = dtype_of(target)
    if target.kind == "decimal":
        rounded = text.cast(dtype, strict=False)
        yield pl.when(text.str.contains(rf"^[+-]?[0-9]*(?:\.[0-9]{{0,{target.scale}}}0*)?$")).then(rounded)
    else:
        yield text.cast(dtype, strict=False)
        yield text.str.replace(r"\.0*$", "").cast(dtype, strict=False)
        rounded = text.cast(pl.Decimal(MAX_PRECISION, 0), strict=False).cast(dtype, strict=False)
    yield pl.when(_is_noise(text, rounded, target.scale)).then(rounded)


def _is_noise(text: pl.Expr, rounded: pl.Expr, scale: int) -> pl.Expr:
    """Half as tolerant as the rule, since the miss is itself measured in doubles."""
    double = text.cast(pl.Float64, strict=False)
    miss = (double - rounded.cast(pl.Float64)).abs() + double.abs() * 2**-51
    slight = (miss * 2 <= double.abs() * numbers.NOISE_SHARE) & (miss * 2 <= 10.0 ** -(scale + numbers.NOISE_GAP))
    return slight & (_digits(text) >= numbers.NOISY_DIGITS) & (double.cast(pl.String) == text)


def _doubles(text: pl.Expr, _: ColumnType) -> Iterator[pl.Expr]:
    double = text.cast(pl.Float64, strict=False)
    yield pl.when((text.str.len_bytes() <= 15) & double.abs().is_between(1e-300, 1e300)).then(double)
    modest = double.abs().is_between(1e-300, numbers.MODEST, closed="left") & (_digits(text) <= numbers.DOUBLE_DIGITS)
    yield pl.when(modest | (double.cast(pl.String) == text) | text.str.contains(r"^-?0*\.?0*$")).then(double)


def _digits(text: pl.Expr) -> pl.Expr:
    return text.str.replace(r"[eE].*", "").str.replace(".", "", literal=True).str.strip_chars("+-0").str.len_bytes()
