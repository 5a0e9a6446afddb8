"""Reads and writes the `{date}` of a path, one strftime directive at a time."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import lru_cache
from zoneinfo import ZoneInfo

DEFAULT_LAYOUT = "%F"  # a bare {date}, which matches both 2026-03-01 and 20260301

_SHORTHANDS = {"%F": "%Y-%m-%d", "%T": "%H:%M:%S", "%R": "%H:%M", "%D": "%m/%d/%y", "%h": "%b"}
_WIDTHS = {"Y": 4, "G": 4, "j": 3, "u": 1, "w": 1} | dict.fromkeys("ymdHIMSUWV", 2)
_TEXTS = {
    "F": "[0-9]{4}-[0-9]{2}-[0-9]{2}|[0-9]{8}",
    "f": "[0-9]{1,6}",
    "z": "Z|[+-][0-9]{2}:?[0-9]{2}",
    "p": "[AaPp][Mm]",
    **dict.fromkeys("ab", "[A-Za-z]{3}"),
    **dict.fromkeys("AB", "[A-Za-z]{3,9}"),
}


def split_layout(layout: str) -> list[str]:
    """Splits a strftime layout into single directives, which start with `%`, and the text between them."""
    expanded = re.sub("%.", lambda found: _SHORTHANDS.get(found[0], found[0]), layout)
    pieces: list[str] = re.findall("%-?.?|[^%]+", expanded)
    for piece in pieces:
        if piece[0] == "%" and piece != "%%" and piece[-1] not in _WIDTHS | _TEXTS:
            raise ValueError(f"unknown directive '{piece}' in {{date:{layout}}}. Use %Y, %m, %d, %H, %M and the like.")
    return pieces


def directive_regex(directive: str, packed: bool) -> str:
    """Returns the regex for one directive. A leading zero may be missing, unless it is `packed` against another."""
    letter = directive[-1]
    if letter in _TEXTS:
        return _TEXTS[letter]
    width = _WIDTHS[letter]
    return f"[0-9]{{{width if packed or letter in 'YGy' else 1},{width}}}"


def is_word(directive: str) -> bool:
    """Whether the directive matches only letters, as in `Mar` or `PM`, and so cannot run into a number beside it."""
    return directive[-1] in "aAbBp"


def write_directive(directive: str, time: datetime) -> str:
    """Formats `time` by one directive."""
    if directive == DEFAULT_LAYOUT:
        return time.date().isoformat()
    text = time.strftime(f"%{directive[-1]}")
    return (text.lstrip("0") or "0") if "-" in directive else text  # Windows has no %-d


def has_time_of_day(directives: Sequence[str]) -> bool:
    return any(directive[-1] in "HI" for directive in directives)


@lru_cache(maxsize=4096)
def read_date(directives: tuple[str, ...], texts: tuple[str, ...], timezone: str) -> datetime:
    """Combines the `texts` that matched these directives into a naive UTC time. Raises ValueError.

    A date without a time of day is never shifted by `timezone`.
    """
    fields = _fields(directives, texts)
    time = _parse(dict(fields))
    for letter, text in fields:
        written = time.strftime(f"%{letter}")
        if letter not in "fz" and written.lstrip("0").casefold() != text.lstrip("0").casefold():
            raise ValueError("its parts disagree")
    if time.tzinfo is None and has_time_of_day(directives):
        time = _in_zone(time, timezone)
    return time.astimezone(UTC).replace(tzinfo=None) if time.tzinfo else time


def _fields(directives: Sequence[str], texts: Sequence[str]) -> list[tuple[str, str]]:
    """Pairs each directive's letter with its text. A bare `{date}` gives the year, the month and the day."""
    fields = []
    for directive, text in zip(directives, texts, strict=True):
        if directive == DEFAULT_LAYOUT:
            digits = text.replace("-", "")
            fields += [("Y", digits[:4]), ("m", digits[4:6]), ("d", digits[6:])]
        else:
            fields.append((directive[-1], text))
    return fields


def _parse(fields: dict[str, str]) -> datetime:
    if fields.keys() & set("UWV") and not fields.keys() & set("uwaAdj"):
        fields |= {"w": "0" if "U" in fields else "1"}  # strptime ignores a week without a day: take its first
    if fields.keys() == set("Ymd"):  # several times quicker than strptime
        return datetime(int(fields["Y"]), int(fields["m"]), int(fields["d"]))
    try:
        return datetime.strptime("|".join(fields.values()), "|".join(f"%{letter}" for letter in fields))
    except ValueError:
        raise ValueError("there is no such date or time") from None


def _in_zone(time: datetime, timezone: str) -> datetime:
    """Attaches the zone. Raises ValueError for a time that daylight saving skipped or repeated."""
    zoned = time.replace(tzinfo=ZoneInfo(timezone))
    if zoned.utcoffset() != zoned.replace(fold=1).utcoffset():
        raise ValueError(f"the clock in {timezone} skipped or repeated that time")
    return zoned
