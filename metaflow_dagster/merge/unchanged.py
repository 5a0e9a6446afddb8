"""Fingerprints of records, and a look-up that finds them among those that a table has stored."""

from functools import lru_cache

import polars as pl
import polars_hash

from metaflow_dagster.frames.names import FINGERPRINT

# 28 digits hold 93 bits, and are the most that .NET clients such as Power BI can read. With a billion stored rows and
# a billion changed ones, the chance that any change goes unseen is one in ten billion.
DIGITS = 28
_BITS = 93
_LEVELS = 6  # after which about one fingerprint in 2,500 has no slot


def fingerprints_of_texts(texts: pl.Series, salt: int) -> pl.Series:
    return texts.to_frame(FINGERPRINT).select(_fingerprint(None, salt)).to_series()


def fingerprints_of_rows(rows: pl.DataFrame, salt: int) -> pl.Series:
    """Fingerprints each row's values, in the order of the columns. Their types must be in the salt."""
    physical = (values.to_physical() if _is_scaled(values.dtype) else values for values in rows.get_columns())
    return pl.DataFrame(list(physical)).select(_fingerprint(tuple(rows.columns), salt)).to_series()


def _is_scaled(dtype: pl.DataType) -> bool:
    return dtype.is_temporal() or dtype.is_decimal()


@lru_cache(maxsize=64)
def _fingerprint(fields: tuple[str, ...] | None, salt: int) -> pl.Expr:
    """XXH3 of a row's encoding or of one text. Unlike Polars' own hash, it is the same in every release."""
    data = polars_hash.hash_rows(*fields, version=1) if fields else polars_hash.col(FINGERPRINT)
    number = data.nchash.xxh3_128(seed=salt) & pl.lit(2**_BITS - 1, pl.UInt128)
    return number.cast(pl.Decimal(DIGITS, 0)).alias(FINGERPRINT)


class StoredFingerprints:
    """A hash table from each stored fingerprint to its place among them, in about 24 bytes per row.

    Polars would build its own again for each chunk. Here a fingerprint has one slot on each level, and those that lose
    it to another try the next level. The few that lose on all are not found, and nor is one that two rows share.
    """

    def __init__(self, fingerprints: pl.Series) -> None:
        self._stored = fingerprints.to_physical()
        self._levels: list[pl.Series] = []
        left, places = self._stored.drop_nulls(), self._stored.is_not_null().arg_true()
        shared = []
        while not places.is_empty() and len(self._levels) < _LEVELS:
            level = pl.repeat(places[0], places.len() * 3 // 2 + 1, dtype=pl.UInt32, eager=True)
            slots = _slots(left, level)
            winners = level.scatter(slots, places).gather(slots)
            self._levels.append(level)
            lost = winners != places
            left, places, winners = left.filter(lost), places.filter(lost), winners.filter(lost)
            equal = self._stored.gather(winners) == left
            shared += [winners.filter(equal), places.filter(equal)]
            left, places = left.filter(~equal), places.filter(~equal)
        if any(map(len, shared)):
            self._stored = self._stored.scatter(pl.concat(shared), None)

    def find(self, fingerprints: pl.Series) -> pl.Series:
        """Gives the place of each, or NULL."""
        return self._find(fingerprints.to_physical(), self._levels)

    def _find(self, fingerprints: pl.Series, levels: list[pl.Series]) -> pl.Series:
        if not levels or fingerprints.is_empty():
            return pl.repeat(None, fingerprints.len(), dtype=pl.UInt32, eager=True)
        places = levels[0].gather(_slots(fingerprints, levels[0]))
        others = (self._stored.gather(places) != fingerprints).fill_null(True).arg_true()
        return places.scatter(others, self._find(fingerprints.gather(others), levels[1:]))


def _slots(fingerprints: pl.Series, level: pl.Series) -> pl.Series:
    return fingerprints.cast(pl.UInt32, wrap_numerical=True) % level.len()
