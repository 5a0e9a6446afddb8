"""Remembers where records start, keeping only those that do not follow on from the record before."""

from collections.abc import Sequence

import polars as pl

from metaflow_dagster.datasets.formats.base import LINES_PER_FILE


class Places:
    def __init__(self) -> None:
        self.count = 0
        self._records: list[pl.Series] = []
        self._origins: list[pl.Series] = []

    def note(self, first: int, origins: pl.Series) -> None:
        """Notes the origins of the records from `first` on, unless an earlier pass has."""
        origins = origins.slice(self.count - first)
        if origins.is_empty():
            return
        even = origins[-1] - origins[0] == len(origins) - 1
        jumps = pl.Series([0]) if even else (origins.diff() != 1).fill_null(True).arg_true().cast(pl.Int64)
        self._records.append(jumps + self.count)
        self._origins.append(origins.gather(jumps))
        self.count += len(origins)

    def find(self, records: Sequence[int]) -> list[tuple[int, int]]:
        """The index of each record's file, and its line there."""
        if not len(records):
            return []
        wanted, known = pl.Series(records, dtype=pl.Int64), pl.concat(self._records, rechunk=True)
        nearest = known.search_sorted(wanted, "right") - 1
        origins = pl.concat(self._origins).gather(nearest) + wanted - known.gather(nearest)
        return [divmod(origin, LINES_PER_FILE) for origin in origins]
