"""Converts one value from text, in Python. These rules define what converts, and `vectorized` must agree with them.

The rules for numbers are in `numbers`.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, timezone
from zoneinfo import ZoneInfo

from metaflow_dagster.conform import numbers
from metaflow_dagster.conform.conversion import (
    FALSE_WORDS,
    FIX_OR_WIDEN,
    SET_FORMAT,
    TRUE_WORDS,
    Conversion,
    ConversionError,
    too_precise_error,
)
from metaflow_dagster.conform.date_formats import EPOCH_FORMATS, date_format, read_epoch
from metaflow_dagster.metadata.column_types import Kind

_UUID = re.compile(r"(?:urn:uuid:|\{)?([0-9a-f]{8})-?([0-9a-f]{4})-?([0-9a-f]{4})-?([0-9a-f]{4})-?([0-9a-f]{12})\}?")
_HEX = re.compile(r"(?:0x|\\x)?((?:[0-9a-f]{2})*)")


def convert_value(text: str, conversion: Conversion) -> object:
    """Converts one text to the conversion's type, or raises ConversionError. Blank text is NULL, except as text."""
    if conversion.type.kind == "text":
        return _to_text(text, conversion)
    text = text.strip()
    return _CONVERTERS[conversion.type.kind](text, conversion) if text else None


def _to_text(text: str, conversion: Conversion) -> str:
    if conversion.type.length is not None and len(text) > conversion.type.length:
        raise ConversionError(f"is longer than the {conversion.type.length} characters of its type", FIX_OR_WIDEN)
    return text


def _to_boolean(text: str, _: Conversion) -> bool:
    if text.lower() not in TRUE_WORDS + FALSE_WORDS:
        raise ConversionError(
            "is not true or false", "Write true/false, yes/no, on/off or 1/0, or map it in an expression."
        )
    return text.lower() in TRUE_WORDS


def _to_uuid(text: str, _: Conversion) -> str:
    found = _UUID.fullmatch(text.lower())
    if not found:
        raise ConversionError("is not a UUID")
    return "-".join(found.groups())


def _to_binary(text: str, conversion: Conversion) -> bytes:
    found = _HEX.fullmatch(text.lower())
    if not found:
        raise ConversionError("is not hexadecimal, with two digits to a byte")
    if conversion.type.length is not None and len(found[1]) > 2 * conversion.type.length:
        raise ConversionError(f"is longer than the {conversion.type.length} bytes of its type", FIX_OR_WIDEN)
    return bytes.fromhex(found[1])


# Dates, times and timestamps

_ISO = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}(?:$|[ T])|[0-9]{2}:[0-9]{2}:[0-9]{2}")
_PAST_MICROSECONDS = re.compile(r"(?<=[.,][0-9]{6})[0-9]+")
_SPREADSHEET_DAY_ZERO = re.compile(r"^1899-12-3[01][ T]")
_GIVE_OFFSET = "Give the time with its offset, or check `timezone` in datasets.csv."


def _to_timestamp(text: str, conversion: Conversion) -> datetime:
    """Reads a timestamp and converts it to UTC. One without an offset is in the conversion's time zone."""
    moment = _read_timestamp(text, conversion)
    if moment.tzinfo is None:
        if conversion.timezone == "UTC" or moment.date() in (date.min, date.max):
            return moment  # the calendar's first and last days mark "always" and "never", in any zone
        moment = _in_zone(moment, conversion.timezone)
    try:
        return moment.astimezone(UTC).replace(tzinfo=None)
    except OverflowError:
        raise ConversionError("lies outside the years 1 to 9999 in UTC", "Correct the value.") from None


def _to_date(text: str, conversion: Conversion) -> date:
    moment = _read_timestamp(text, conversion)
    if moment.tzinfo and moment.time() != time():
        with suppress(OverflowError):
            moment = moment.astimezone(ZoneInfo(conversion.timezone))
    if moment.time() != time():
        raise ConversionError(
            "has a time of day", "Make the column a timestamp, or cast it to a date in an expression."
        )
    return moment.date()


