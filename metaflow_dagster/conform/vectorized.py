"""Converts whole columns with Polars expressions, which are called attempts.

An attempt gives the value that `scalar` would give, or NULL where it is not sure. `converter` then tries the next.
"""

from collections.abc import Iterator
from dataclasses import replace
from datetime import date, datetime, time
from functools import lru_cache

import polars as pl

from metaflow_dagster.conform import numbers
from metaflow_dagster.conform.conversion import FALSE_WORDS, TRUE_WORDS, Conversion
from metaflow_dagster.conform.date_formats import EPOCH_FORMATS, DateFormat, date_format, epoch_attempts
from metaflow_dagster.frames.dtypes import dtype_of, type_of
from metaflow_dagster.frames.text import as_text, in_calendar
from metaflow_dagster.metadata.column_types import MAX_PRECISION, ColumnType

TEXT_FIELD = "text"


@lru_cache(maxsize=4096)
def first_attempt(field: str, dtype: pl.DataType, conversion: Conversion) -> pl.Expr:
    """Gives the cheapest attempt that converts most values of a column with this dtype."""
    values = pl.col(field)
    direct = _from_typed(values, dtype, conversion)
    if direct is not None:
        return direct
    return next(_from_text(as_text(values, dtype), for_text_of(dtype, conversion)), _all_null(values, conversion))


@lru_cache(maxsize=512)
def text_attempts(conversion: Conversion) -> tuple[pl.Expr, ...]:
    """Gives every attempt to convert TEXT_FIELD, in the order in which to try them."""
    return tuple(_from_text(pl.col(TEXT_FIELD), conversion))


def for_text_of(dtype: pl.DataType, conversion: Conversion) -> Conversion:
    """Gives the conversion for the text that `as_text` makes of values of this dtype."""
    return conversion if dtype in (pl.String, pl.Categorical, pl.Enum) else replace(conversion, canonical=True)


def _all_null(values: pl.Expr, conversion: Conversion) -> pl.Expr:
    return pl.repeat(None, values.len(), dtype=dtype_of(conversion.type))


def _from_typed(values: pl.Expr, dtype: pl.DataType, conversion: Conversion) -> pl.Expr | None:
    """Gives an attempt that needs no detour through text, if there is one for this dtype."""
    target = conversion.type
    if isinstance(dtype, pl.Date | pl.Datetime) and target.kind in ("date", "timestamp"):
        return _from_dates(pl.when(in_calendar(values, dtype)).then(values), dtype, conversion)
    if dtype == pl.Time and target.kind == "time":
        return _in_microseconds(values, dtype, conversion)
    if dtype == pl.Binary and target.kind == "binary":
        return values if target.length is None else pl.when(values.bin.size() <= target.length).then(values)
    if dtype == pl.Boolean and dtype_of(target).is_numeric():
        return values.cast(pl.Int8).cast(dtype_of(target), strict=False)
    if dtype.is_numeric() and _casts_exactly(dtype, target):
        return values.cast(dtype_of(target), strict=False)
    return None


def _casts_exactly(dtype: pl.DataType, target: ColumnType) -> bool:
    """Tells whether a cast gives the same number or, past the target's range, NULL."""
    source = type_of(dtype)
    if target.kind == "double":
        return source.kind in ("int", "double")
    return target.kind in ("int", "bigint", "decimal") and source.kind != "double" and source.scale <= target.scale


def _from_dates(values: pl.Expr, dtype: pl.Date | pl.Datetime, conversion: Conversion) -> pl.Expr:
    if isinstance(dtype, pl.Date):
        dated = conversion.type.kind == "date"
        return values if dated else _from_local_time(values.cast(pl.Datetime("us")), conversion)
    if dtype.time_unit == "ns":
        values = _in_microseconds(values, dtype, conversion)
    values = values.dt.cast_time_unit("us")
    if dtype.time_zone is None:
        return _from_local_time(values, conversion)
    if conversion.type.kind == "date":
        return _from_local_time(values.dt.replace_time_zone(None), conversion)
    return values.dt.convert_time_zone("UTC").dt.replace_time_zone(None)


