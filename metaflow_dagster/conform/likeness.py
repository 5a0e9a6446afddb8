"""When two column names are the same name, and which name another most likely became."""

import unicodedata
from collections.abc import Iterable
from difflib import SequenceMatcher
from functools import lru_cache

ALIKE = 0.6


@lru_cache(maxsize=8192)
def bare(name: str) -> str:
    """The name without case, spaces and punctuation. Accents and vowel marks stay: they tell words apart."""
    folded = unicodedata.normalize("NFKC", name).casefold()
    return "".join(letter for letter in folded if unicodedata.category(letter)[0] in "LMN")


def likeness(one: str, other: str) -> float:
    """From 0 to 1. A name that holds the other, as `customer_name` holds `name`, is always alike."""
    short, long = sorted((bare(one), bare(other)), key=len)
    if not short:
        return 0.0
    ratio = SequenceMatcher(None, short, long).ratio()
    return max(ratio, ALIKE) if len(short) > 2 and short in long else ratio


def likeliest(name: str, choices: Iterable[str]) -> str | None:
    score, best = max(((likeness(name, choice), choice) for choice in choices), default=(0.0, None))
    return best if score >= ALIKE else None
