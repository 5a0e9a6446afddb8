"""The rules for one date, time or timestamp written as text."""

import re
from contextlib import suppress
from datetime import UTC, date, datetime, time
from zoneinfo import ZoneInfo

from metaflow_dagster.conform.conversion import Conversion, Unfit
from metaflow_dagster.conform.epochs import MICROSECONDS, read_epoch
from metaflow_dagster.conform.layouts import layout_of
from metaflow_dagster.conform.spellings import read_moment, read_time, too_fine

_ISO = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}(?:$|[ T])|[0-9]{2}:[0-9]{2}:[0-9]{2}")
_PAST_MICROSECONDS = re.compile(r"(?<=[.,][0-9]{6})[0-9]+")
_SPREADSHEET_DAY_ZERO = re.compile(r"^1899-12-3[01][ T]")
_GIVE_OFFSET = "Give the time with its offset, or check `timezone` in datasets.csv."


def to_timestamp(text: str, conversion: Conversion) -> datetime:
    moment = _read(text, conversion)
    if moment.tzinfo is None:
        if conversion.timezone == "UTC" or moment.date() in (date.min, date.max):
            return moment  # the calendar's first and last days mark "always" and "never", in any zone
        moment = _in_zone(moment, conversion.timezone)
    try:
        return moment.astimezone(UTC).replace(tzinfo=None)
    except OverflowError:
        raise Unfit("lies outside the years 1 to 9999 in UTC", "Correct the value.") from None


def to_date(text: str, conversion: Conversion) -> date:
    moment = _read(text, conversion)
    if moment.tzinfo and moment.time() != time():
        with suppress(OverflowError):
            moment = moment.astimezone(ZoneInfo(conversion.timezone))
    if moment.time() != time():
        raise Unfit("has a time of day", "Make the column a timestamp, or cast it to a date in an expression.")
    return moment.date()


def to_time(text: str, conversion: Conversion) -> time:
    bare = _SPREADSHEET_DAY_ZERO.sub("", text)
    clock = (
        _by_format(text, conversion).timetz() if _has_format(bare, conversion) else read_time(_cut(bare, conversion))
    )
    if clock.utcoffset():
        raise Unfit("has an offset that a time column would lose", "Make the column text.")
    return clock.replace(tzinfo=None)


def _read(text: str, conversion: Conversion) -> datetime:
    return _by_format(text, conversion) if _has_format(text, conversion) else read_moment(_cut(text, conversion))


def _cut(text: str, conversion: Conversion) -> str:
    return text if conversion.keeps_digits else _PAST_MICROSECONDS.sub("", text)


def _has_format(text: str, conversion: Conversion) -> bool:
    return bool(conversion.formats) and not (conversion.canonical and _ISO.match(text))


def _by_format(text: str, conversion: Conversion) -> datetime:
    finer = _PAST_MICROSECONDS.search(text)
    for name in conversion.formats:
        if name in MICROSECONDS:
            if moment := read_epoch(text, name, conversion.keeps_digits):
                return moment
            continue
        layout = layout_of(name)
        cut = finer if "%f" in layout.tokens else None
        if moment := layout.read(text[: cut.start()] + text[cut.end() :] if cut else text):
            if cut and cut[0].strip("0") and conversion.keeps_digits:
                raise too_fine()
            return moment
    formats = "|".join(conversion.formats)
    raise Unfit(f"is not a {conversion.type} in the format {formats}", "Correct it, or add its format in columns.csv.")


def _in_zone(moment: datetime, zone: str) -> datetime:
    first, second = (moment.replace(tzinfo=ZoneInfo(zone), fold=fold) for fold in (0, 1))
    if first.utcoffset() == second.utcoffset():
        return first
    verb = "skipped" if first.timestamp() > second.timestamp() else "repeated"
    raise Unfit(f"the clocks of {zone} {verb}", _GIVE_OFFSET)