def _in_microseconds(values: pl.Expr, dtype: pl.DataType, conversion: Conversion) -> pl.Expr:
    """Cuts the nanoseconds, or gives NULL where there are some and they must be kept."""
    ticks = values.to_physical()
    return pl.when(ticks % 1000 == 0).then(values) if conversion.keeps_digits else (ticks - ticks % 1000).cast(dtype)


def _from_text(text: pl.Expr, conversion: Conversion) -> Iterator[pl.Expr]:
    """Yields the attempts to convert text to the conversion's type, the cheapest first."""
    length = conversion.type.length
    match conversion.type.kind:
        case "text":
            yield text if length is None else pl.when(text.str.len_chars() <= length).then(text)
        case "boolean":
            yield _booleans(text, ("true", "1"), ("false", "0"))
            yield _booleans(text.str.to_lowercase(), TRUE_WORDS, FALSE_WORDS)
        case "uuid":
            yield from _uuids(text.str.to_lowercase())
        case "binary":
            yield from (_bytes(digits, length) for digits in (text, text.str.replace(r"^(?:0[xX]|\\x)", "")))
        case "date" | "time" | "timestamp":
            yield from _time_attempts(text, conversion)
        case _:
            yield from _number_attempts(text, conversion)


def _booleans(text: pl.Expr, true: tuple[str, ...], false: tuple[str, ...]) -> pl.Expr:
    is_true, is_false = (pl.any_horizontal(text == word for word in words) for words in (true, false))
    return pl.when(is_true | is_false).then(is_true)


def _uuids(text: pl.Expr) -> Iterator[pl.Expr]:
    groups = [f"([0-9a-f]{{{size}}})" for size in (8, 4, 4, 4, 12)]
    yield pl.when(text.str.contains(f"^{'-'.join(groups)}$")).then(text)
    loose = rf"^\{{?{'-?'.join(groups)}\}}?$"
    yield pl.when(text.str.contains(loose)).then(text.str.replace(loose, "${1}-${2}-${3}-${4}-${5}"))


def _bytes(digits: pl.Expr, length: int | None) -> pl.Expr:
    fits = digits.str.len_bytes().is_between(1, 2 * length) if length else digits != ""
    return pl.when(fits).then(digits.str.decode("hex", strict=False))


# Numbers from text


def _number_attempts(text: pl.Expr, conversion: Conversion) -> Iterator[pl.Expr]:
    by_type = _double_attempts if conversion.type.kind == "double" else _exact_number_attempts
    if conversion.decimal != "," or conversion.canonical:
        yield from by_type(text, conversion.type)
    else:
        comma = pl.when(~text.str.contains(".", literal=True)).then(text.str.replace(",", ".", literal=True))
        yield next(by_type(comma, conversion.type))
    if conversion.decimal:
        yield from by_type(plain_number_text(text, conversion), conversion.type)
        yield from by_type(accounting_number_text(text, conversion), conversion.type)


def accounting_number_text(text: pl.Expr, conversion: Conversion) -> pl.Expr:
    """Does what `plain_number_text` does, for numbers with a currency sign, brackets or a minus at the end."""
    declared = plain_number_text(without_accounting_marks(text), replace(conversion, canonical=False))
    return _unless_canonical(text, declared) if conversion.canonical else declared


def without_accounting_marks(text: pl.Expr) -> pl.Expr:
    """Removes a currency sign, and writes a negative number with a plain minus at its front."""
    for pattern, replacement in numbers.accounting_steps("${{{}}}"):
        text = text.str.replace(pattern, replacement)
    return text


