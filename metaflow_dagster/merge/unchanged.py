"""Recognises, by hash, the rows of a delivery that the table already has."""

from collections.abc import Iterable

import polars as pl

from metaflow_dagster.merge.row_hash import stable_hashes

_POSITION = "position"


class StoredHashes:
    """Takes 20 bytes per stored row: 128 bits of its hash, sorted, and its position."""

    def __init__(self, hashes: Iterable[pl.Series]) -> None:
        short = pl.concat([stable_hashes(chunk.fill_null("")) for chunk in hashes]).rechunk()
        self._positions = short.arg_sort()
        self._sorted = short.gather(self._positions).set_sorted()
        self._matched: list[pl.Series] = []

    def match(self, hashes: pl.Series) -> pl.Series:
        """Which of these hashes are stored. A NULL never is."""
        if self._sorted.is_empty():
            return pl.repeat(False, hashes.len(), eager=True)
        short = stable_hashes(hashes)
        nearest = self._sorted.search_sorted(short).clip(upper_bound=self._sorted.len() - 1)
        found = self._sorted.gather(nearest).eq_missing(short)
        self._matched.append(self._positions.gather(nearest.filter(found)))
        return found

    def unmatched(self) -> pl.Series:
        """For each stored row, in the order given: whether no call of `match` has found it."""
        mask = pl.repeat(True, self._sorted.len(), eager=True)
        return mask.scatter(pl.concat(self._matched).sort(), False) if self._matched else mask