def _to_time(text: str, conversion: Conversion) -> time:
    bare = _SPREADSHEET_DAY_ZERO.sub("", text)
    clock = (
        _read_by_format(text, conversion).timetz()
        if _has_format(bare, conversion)
        else _read_any_time(_cut_to_microseconds(bare, conversion))
    )
    if clock.utcoffset():
        raise ConversionError("has an offset that a time column would lose", "Make the column text.")
    return clock.replace(tzinfo=None)


def _read_timestamp(text: str, conversion: Conversion) -> datetime:
    return (
        _read_by_format(text, conversion)
        if _has_format(text, conversion)
        else _read_any_timestamp(_cut_to_microseconds(text, conversion))
    )


def _cut_to_microseconds(text: str, conversion: Conversion) -> str:
    return text if conversion.keeps_digits else _PAST_MICROSECONDS.sub("", text)


def _has_format(text: str, conversion: Conversion) -> bool:
    """Tells whether to read by the column's formats. ISO 8601 from a typed cell is read without them."""
    return bool(conversion.formats) and not (conversion.canonical and _ISO.match(text))


def _read_by_format(text: str, conversion: Conversion) -> datetime:
    """Reads a time by the first of the column's formats that it matches."""
    finer = _PAST_MICROSECONDS.search(text)
    for name in conversion.formats:
        if name in EPOCH_FORMATS:
            if moment := read_epoch(text, name, conversion.keeps_digits):
                return moment
            continue
        form = date_format(name)
        cut = finer if "%f" in form.tokens else None
        if moment := form.read(text[: cut.start()] + text[cut.end() :] if cut else text):
            if cut and cut[0].strip("0") and conversion.keeps_digits:
                raise too_precise_error()
            return moment
    formats = "|".join(conversion.formats)
    raise ConversionError(
        f"is not a {conversion.type} in the format {formats}", "Correct it, or add its format in columns.csv."
    )


def _in_zone(moment: datetime, zone: str) -> datetime:
    """Gives a local time its zone. Refuses one that a change of the clocks skipped or repeated."""
    first, second = (moment.replace(tzinfo=ZoneInfo(zone), fold=fold) for fold in (0, 1))
    if first.utcoffset() == second.utcoffset():
        return first
    verb = "skipped" if first.timestamp() > second.timestamp() else "repeated"
    raise ConversionError(f"the clocks of {zone} {verb}", _GIVE_OFFSET)


# Without a declared format: ISO 8601, and other spellings that can mean only one thing

_MONTHS = (
    "January", "February", "March", "April", "May", "June",
    "July", "August", "September", "October", "November", "December",
)  # fmt: skip
_MONTH_NUMBERS = {name[:size].lower(): n for n, name in enumerate(_MONTHS, 1) for size in (3, 9)} | {"sept": 9}
_FLAGS = re.ASCII | re.IGNORECASE
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? +)?"
_THEN_TIME = r"(?:(?:T|,? +)(?P<time>\d.*))?"
_DATES = tuple(
    re.compile(_WEEKDAY + spelling + _THEN_TIME, _FLAGS)
    for spelling in (
        r"\+?(?P<year>\d{4,5})([-/.])\s*(?P<month>\d\d?|[a-z]{3,9})\2\s*(?P<day>\d\d?)",
        r"(?P<year>\d{4})(?P<month>\d\d)(?P<day>\d\d)",
        r"(?P<one>\d\d?)([-/.])(?P<other>\d\d?)\2(?P<year>\d{4}|\d\d)",
        r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?[-/ ]*(?P<month>[a-z]{3,9})\.?,?[-/ ]*(?P<year>\d{4}|\d\d)",
        r"(?P<month>[a-z]{3,9})\.?[-/ ]+(?P<day>\d\d?)(?:st|nd|rd|th)?(?:, *|[-/ ]+)(?P<year>\d{4}|\d\d)",
    )
)
_FRACTION = r"(?:[.,](?P<fraction>\d+))?"
_ZONE = r" *(?P<zone>Z|UTC|GMT|(?:UTC|GMT)?(?P<sign>[+-])(?P<hours>[01]\d|2[0-3])(?::?(?P<minutes>[0-5]\d))?)?"
_TIMES = tuple(
    re.compile(spelling + _ZONE, _FLAGS)
    for spelling in (
        rf"(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d){_FRACTION})?(?: *(?P<half>[ap])\.?m\.?)?",
        r"(?P<hour>\d\d?) *(?P<half>[ap])\.?m\.?",
        rf"(?P<hour>\d\d)(?P<minute>\d\d)(?P<second>\d\d){_FRACTION}",
    )
)
_FIX_OR_FORMAT = "Correct the value, or set its format in columns.csv."

