"""Recognises, by hash, the rows of a delivery that the table already has."""

from collections.abc import Iterable

import polars as pl

_LEVELS = 6  # after which about one hash in 2,500 has no slot


class StoredHashes:
    """A hash table of 128 bits of each hash, in about 24 bytes per stored row.

    Polars would build its own again for each chunk. Here a hash has one slot on each level, and those that lose it to
    another try the next level. The few that lose on all are never found, which only costs their rows a comparison.
    """

    def __init__(self, hashes: Iterable[pl.Series], remembers: bool = True) -> None:
        """Only one that `remembers` its matches can tell what is `unmatched`."""
        self._hashes = left = pl.concat(chunk.drop_nulls() for chunk in hashes).rechunk()
        self._levels: list[pl.Series] = []
        self._matched: list[pl.Series] | None = [] if remembers else None
        places = pl.int_range(left.len(), dtype=pl.UInt32, eager=True)
        while not places.is_empty() and len(self._levels) < _LEVELS:
            level = pl.zeros(places.len() * 3 // 2 + 1, pl.UInt32, eager=True)
            slots = _slots(left, level)
            lost = level.scatter(slots, places).gather(slots) != places
            self._levels.append(level)
            left, places = left.filter(lost), places.filter(lost)

    def match(self, hashes: pl.Series) -> pl.Series:
        """Which of these are stored. A NULL never is."""
        places = self._places(hashes)
        if self._matched is not None:
            self._matched.append(places.drop_nulls())
        return places.is_not_null()

    def unmatched(self, chunks: Iterable[pl.DataFrame], field: str) -> Iterable[pl.DataFrame]:
        """The rows whose hash no call of `match` has found."""
        waiting = pl.ones(self._hashes.len(), pl.UInt8, eager=True)
        for places in self._matched or ():
            waiting.scatter(places, 0)
        return (rows.filter(waiting.gather(self._places(rows[field])).fill_null(1) == 1) for rows in chunks)

    def _places(self, hashes: pl.Series) -> pl.Series:
        found = pl.repeat(None, hashes.len(), dtype=pl.UInt32, eager=True)
        rows = hashes.is_not_null().arg_true()
        left = hashes.drop_nulls()
        for level in self._levels:
            places = level.gather(_slots(left, level))
            equal = self._hashes.gather(places) == left
            found.scatter(rows.filter(equal), places.filter(equal))
            left, rows = left.filter(~equal), rows.filter(~equal)
        return found


def _slots(hashes: pl.Series, level: pl.Series) -> pl.Series:
    return hashes.cast(pl.UInt32, wrap_numerical=True) % level.len()