def plain_number_text(text: pl.Expr, conversion: Conversion) -> pl.Expr:
    """Rewrites numbers with a decimal point and no grouping. Gives NULL where the declared marks are misplaced."""
    if conversion.decimal is None:
        return text
    plain = text.str.replace_all(numbers.group_marks(conversion.decimal), "").str.replace(",", ".", literal=True)
    declared = pl.when(text.str.contains(f"^{numbers.number_pattern(conversion.decimal)}$")).then(plain)
    return _unless_canonical(text, declared) if conversion.canonical else declared


def _unless_canonical(text: pl.Expr, declared: pl.Expr) -> pl.Expr:
    """Keeps the text where it is a plain number: a typed cell's `1.001` has a decimal point under any `decimal`."""
    return pl.when(text.cast(pl.Float64, strict=False).is_not_null()).then(text).otherwise(declared)


def _exact_number_attempts(text: pl.Expr, target: ColumnType) -> Iterator[pl.Expr]:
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
    """Tells whether each text is `rounded` with floating-point noise.

    It is half as tolerant as the rule in `numbers`, since here the difference is itself measured in doubles.
    """
    double = text.cast(pl.Float64, strict=False)
    miss = (double - rounded.cast(pl.Float64)).abs() + double.abs() * 2**-51
    slight = (miss * 2 <= double.abs() * numbers.NOISE_SHARE) & (miss * 2 <= 10.0 ** -(scale + numbers.NOISE_GAP))
    return slight & (_significant_digits(text) >= numbers.NOISY_DIGITS) & (double.cast(pl.String) == text)


def _double_attempts(text: pl.Expr, _: ColumnType) -> Iterator[pl.Expr]:
    double = text.cast(pl.Float64, strict=False)
    yield pl.when((text.str.len_bytes() <= 15) & double.abs().is_between(1e-300, 1e300)).then(double)
    modest = double.abs().is_between(1e-300, numbers.LARGE_NUMBER, closed="left") & (
        _significant_digits(text) <= numbers.DOUBLE_DIGITS
    )
    yield pl.when(modest | (double.cast(pl.String) == text) | text.str.contains(r"^-?0*\.?0*$")).then(double)


def _significant_digits(text: pl.Expr) -> pl.Expr:
    return text.str.replace(r"[eE].*", "").str.replace(".", "", literal=True).str.strip_chars("+-0").str.len_bytes()


# Dates and times from text

_DAY = "[1-9][0-9]{3}-[0-9]{2}-[0-9]{2}"
_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_EXACT_FRACTION, _ANY_FRACTION = r"\.[0-9]{1,6}0{0,3}", r"\.[0-9]{1,9}"
_CLOCK = f"{_MINUTE}:[0-5][0-9](?:{_EXACT_FRACTION})?"
_OFFSET = "(?:Z|[+-](?:[01][0-9]|2[0-3])(?::?[0-5][0-9])?)"
_ISO = (  # pattern and format, the likeliest first
    (f"{_DAY} {_CLOCK}", "%Y-%m-%d %H:%M:%S%.f"),
    (f"{_DAY}T{_CLOCK}", "%Y-%m-%dT%H:%M:%S%.f"),
    (f"{_DAY}T{_CLOCK}{_OFFSET}", "%Y-%m-%dT%H:%M:%S%.f%#z"),
    (f"{_DAY} {_CLOCK} ?{_OFFSET}", "%Y-%m-%d %H:%M:%S%.f %#z"),
    (_DAY, "%Y-%m-%d"),
    (f"{_DAY} {_MINUTE}", "%Y-%m-%d %H:%M"),
    (f"{_DAY}T{_MINUTE}", "%Y-%m-%dT%H:%M"),
)
_ZONE_RULES_KNOWN = (datetime(1970, 1, 2), datetime(2099, 1, 1))  # Polars has no summer time after that


def _time_attempts(text: pl.Expr, conversion: Conversion) -> Iterator[pl.Expr]:
    if conversion.canonical or not conversion.formats:
        yield from _iso_attempts(text, conversion)
    if conversion.type.kind != "time":
        yield from _format_attempts(text, conversion)


