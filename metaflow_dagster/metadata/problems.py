"""Gathers the faults in the metadata, so that they are reported together."""

from metaflow_dagster.errors import MetadataError, Problem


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
