"""Applies the steps of a column's `normalize`, such as `trim` and `upper`, so that spellings of one text are equal."""

from collections.abc import Callable, Collection

import polars as pl

_ZERO_WIDTH = "[\u00ad\u200b-\u200f\u2060\ufeff]"  # with the soft hyphen and the direction marks

_STEPS: dict[str, Callable[[pl.Expr], pl.Expr]] = {
    "unicode": lambda text: text.str.replace_all(_ZERO_WIDTH, "").str.normalize("NFKC"),
    "trim": lambda text: text.str.strip_chars(),
    "zeros": lambda text: text.str.replace(r"^0+([0-9A-Za-z])", "${1}"),
    "upper": lambda text: text.str.to_uppercase(),
    "lower": lambda text: text.str.to_lowercase(),
}


def normalized(text: pl.Expr, steps: Collection[str]) -> pl.Expr:
    """Applies the steps, always in the same order. Text of which `trim` or `unicode` leaves nothing is NULL."""
    for name, step in _STEPS.items():
        text = step(text) if name in steps else text
    return text.replace("", None) if "trim" in steps or "unicode" in steps else text


def normalize(values: pl.Series, steps: Collection[str]) -> pl.Series:
    """Applies the steps to a column, if it is text."""
    if not steps or values.dtype != pl.String:
        return values
    return values.to_frame().select(normalized(pl.first(), steps)).to_series()
