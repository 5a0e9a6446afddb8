"""Makes plain names from a source's own, and guesses from a column's name what it holds."""

import re
import unicodedata
from collections.abc import Iterable

_MAX_BYTES = 54  # bytes: with a suffix, within the 63 that PostgreSQL keeps

_SECRET = re.compile(r"\b(pass ?word\w*|passwd|pwd|pass ?phrase|secret|token|salt|(api|access|private) ?key|pin|cvv)\b")
_PERSONAL = re.compile(
    r"\b(e ?mail\w*|(tele|cell|mobile)?phone\w*|mobile( number| no)?$|fax|ssn|social security|national id|tax id|"
    r"passport|iban|card ?(number|no)|birth ?(date|day)?|dob|salary|ip address)\b"
)
_TIME = r"( ?(at|on|when|date|time|date ?time|timestamp|ts|dt|utc))*"
_CHANGE_TIME = re.compile(rf"(row |date |time )?(last ?)?(updated|modified|changed|edited){_TIME}|last ?update{_TIME}")
_CREATION_TIME = re.compile(rf"(row |date |time )?(created?|creation|inserted|added){_TIME}")
_OWN_NAME = re.compile(r"((first|last|full|given|family|sur|user|company|display) ?)?name|title")
_IDENTIFIER = re.compile(r"(.* )?(id|key|code|no|number|status|type|year)")


def plain_name(text: str, otherwise: str) -> str:
    """Makes a safe name, or `otherwise` if nothing is left. One of letters, digits and underscores stays as it is."""
    name = "".join(mark if unicodedata.category(mark)[0] in "LMN" else "_" for mark in text)
    if name != text:
        name = re.sub("_+", "_", name).strip("_").lower()
    return name.encode()[:_MAX_BYTES].decode(errors="ignore") or otherwise


def words(name: str) -> list[str]:
    """Splits a name into lower-case words: `CustomerId` and `customer id` both give `customer` and `id`."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z0-9])(?=[A-Z])", " ", name).casefold())


def snake_case(text: str, otherwise: str) -> str:
    """Turns `CustomerID` into `customer_id`, cut to leave room for a number and a suffix."""
    name = plain_name("_".join(words(text)), otherwise)
    return name.encode()[: _MAX_BYTES - 3].decode(errors="ignore").rstrip("_")


class UniqueNames:
    """Hands out names that differ from each other, ignoring case."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = {name.casefold() for name in taken}

    def __contains__(self, name: str) -> bool:
        return name.casefold() in self._taken

    def take(self, wanted: str) -> str:
        """Reserves and returns `wanted`, or `wanted_2` and so on if that is taken."""
        name, number = wanted, 1
        while name in self:
            number += 1
            name = f"{wanted}_{number}"
        self._taken.add(name.casefold())
        return name


def is_secret(name: str) -> bool:
    """Whether it seems to hold a password or a token. Such a column never leaves staging."""
    return bool(_SECRET.search(_spaced(name))) and not _ends_like_a_key(name)


def is_sensitive(name: str) -> bool:
    """Whether it seems to hold a secret or personal data."""
    return is_secret(name) or bool(_PERSONAL.search(_spaced(name)))


def is_change_time(name: str) -> bool:
    return bool(_CHANGE_TIME.fullmatch(_spaced(name)))


def is_creation_time(name: str) -> bool:
    return bool(_CREATION_TIME.fullmatch(_spaced(name)))


def is_own_name(name: str, table: str) -> bool:
    """Whether it holds what the row itself is called, as `title` or, in `products`, `product_name` does."""
    *stem, last = words(name) or [""]
    of_the_table = last == "name" and bool(stem) and "".join(words(table)).startswith("".join(stem)[:-1])
    return of_the_table or bool(_OWN_NAME.fullmatch(_spaced(name)))


def is_identifier(name: str) -> bool:
    """Whether a number of this name labels something, and so makes no sense as a sum."""
    return bool(_IDENTIFIER.fullmatch(_spaced(name)))


def _ends_like_a_key(name: str) -> bool:
    return words(name)[-1:] == ["id"]


def _spaced(name: str) -> str:
    """Joins the name's words with spaces, which is the form that the patterns above match."""
    return " ".join(words(name))
