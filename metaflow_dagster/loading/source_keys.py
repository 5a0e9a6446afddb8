"""`deletes=missing` with a watermark: finds the members that have left the source by reading its keys alone."""

from collections.abc import Iterable

import polars as pl

from metaflow_dagster.frames.names import RECORD
from metaflow_dagster.frames.text import widened
from metaflow_dagster.loading.intake import Intake
from metaflow_dagster.merge.row_hash import stable_hashes
from metaflow_dagster.sources.base import Remainder
from metaflow_dagster.sources.repeats import encoded
from metaflow_dagster.tables.erasures import key_texts
from metaflow_dagster.tables.merging import members_where
from metaflow_dagster.tables.table import Table, live_rows
from metaflow_dagster.tables.transaction import LoadTransaction

_HASH = "hash"


class SourceKeys:
    """Compares the source's keys with the table's live members, before the delivery's rows are taken in.

    A key that only the source has, with no new row, came in below the watermark, as a restored row does. Its row is
    fetched and added to the delivery, unless it is one that an earlier load found to be bad.
    """

    def __init__(self, txn: LoadTransaction, intake: Intake, remainder: Remainder) -> None:
        self._intake, self._remainder, self._table = intake, remainder, intake.table
        self._mapping, self._key = intake.mapping.of_key(), list(intake.table.layout.key)
        self.readable = True  # whether every row's key could be read
        present = self._keys(remainder.chunks(self._mapping.positions))
        live = members_where(txn, self._table, *live_rows(self._table.layout.versioned))
        self.live = live.height
        delivered = self._keys(intake.reading.chunks())
        self._present, stored = self._sorted_hashes(present), self._sorted_hashes(live)
        self.missing = self._without(self._having(live, _only_in(stored, self._present)), delivered)
        unseen = self._having(present, _only_in(self._present, stored))
        known_as_bad = _hashes(unseen).is_in(_known_bad_hashes(self._table).implode())
        self.known_bad = unseen.filter(known_as_bad)
        self._fetch(self._without(unseen.filter(~known_as_bad), delivered))

    def lacking(self, members: pl.DataFrame) -> pl.DataFrame:
        """Gives those of these members that the source no longer has."""
        return self._having(members, _only_in(self._sorted_hashes(members), self._present))

    def _key_hashes(self, members: pl.DataFrame) -> pl.Series:
        """Hashes the keys to 64 bits. Among a million keys, a deleted one shares a hash once in 10^13."""
        return widened(members, self._table.merge_spec.dtypes).hash_rows()

    def _sorted_hashes(self, members: pl.DataFrame) -> pl.Series:
        return self._key_hashes(members).sort()

    def _having(self, members: pl.DataFrame, hashes: pl.Series) -> pl.DataFrame:
        return members.filter(self._key_hashes(members).is_in(hashes.implode()))

    def _fetch(self, members: pl.DataFrame) -> None:
        """Reads the source again, and adds these members' rows to the delivery.

        Rows that were written between the two reads are past the watermark, and come with the next delivery.
        """
        if members.height:
            members = self._without(members, self._keys(self._remainder.chunks(self._mapping.positions, only_new=True)))
        for chunk in self._remainder.chunks() if members.height else ():
            wanted = self._keyed(chunk).join(members, self._key, "semi", nulls_equal=True)
            self._remainder.add(chunk.filter(pl.col(RECORD).is_in(wanted[RECORD].implode())))

    def _keys(self, chunks: Iterable[pl.DataFrame]) -> pl.DataFrame:
        return pl.concat([self._table.stored.empty(self._key), *(self._keyed(chunk)[self._key] for chunk in chunks)])

    def _keyed(self, chunk: pl.DataFrame) -> pl.DataFrame:
        """Gives RECORD and the key. A key that refers to a missing parent is no member's, and is left out."""
        conformed, references = self._mapping.conform(chunk), self._intake.references
        self.readable &= conformed.bad.is_empty()
        rows = references.look_up_key(conformed.rows)
        found = (pl.col(part).is_null() for part in references.parts(self._key) if part in rows.columns)
        return widened(rows.filter(True, *found).select(RECORD, *self._key), self._table.merge_spec.dtypes)

    def _without(self, members: pl.DataFrame, others: pl.DataFrame) -> pl.DataFrame:
        return members.join(others, self._key, "anti", nulls_equal=True)


def _only_in(ones: pl.Series, others: pl.Series) -> pl.Series:
    """Subtracts one sorted series from another, several times faster than a join."""
    if others.is_empty():
        return ones
    return ones.filter(others.gather(others.search_sorted(ones).clip(upper_bound=others.len() - 1)) != ones)


def note_bad_keys(table: Table, members: pl.DataFrame) -> None:
    """Remembers the members whose rows are bad, so that later loads do not fetch and reject them again."""
    table.blobs.put("left_out", _hashes(members).unique().to_frame(_HASH))


def _known_bad_hashes(table: Table) -> pl.Series:
    """Reads the hashes that `note_bad_keys` stored in the last load."""
    last = table.history.of_source("").last
    parts = [part[_HASH] for part in table.blobs.get("left_out", last.id)] if last else []
    return pl.concat([pl.Series(dtype=pl.String), *parts])


def _hashes(members: pl.DataFrame) -> pl.Series:
    return stable_hashes(encoded(key_texts(members), members.columns)).cast(pl.String)
