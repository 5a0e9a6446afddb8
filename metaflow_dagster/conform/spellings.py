"""Dates and times with no declared format: ISO 8601, and other spellings that can mean only one thing."""

import re
from datetime import UTC, date, datetime, time, timedelta, timezone

from metaflow_dagster.conform.conversion import SET_FORMAT, Unfit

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

Parts = dict[str, str]


def read_moment(text: str) -> datetime:
    """A date, perhaps with a time. It has a zone only if the text names one."""
    parts = _parts(_DATES, text)
    if parts is None:
        raise Unfit("is not a date in a known spelling", _FIX_OR_FORMAT)
    return datetime.combine(_date(parts), read_time(parts["time"]) if "time" in parts else time())


def read_time(text: str) -> time:
    parts = _parts(_TIMES, text)
    if parts is None:
        raise Unfit("has no time of day in a known spelling", _FIX_OR_FORMAT)
    fraction = parts.get("fraction", "").rstrip("0")
    if len(fraction) > 6:
        raise too_fine()
    try:
        minute, second = int(parts.get("minute", 0)), int(parts.get("second", 0))
        return time(_hour(parts), minute, second, int(fraction.ljust(6, "0")), _zone(parts))
    except ValueError:
        raise Unfit("has a time that is not on the clock", "Correct the value.") from None


def too_fine() -> Unfit:
    remedy = "A key is never cut: make the column text, or cut the digits in an expression."
    return Unfit("has digits past the microsecond", remedy)


def _parts(spellings: tuple[re.Pattern[str], ...], text: str) -> Parts | None:
    for spelling in spellings:
        if found := spelling.fullmatch(text):
            return {name: part for name, part in found.groupdict().items() if part}
    return None


def _date(parts: Parts) -> date:
    if len(parts["year"]) < 4:
        raise Unfit("has no year of four digits", SET_FORMAT)
    if "one" in parts:
        month, day = _month_and_day(int(parts["one"]), int(parts["other"]))
    else:
        name, day = parts["month"].lower(), int(parts["day"])
        month = int(name) if name.isdigit() else _MONTH_NUMBERS.get(name, 0)
    try:
        return date(int(parts["year"]), month, day)
    except ValueError:
        raise Unfit("is not a day in the calendar", _FIX_OR_FORMAT) from None


def _month_and_day(one: int, other: int) -> tuple[int, int]:
    low, high = sorted((one, other))
    if 0 < low < high <= 12:
        months = f"could be {_MONTHS[low - 1]} or {_MONTHS[high - 1]}"
        raise Unfit(months, SET_FORMAT, discreet="could have the day or the month first")
    return low, high


def _hour(parts: Parts) -> int:
    hour = int(parts["hour"])
    if "half" not in parts:
        return hour
    if not 1 <= hour <= 12:
        raise ValueError(hour)
    return hour % 12 + (12 if parts["half"] in "pP" else 0)


def _zone(parts: Parts) -> timezone | None:
    if "sign" not in parts:
        return UTC if "zone" in parts else None
    offset = timedelta(hours=int(parts["hours"]), minutes=int(parts.get("minutes", 0)))
    return timezone(-offset if parts["sign"] == "-" else offset)
