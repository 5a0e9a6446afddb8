"""Recognises, by hash, the rows of a delivery that the table already has."""

from collections.abc import Iterable

import polars as pl


class StoredHashes:
    """Works on 128 bits of each hash, sorted, and so takes 16 bytes per stored row."""

    def __init__(self, hashes: Iterable[pl.Series]) -> None:
        self._sorted = pl.concat(chunk.drop_nulls() for chunk in hashes).rechunk().sort()
        self._matched: list[pl.Series] = []

    def match(self, hashes: pl.Series) -> pl.Series:
        """Which of these are stored. A NULL never is. Sorting them first keeps the search in the processor's cache."""
        if self._sorted.is_empty():
            return pl.repeat(False, hashes.len(), eager=True)
        wanted = hashes.drop_nulls().sort()
        nearest = self._sorted.search_sorted(wanted).clip(upper_bound=self._sorted.len() - 1)
        found = self._sorted.gather(nearest) == wanted
        self._matched.append(nearest.filter(found))
        return ~hashes.is_in(wanted.filter(~found).implode()).fill_null(True)

    def unmatched(self) -> pl.Series:
        """The stored hashes that no call of `match` has found."""
        mask = pl.repeat(True, self._sorted.len(), eager=True)
        return self._sorted.filter(mask.scatter(pl.concat(self._matched).sort(), False) if self._matched else mask)