def _from_local_time(moments: pl.Expr, conversion: Conversion) -> pl.Expr:
    """Converts timestamps without a zone to the conversion's date, or to its timestamp in UTC."""
    if conversion.type.kind == "date":
        return pl.when(moments.dt.time() == time()).then(moments.dt.date())
    if conversion.timezone == "UTC":
        return moments
    known = pl.when(moments.is_between(*_ZONE_RULES_KNOWN)).then(moments)
    zoned = known.dt.replace_time_zone(conversion.timezone, ambiguous="null", non_existent="null")
    return zoned.dt.convert_time_zone("UTC").dt.replace_time_zone(None)


def _iso_attempts(text: pl.Expr, conversion: Conversion) -> Iterator[pl.Expr]:
    if conversion.type.kind == "time":
        yield _only_matching(_cut_to_microseconds(text, conversion), _CLOCK).str.to_time(
            "%H:%M:%S%.f", strict=False, cache=False
        )
        return
    if conversion.type.kind == "date" and not conversion.formats:
        day = text.str.to_date("%Y-%m-%d", strict=False, cache=False)
        yield pl.when((text.str.len_bytes() == 10) & day.is_between(date(1000, 1, 1), date.max)).then(day)
    for pattern, form in _ISO:
        taken = pattern if conversion.keeps_digits else pattern.replace(_EXACT_FRACTION, _ANY_FRACTION)
        yield from _parse_timestamps(_only_matching(text, taken), form, conversion)


def _cut_to_microseconds(text: pl.Expr, conversion: Conversion) -> pl.Expr:
    return text if conversion.keeps_digits else text.str.replace("([.,][0-9]{6})[0-9]+", "${1}")


def _format_attempts(text: pl.Expr, conversion: Conversion) -> Iterator[pl.Expr]:
    """Yields attempts for the column's formats. A value is only ever read by the first format that it matches."""
    if conversion.canonical and conversion.formats:
        text = pl.when(~text.str.contains("^[0-9]{4}-[0-9]{2}-[0-9]{2}|^[0-9]{2}:")).then(text)
    for name in conversion.formats:
        if name in EPOCH_FORMATS:
            yield from epoch_attempts(text, name) if conversion.type.kind == "timestamp" else ()
            text = pl.when(~text.str.contains("^[-+.0-9eE]+$")).then(text)
            continue
        form = date_format(name)
        if form.for_polars is None:
            return
        given = _cut_to_microseconds(text, conversion) if "%f" in form.tokens else text
        yield from (_only_safe_years(value, form) for value in _parse_by_format(given, form, conversion))
        text = pl.when(~given.str.contains(f"^{form.pattern}$")).then(text)


def _parse_by_format(text: pl.Expr, form: DateFormat, conversion: Conversion) -> Iterator[pl.Expr]:
    return _parse_timestamps(_only_matching(text, form.pattern), form.for_polars or "", conversion)


def _only_safe_years(values: pl.Expr, form: DateFormat) -> pl.Expr:
    """Gives NULL for the years that Polars misreads. It has a year 0, and reads 69 as 2069 where POSIX says 1969."""
    return pl.when(values.dt.year().is_between(*((1970, 2067) if "%y" in form.tokens else (2, 9998)))).then(values)


def _only_matching(text: pl.Expr, pattern: str) -> pl.Expr:
    return pl.when(text.str.contains(f"^{pattern}$")).then(text)


def _parse_timestamps(text: pl.Expr, form: str, conversion: Conversion) -> Iterator[pl.Expr]:
    moments = text.str.to_datetime(form, time_unit="us", strict=False, cache=False)
    if "%#z" not in form:
        yield _from_local_time(moments, conversion)
    elif conversion.type.kind == "timestamp":
        utc = moments.dt.replace_time_zone(None)
        yield pl.when(utc <= datetime.max).then(utc)
