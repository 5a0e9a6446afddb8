"""Converts one number from text, and gives the patterns with which Polars and SQL read numbers in the same way.

A number is never rounded, with one exception. A double that just misses a decimal, such as 0.30000000000000004, has
floating-point noise in its last digits, and is read as that decimal.
"""

import math
import re
from decimal import MAX_EMAX, MIN_EMIN, Context, Decimal

from metaflow_dagster.conform.conversion import FIX_OR_WIDEN, Conversion, ConversionError
from metaflow_dagster.metadata.column_types import ColumnType

INTEGER_LIMITS = {"int": 2**31, "bigint": 2**63}
NOISY_DIGITS = 16  # a double is sure of 15
NOISE_SHARE = 1e-12  # of the value, at most
NOISE_GAP = 4  # places between the type's last decimal and the noise, at least
DOUBLE_DIGITS = 17
LARGE_NUMBER = 10**9  # below this, a 16th and 17th digit are too far behind the mark to be anything but noise

_LONGEST = 1100  # characters; enough for every digit of any double
_WIDE = Context(prec=2 * _LONGEST, Emin=MIN_EMIN, Emax=MAX_EMAX)
_PLAIN = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?0*[0-9]{1,15})?")
_NOT_FINITE = re.compile(r"[+-]?(nan|inf|infinity)", re.IGNORECASE | re.ASCII)
_ANY_MARKS = re.compile(r"[+-]?[.,]?[0-9][0-9., '\u00a0\u202f\u2019]*")
_CURRENCY = "(?:[A-Z]{0,2}[$]|[£¥₠-⃀฿֏﷼＄￡￥￦])"  # noqa: RUF001
_GAP = "[ \u00a0\u202f]*"
# How accounts write a number: each pattern is replaced once, by its groups with the sign before them.
_ACCOUNTING = (
    ("\u2212", "-", 0),
    (f"^([-+(]?){_GAP}{_CURRENCY}{_GAP}|{_GAP}{_CURRENCY}{_GAP}([-)]?)$", "", 2),
    (f"^[(]{_GAP}([0-9.,].*?){_GAP}[)]$|^([0-9.,].*?){_GAP}-$", "-", 2),
)
_ROUND = "Widen the column's type in columns.csv, or round the value in an expression."


def group_marks(decimal: str) -> str:
    """Gives a regex class of the characters that may group thousands beside this decimal mark."""
    return f"[{'.' if decimal == ',' else ','} '\u00a0\u202f\u2019]"


def number_pattern(decimal: str) -> str:
    """Gives a regex for a number with this decimal mark, grouped in threes, in the Indian way, or not at all."""
    group = group_marks(decimal)
    threes = f"[1-9][0-9]{{0,2}}(?:{group}[0-9]{{3}})+"
    indian = f"[1-9][0-9]?(?:{group}[0-9]{{2}})+{group}[0-9]{{3}}"
    return f"[+-]?(?:[0-9]*|{threes}|{indian})(?:[{decimal}][0-9]*)?(?:[eE][+-]?[0-9]+)?"


def to_integer(text: str, conversion: Conversion) -> int:
    number = int(_at_scale(_parse_number(text, conversion), conversion.type))
    limit = INTEGER_LIMITS[conversion.type.kind]
    if not -limit <= number < limit:
        raise _too_large(conversion.type)
    return number


def to_decimal(text: str, conversion: Conversion) -> Decimal:
    number = _at_scale(_parse_number(text, conversion), conversion.type)
    if number and number.adjusted() >= conversion.type.whole_digits:
        raise _too_large(conversion.type)
    return number


def to_double(text: str, conversion: Conversion) -> float:
    number = _parse_number(text, conversion)
    double = float(number)
    if not number.is_finite() or _is_a_double(number):
        return double
    if math.isinf(double) or abs(double) < 1e-300:
        raise ConversionError("is outside the range of a double")
    if _significant_digits(number) > DOUBLE_DIGITS or abs(double) >= LARGE_NUMBER:
        raise ConversionError(
            "has more digits than a double keeps", "Make the column a decimal, or cast it in an expression."
        )
    return double


