"""Which table a name that matches none may have meant."""

from collections.abc import Iterable
from functools import lru_cache

from metaflow_dagster.errors import suggestion


def table_hint(name: str, tables: Iterable[str], otherwise: str) -> str:
    """A sentence, with its leading space. A table that lacks only its schema comes before one that is spelt alike."""
    return _nearest(name, tuple(tables)) or f" {otherwise}"


@lru_cache(maxsize=16)  # one misspelling in a glob row is met once for each of its tables
def _nearest(name: str, tables: tuple[str, ...]) -> str:
    own = name.split(".", 1)[-1].casefold()
    namesakes = [table for table in tables if own != "*" and table.partition(".")[2].casefold() == own]
    return suggestion(name, namesakes) or (
        f" Did you mean '{namesakes[0]}'?" if namesakes else suggestion(name, tables)
    )
