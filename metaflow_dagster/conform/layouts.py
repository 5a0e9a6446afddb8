"""A column's `format`: strftime layouts, with the exact shape of the text that each one takes.

Parsers are lenient in ways that guess, such as a year of two digits for %Y, so a value must have the shape first.
"""

import re
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache

_SPELT_OUT = {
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
# A layout that ends in the letters Z, UTC or GMT after its time of day is for times in UTC, not local ones.
_LITERAL_UTC = re.compile(r"(%[HIMSfp] ?)(Z|UTC|GMT)$")
_POLARS_READS = {*_TWO_DIGITS, "%Y", "%y", "%f", "%b", "%B", "%p", "%z"}


@dataclass(frozen=True)
class Layout:
    tokens: tuple[str, ...]
    shape: str  # a regex, for Python and Polars alike

    @property
    def directives(self) -> set[str]:
        return {token for token in self.tokens if token.startswith("%")}

    @property
    def for_polars(self) -> str | None:
        """The layout in Polars' spelling, if Polars reads it as Python does."""
        used, text = self.directives, "".join(self.tokens).replace(".%f", "%.f")
        dated = len(used & {"%Y", "%y"}) == 1 and len(used & {"%m", "%b", "%B"}) == 1 and "%d" in used
        clock = used & {"%H", "%I", "%p", "%M", "%S"}
        timed = clock - {"%S"} in ({"%H", "%M"}, {"%I", "%p", "%M"}) and ("%S" in used or "%f" not in used)
        whole = dated and (timed or not (clock or used & {"%f", "%z"}))
        return text.replace("%z", "%#z") if whole and used <= _POLARS_READS and "%f" not in text else None

    def read(self, text: str) -> datetime | None:
        if not re.fullmatch(self.shape, text):
            return None
        try:
            moment = datetime.strptime(text, "".join(self.tokens))
        except (ValueError, re.error):
            return None
        return moment.replace(tzinfo=moment.tzinfo or UTC) if "%Z" in self.tokens else moment


@lru_cache(maxsize=256)
def layout_of(text: str) -> Layout:
    spelt = "".join(_SPELT_OUT.get(token, token.replace("%-", "%")) for token in _TOKEN.findall(text))
    tokens = tuple(_TOKEN.findall(_LITERAL_UTC.sub(lambda end: end[1] + ("%z" if end[2] == "Z" else "%Z"), spelt)))
    numeric = [False, *(token in _TWO_DIGITS or token in _NUMBERS for token in tokens), False]
    shapes = (_shape(token, numeric[at] or numeric[at + 2]) for at, token in enumerate(tokens))
    return Layout(tokens, "".join(shapes))


def _shape(token: str, beside_a_number: bool) -> str:
    if token in _TWO_DIGITS:
        low, high = _TWO_DIGITS[token]
        return f"(?:0{'' if beside_a_number else '?'}{low}|{high})"
    if token.startswith("%"):
        return _NUMBERS.get(token) or _WORDS.get(token, ".+")
    return " +" if token.isspace() else re.escape(token)
