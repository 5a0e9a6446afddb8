"""Collects the problems in the seeds, so that all are reported together, and suggests tables for misspelt names."""

from collections.abc import Iterable
from functools import lru_cache

from metaflow_dagster.errors import MetadataError, Problem, suggestion


class Problems:
    """The problems found so far, without duplicates."""

    def __init__(self) -> None:
        self._found: dict[Problem, None] = {}

    def __bool__(self) -> bool:
        return bool(self._found)

    def add(self, place: str, message: str) -> None:
        self._found[Problem(place, message)] = None

    def add_all(self, place: str, messages: Iterable[str]) -> None:
        for message in messages:
            self.add(place, message)

    def raise_any(self) -> None:
        """Raises `MetadataError` with all the problems, sorted by file and line, if there are any."""
        if self._found:
            raise MetadataError(sorted(self._found, key=_file_and_line))


def _file_and_line(problem: Problem) -> tuple[str, int]:
    file, _, line = problem.place.rpartition(":")
    return (file, int(line)) if line.isdecimal() else (problem.place, 0)


def table_hint(name: str, tables: Iterable[str], otherwise: str) -> str:
    """Returns " Did you mean 'x'?" for an unknown table, or else `otherwise` after a space.

    A table with the same name in another schema is preferred to one that is spelt alike.
    """
    return _nearest(name, tuple(tables)) or f" {otherwise}"


@lru_cache(maxsize=16)  # one misspelling in a glob row is met once for each of its tables
def _nearest(name: str, tables: tuple[str, ...]) -> str:
    own = name.split(".", 1)[-1].casefold()
    namesakes = [table for table in tables if own != "*" and table.partition(".")[2].casefold() == own]
    return suggestion(name, namesakes) or (
        f" Did you mean '{namesakes[0]}'?" if namesakes else suggestion(name, tables)
    )
