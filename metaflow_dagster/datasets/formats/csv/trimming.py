"""Trims values and makes empty ones NULL, in only those columns that need it."""

import re

import polars as pl

_SMALL = 2**17  # bytes, below which looking costs more than trimming
_WIDE_SPACES = {
    b"\xc2": re.compile(rb"\xc2[\x85\xa0]"),
    b"\xe1": re.compile(rb"\xe1\x9a\x80"),
    b"\xe2": re.compile(rb"\xe2(?:\x80[\x80-\x8a\xa8\xa9\xaf]|\x81\x9f)"),
    b"\xe3": re.compile(rb"\xe3\x80\x80"),
}


def trimmed(values: pl.Expr) -> pl.Expr:
    values = values.str.strip_chars()
    return pl.when(values != "").then(values).name.keep()


def trim(frame: pl.DataFrame, data: bytes, never: str) -> pl.DataFrame:
    """`data` is the text that the frame came from, and no value holds one of the characters `never`."""
    if len(data) < _SMALL:
        return frame.lazy().select(trimmed(pl.all())).collect(engine="in-memory")
    values = pl.all()
    needs = values == ""
    for space in _spaces_in(data, never):
        needs |= values.str.starts_with(space) | values.str.ends_with(space)
    needy = [name for name, needed in frame.select(needs.any()).row(0, named=True).items() if needed]
    return frame.with_columns(trimmed(pl.col(needy))) if needy else frame


def _spaces_in(data: bytes, never: str) -> list[str]:
    spaces = [space for space in " \t\n\r\v\f" if space not in never and space.encode() in data]
    for lead, pattern in _WIDE_SPACES.items():
        if lead in data:
            spaces += [space.decode() for space in set(pattern.findall(data))]
    return spaces
