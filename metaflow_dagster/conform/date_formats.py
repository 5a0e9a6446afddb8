"""The values of a column's `format`: strftime formats, and counts from 1970 such as `epoch_ms`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import lru_cache
from math import floor

import polars as pl

from metaflow_dagster.conform.conversion import too_precise_error

_SHORTHANDS = {
    "%F": "%Y-%m-%d", "%T": "%H:%M:%S", "%R": "%H:%M", "%D": "%m/%d/%y", "%e": "%d", "%k": "%H", "%l": "%I",
    "%h": "%b", "%P": "%p", "%:z": "%z", "%3f": "%f", "%6f": "%f", "%9f": "%f",
    "%.f": ".%f", "%.3f": ".%f", "%.6f": ".%f", "%.9f": ".%f",
}  # fmt: skip
_TWO_DIGITS = {  # below ten, and from ten on
    "%m": ("[1-9]", "1[0-2]"), "%d": ("[1-9]", "[12][0-9]|3[01]"), "%H": ("[0-9]", "1[0-9]|2[0-3]"),
    "%I": ("[1-9]", "1[0-2]"), "%M": ("[0-9]", "[1-5][0-9]"), "%S": ("[0-9]", "[1-5][0-9]"),
}  # fmt: skip
_NUMBERS = {"%Y": "[0-9]{4}", "%y": "[0-9]{2}", "%f": "[0-9]{1,6}", "%j": "[0-9]{1,3}"}
_WORDS = {
    "%b": "[A-Za-z]{3}", "%B": "(?i:may|[a-z]{4,9})", "%p": "[AaPp][Mm]", "%Z": "(?:UTC|GMT)", "%%": "%",
    "%z": "(?:Z|[+-](?:[01][0-9]|2[0-3]):?[0-5][0-9])",
}  # fmt: skip
_TOKEN = re.compile(r"%[-.:]?[369]?.|\s+|.", re.DOTALL)
# A format that ends in the letters Z, UTC or GMT after its time of day is for times in UTC, not local ones.
_LITERAL_UTC = re.compile(r"(%[HIMSfp] ?)(Z|UTC|GMT)$")
_POLARS_READS = {*_TWO_DIGITS, "%Y", "%y", "%f", "%b", "%B", "%p", "%z"}


@dataclass(frozen=True)
class DateFormat:
    """One strftime format.

    Parsers are lenient in ways that guess, such as taking a year of two digits for %Y. So a value must match `pattern`
    before any parser sees it.
    """

    tokens: tuple[str, ...]
    pattern: str  # a regex, for Python and Polars alike

    @property
    def directives(self) -> set[str]:
        return {token for token in self.tokens if token.startswith("%")}

    @property
    def for_polars(self) -> str | None:
        """The format as Polars spells it, or None if Polars might read it differently from Python."""
        used, text = self.directives, "".join(self.tokens).replace(".%f", "%.f")
        dated = len(used & {"%Y", "%y"}) == 1 and len(used & {"%m", "%b", "%B"}) == 1 and "%d" in used
        clock = used & {"%H", "%I", "%p", "%M", "%S"}
        timed = clock - {"%S"} in ({"%H", "%M"}, {"%I", "%p", "%M"}) and ("%S" in used or "%f" not in used)
        whole = dated and (timed or not (clock or used & {"%f", "%z"}))
        return text.replace("%z", "%#z") if whole and used <= _POLARS_READS and "%f" not in text else None

    def read(self, text: str) -> datetime | None:
        """Parses one value. Gives None if it is not in this format."""
        if not re.fullmatch(self.pattern, text):
            return None
        try:
            moment = datetime.strptime(text, "".join(self.tokens))
        except (ValueError, re.error):
            return None
        return moment.replace(tzinfo=moment.tzinfo or UTC) if "%Z" in self.tokens else moment


@lru_cache(maxsize=256)
def date_format(text: str) -> DateFormat:
    """Parses a strftime format, as a column's `format` gives it."""
    spelt = "".join(_SHORTHANDS.get(token, token.replace("%-", "%")) for token in _TOKEN.findall(text))
    tokens = tuple(_TOKEN.findall(_LITERAL_UTC.sub(lambda end: end[1] + ("%z" if end[2] == "Z" else "%Z"), spelt)))
    numeric = [False, *(token in _TWO_DIGITS or token in _NUMBERS for token in tokens), False]
    shapes = (_token_pattern(token, numeric[at] or numeric[at + 2]) for at, token in enumerate(tokens))
    return DateFormat(tokens, "".join(shapes))


def _token_pattern(token: str, beside_a_number: bool) -> str:
    """Gives the regex for one token. A leading zero may be left out, unless another number stands right beside it."""
    if token in _TWO_DIGITS:
        low, high = _TWO_DIGITS[token]
        return f"(?:0{'' if beside_a_number else '?'}{low}|{high})"
    if token.startswith("%"):
        return _NUMBERS.get(token) or _WORDS.get(token, ".+")
    return " +" if token.isspace() else re.escape(token)


# Times that are counted from 1970. They are in UTC under any `timezone`.

EPOCH_FORMATS = {"epoch_s": 1_000_000, "epoch_ms": 1_000, "epoch_us": 1}  # with the microseconds in one unit of each

_COUNT = r"[+-]?[0-9]{1,18}(?:\.[0-9]{1,9})?(?:[eE]\+?[0-9]{1,2})?"
_PAST_9999 = 253_402_300_800_000_000


def read_epoch(text: str, name: str, keeps_digits: bool) -> datetime | None:
    """Reads one count. Gives None if it is no number, or lies outside the calendar, as it may in the wrong unit."""
    if not re.fullmatch(_COUNT, text):
        return None
    count = Decimal(text) * EPOCH_FORMATS[name]
    if keeps_digits and count != floor(count):
        raise too_precise_error()
    try:
        return datetime(1970, 1, 1, tzinfo=UTC) + timedelta(microseconds=floor(count))
    except OverflowError:
        return None


def epoch_attempts(text: pl.Expr, name: str) -> Iterator[pl.Expr]:
    """Yields two attempts to read a column of counts: whole numbers, then those with a fraction."""
    unit = EPOCH_FORMATS[name]
    places = len(str(unit)) - 1

    def as_time(whole: pl.Expr, fraction: pl.Expr | int) -> pl.Expr:
        count = whole.cast(pl.Int64, strict=False)
        return (pl.when(count < _PAST_9999 // unit).then(count) * unit + fraction).cast(pl.Datetime("us"))

    yield as_time(pl.when(text.str.contains("^[0-9]{1,18}$")).then(text), 0)
    if places:
        parts = text.str.extract_groups(rf"^([0-9]{{1,18}})\.([0-9]{{1,{places}}})$").struct
        yield as_time(parts[0], parts[1].str.pad_end(places, "0").cast(pl.Int64))