_Parts = dict[str, str]


def _read_any_timestamp(text: str) -> datetime:
    """Reads a date, perhaps with a time. The result has a zone only if the text names one."""
    parts = _match_parts(_DATES, text)
    if parts is None:
        raise ConversionError("is not a date in a known spelling", _FIX_OR_FORMAT)
    return datetime.combine(_date(parts), _read_any_time(parts["time"]) if "time" in parts else time())


def _read_any_time(text: str) -> time:
    parts = _match_parts(_TIMES, text)
    if parts is None:
        raise ConversionError("has no time of day in a known spelling", _FIX_OR_FORMAT)
    fraction = parts.get("fraction", "").rstrip("0")
    if len(fraction) > 6:
        raise too_precise_error()
    try:
        minute, second = int(parts.get("minute", 0)), int(parts.get("second", 0))
        return time(_hour(parts), minute, second, int(fraction.ljust(6, "0")), _zone(parts))
    except ValueError:
        raise ConversionError("has a time that is not on the clock", "Correct the value.") from None


def _match_parts(spellings: tuple[re.Pattern[str], ...], text: str) -> _Parts | None:
    """Gives the named parts of the first spelling that the text matches."""
    for spelling in spellings:
        if found := spelling.fullmatch(text):
            return {name: part for name, part in found.groupdict().items() if part}
    return None


def _date(parts: _Parts) -> date:
    if len(parts["year"]) < 4:
        raise ConversionError("has no year of four digits", SET_FORMAT)
    if "one" in parts:
        month, day = _month_and_day(int(parts["one"]), int(parts["other"]))
    else:
        name, day = parts["month"].lower(), int(parts["day"])
        month = int(name) if name.isdigit() else _MONTH_NUMBERS.get(name, 0)
    try:
        return date(int(parts["year"]), month, day)
    except ValueError:
        raise ConversionError("is not a day in the calendar", _FIX_OR_FORMAT) from None


def _month_and_day(one: int, other: int) -> tuple[int, int]:
    """Tells the month from the day, which works only if they are equal or one is above 12."""
    low, high = sorted((one, other))
    if 0 < low < high <= 12:
        months = f"could be {_MONTHS[low - 1]} or {_MONTHS[high - 1]}"
        raise ConversionError(months, SET_FORMAT, discreet="could have the day or the month first")
    return low, high


def _hour(parts: _Parts) -> int:
    hour = int(parts["hour"])
    if "half" not in parts:
        return hour
    if not 1 <= hour <= 12:
        raise ValueError(hour)
    return hour % 12 + (12 if parts["half"] in "pP" else 0)


def _zone(parts: _Parts) -> timezone | None:
    if "sign" not in parts:
        return UTC if "zone" in parts else None
    offset = timedelta(hours=int(parts["hours"]), minutes=int(parts.get("minutes", 0)))
    return timezone(-offset if parts["sign"] == "-" else offset)


_CONVERTERS: dict[Kind, Callable[[str, Conversion], object]] = {
    "int": numbers.to_integer,
    "bigint": numbers.to_integer,
    "decimal": numbers.to_decimal,
    "double": numbers.to_double,
    "boolean": _to_boolean,
    "date": _to_date,
    "time": _to_time,
    "timestamp": _to_timestamp,
    "binary": _to_binary,
    "uuid": _to_uuid,
}
