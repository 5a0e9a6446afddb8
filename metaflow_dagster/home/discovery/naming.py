"""Plain names for tables and columns, made from whatever the source calls them."""

import re
import unicodedata
from collections.abc import Iterable

_LONGEST = 54  # bytes: with a suffix, within the 63 that PostgreSQL keeps


def plain(text: str, otherwise: str) -> str:
    """A name of letters, digits and underscores stays as it is. Any other is put into snake case."""
    name = "".join(mark if unicodedata.category(mark)[0] in "LMN" else "_" for mark in text)
    if name != text:
        name = re.sub("_+", "_", name).strip("_").lower()
    return name.encode()[:_LONGEST].decode(errors="ignore") or otherwise


def words(name: str) -> list[str]:
    """`CustomerId` and `customer id` both give `customer` and `id`."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z0-9])(?=[A-Z])", " ", name).casefold())


def snake_case(text: str, otherwise: str) -> str:
    """`CustomerID` gives `customer_id`. It leaves room for a number and a suffix."""
    name = plain("_".join(words(text)), otherwise)
    return name.encode()[: _LONGEST - 3].decode(errors="ignore").rstrip("_")


class Names:
    """Hands out names that differ from each other, ignoring case."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = {name.casefold() for name in taken}

    def __contains__(self, name: str) -> bool:
        return name.casefold() in self._taken

    def take(self, wanted: str) -> str:
        name, number = wanted, 1
        while name in self:
            number += 1
            name = f"{wanted}_{number}"
        self._taken.add(name.casefold())
        return name
