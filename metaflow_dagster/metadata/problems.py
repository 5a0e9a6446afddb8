"""Gathers the faults in the metadata, so that they are reported together."""

from collections.abc import Iterable
from functools import lru_cache

from metaflow_dagster.errors import MetadataError, Problem, suggestion


class Problems:
    def __init__(self) -> None:
        self._found: dict[Problem, None] = {}

    def __bool__(self) -> bool:
        return bool(self._found)

    def add(self, place: str, message: str) -> None:
        self._found[Problem(place, message)] = None

    def raise_any(self) -> None:
        if self._found:
            raise MetadataError(sorted(self._found, key=_file_and_line))


def _file_and_line(problem: Problem) -> tuple[str, int]:
    file, _, line = problem.place.rpartition(":")
    return (file, int(line)) if line.isdecimal() else (problem.place, 0)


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
