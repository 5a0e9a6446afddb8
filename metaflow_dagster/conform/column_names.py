"""Compares column names: whether two are the same name, and which one a missing name most likely became."""

import re
import unicodedata
from collections.abc import Collection, Iterable
from difflib import SequenceMatcher
from functools import lru_cache

SIMILAR = 0.6


@lru_cache(maxsize=8192)
def bare_name(name: str) -> str:
    """Gives the name without case, spaces and punctuation. Accents and vowel marks stay: they tell words apart."""
    folded = unicodedata.normalize("NFKC", name).casefold()
    return "".join(letter for letter in folded if unicodedata.category(letter)[0] in "LMN")


def similarity(one: str, other: str) -> float:
    """Scores two names from 0 to 1. One that contains the other, as `customer_name` does `name`, is always SIMILAR."""
    short, long = sorted((bare_name(one), bare_name(other)), key=len)
    if not short:
        return 0.0
    ratio = SequenceMatcher(None, short, long).ratio()
    return max(ratio, SIMILAR) if len(short) > 2 and short in long else ratio


def most_similar(name: str, choices: Iterable[str]) -> str | None:
    """Picks the choice that is most like the name, or None if none is SIMILAR."""
    score, best = max(((similarity(name, choice), choice) for choice in choices), default=(0.0, None))
    return best if score >= SIMILAR else None


def without_separators(name: str) -> str:
    """Folds a name less than `bare_name` does: `Unit Price` is `unit_price`, but `rate%` is not `rate#`."""
    return re.sub(r"(?<=[^\W_])[\s_.-]+(?=[^\W_])", "", name.casefold())


def listed(names: Collection[str], most: int = 12) -> str:
    """Lists names in quotes for a message, and only counts those past the first `most`."""
    shown = ", ".join(f"'{name}'" for name in list(names)[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"