def _parse_number(text: str, conversion: Conversion) -> Decimal:
    """Reads a number exactly. Grouping, currency signs and brackets are read only if `decimal` is declared."""
    text, mark = text.replace("\u2212", "-"), conversion.decimal
    if len(text) > _LONGEST:
        raise ConversionError("is too long for a number")
    if _NOT_FINITE.fullmatch(text) or ((mark != "," or conversion.canonical) and _PLAIN.fullmatch(text)):
        return Decimal(text)
    if mark and re.fullmatch(number_pattern(mark), signed := _without_accounting_marks(text)):
        plain = re.sub(group_marks(mark), "", signed).replace(",", ".")
        if _PLAIN.fullmatch(plain):
            return Decimal(plain)
    raise _not_a_number(text, mark)


def accounting_steps(group: str) -> list[tuple[str, str]]:
    """Gives the patterns and replacements that turn `($5)` into `-5`.

    `group` is how a replacement refers to a group, with `{}` for its number. Python and Polars differ in that.
    """
    return [(pattern, sign + "".join(map(group.format, range(1, count + 1)))) for pattern, sign, count in _ACCOUNTING]


def _without_accounting_marks(text: str) -> str:
    for pattern, replacement in accounting_steps(r"\{}"):
        text = re.sub(pattern, replacement, text, count=1)
    return text


def _not_a_number(text: str, mark: str | None) -> ConversionError:
    """Gives the error for a text that is no number, with the likeliest remedy."""
    if text == "\\N":
        return ConversionError("is how Hive and MySQL write NULL", "Set `escape` to \\ in datasets.csv.")
    if not _ANY_MARKS.fullmatch(signed := _without_accounting_marks(text)):
        return ConversionError("is not a number")
    if not mark and signed != text:
        return ConversionError(
            "is written as in accounts", "Set `decimal` in datasets.csv to have it read as a number."
        )
    if mark:
        return ConversionError(
            f"is not a number with '{mark}' as its decimal mark", "Correct it, or `decimal` in datasets.csv."
        )
    return ConversionError("has a mark that could start decimals or group thousands", "Set `decimal` in datasets.csv.")


def _at_scale(number: Decimal, target: ColumnType) -> Decimal:
    """Gives the number with the type's count of decimals. Refuses it if that would cut more than noise."""
    if not number.is_finite():
        raise ConversionError(f"{target} cannot hold", "Make the column a double, or list the value in `null_values`.")
    if number and number.adjusted() > target.whole_digits:
        raise _too_large(target)
    rounded = number.quantize(Decimal(f"1e-{target.scale}"), context=_WIDE)
    if rounded != number and not _is_noise(number, rounded, target.scale):
        raise ConversionError(f"has more decimals than {target} keeps", _ROUND)
    return rounded


def _is_noise(number: Decimal, rounded: Decimal, scale: int) -> bool:
    """Tells whether `number` is how a double prints when it just misses `rounded`."""
    miss = abs(float(_WIDE.subtract(number, rounded)))
    slight = miss <= min(abs(float(number)) * NOISE_SHARE, 10.0 ** -(scale + NOISE_GAP))
    return slight and _significant_digits(number) >= NOISY_DIGITS and _is_a_double(number)


def _is_a_double(number: Decimal) -> bool:
    """Tells whether the nearest double gives the number back, in its shortest spelling or with as many digits."""
    double = float(number)
    return number == Decimal(repr(double)) or number == Decimal(f"{double:.{_significant_digits(number) - 1}e}")


def _significant_digits(number: Decimal) -> int:
    return len(number.normalize(_WIDE).as_tuple().digits)


def _too_large(target: ColumnType) -> ConversionError:
    return ConversionError(f"is too large for {target}", FIX_OR_WIDEN)
