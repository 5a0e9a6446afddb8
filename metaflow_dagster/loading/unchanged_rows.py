"""Finds a delivery's unchanged rows by hash, and the live members that it lacks."""

from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import chain

import polars as pl

from metaflow_dagster.frames.ahead import ahead
from metaflow_dagster.frames.names import DELETE, RECORD
from metaflow_dagster.frames.spool import Spool
from metaflow_dagster.merge.fields import ROW_HASH
from metaflow_dagster.merge.row_hash import row_hashes, stable_hashes
from metaflow_dagster.merge.unchanged import StoredHashes
from metaflow_dagster.tables.table import Table, live_rows
from metaflow_dagster.warehouse.base import Condition

# Reading every stored hash pays once the delivery has this share of the table's rows. Below it, fetching by key does.
_WORTH_HASHING = 1 / 16
FEW_ROWS = 2000


class UnchangedRows:
    def __init__(
        self,
        table: Table,
        changed_later: pl.DataFrame,
        parts: list[str],
        unknown: str | None,
        spool: Callable[[], Spool],
        journalled: bool,
        is_snapshot: bool,
    ) -> None:
        """`changed_later` are the members with changes from the delivery's time on, whose rows say nothing of it.

        `unknown` is the field that holds -1 in the unknown member's row.
        """
        self._table, self._parts, self._unknown = table, parts, unknown
        self._changed_later = changed_later.hash_rows().implode() if changed_later.height else None
        self._complete = is_snapshot
        self._notes_same = journalled or is_snapshot or table.spec.has_deletes
        self._first, self._keys = spool(), spool()
        self.same = spool()  # RECORD and key of each unchanged row, where the journal or the deletes need them
        self._keys.budget = self.same.budget = self.same.budget // 8

    @cached_property
    def _hashes(self) -> StoredHashes:
        return StoredHashes(self._read(), remembers=self._complete)

    def _read(self) -> Iterator[pl.Series]:
        where = live_rows(self._table.layout.versioned)
        where += [Condition(self._unknown, "!=", self._table.unknown_key)] if self._unknown else []
        for rows in self._table.stored.stream([ROW_HASH, *(self._table.layout.key if self._complete else ())], where):
            short = stable_hashes(rows[ROW_HASH]).alias(ROW_HASH)
            if self._complete:
                self._keys.append(rows.with_columns(short))
            yield short

    def drop_unchanged(self, chunks: Iterator[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        """Gives the rows that may differ from what is stored. A delivery that turns out small is given whole."""
        enough = 0 if self._complete else max(FEW_ROWS, _WORTH_HASHING * self._table.rows)
        with self._first as first:
            for rows in chunks:
                first.append(rows)
                if first.rows >= enough:
                    break
            if first.rows < enough:
                yield from first
                return
            hashed = (rows.hstack([self._hash(rows)]) for rows in chain(first, chunks))
            for rows in hashed if self._parts else ahead(hashed):  # making a chunk looks up its parents
                yield self._without_matches(rows)
        if not self._complete:
            self.release()

    def _hash(self, rows: pl.DataFrame) -> pl.Series:
        """Hashes the rows, with NULL where a match would not show that the row is unchanged."""
        key = self._table.layout.key
        doubts = [pl.col(part).is_not_null() for part in self._parts] + [pl.col(DELETE)] * (DELETE in rows.columns)
        if self._changed_later is not None:
            doubts.append(pl.lit(rows.select(key).hash_rows().is_in(self._changed_later)))
        hashes = stable_hashes(row_hashes(rows, self._table.merge_spec.dtypes))
        if doubts:
            hashes = rows.select(pl.when(~pl.any_horizontal(doubts)).then(hashes)).to_series()
        return hashes.alias(ROW_HASH)

    def _without_matches(self, rows: pl.DataFrame) -> pl.DataFrame:
        same, key = self._hashes.match(rows.drop_in_place(ROW_HASH)), self._table.layout.key
        if self._notes_same:
            self.same.append(rows.select(RECORD, *key).filter(same))
        # The texts are copied, or a few rows would keep all the chunk's alive.
        return rows.filter(~same).with_columns(pl.col(pl.String) + "")

    def release(self) -> None:
        """Frees the memory that only `drop_unchanged` and `unmatched` need."""
        vars(self).pop("_hashes", None)
        self._keys.close()

    def unmatched(self) -> pl.DataFrame:
        """The live members for which no unchanged row came."""
        members = self._hashes.unmatched(self._keys, ROW_HASH)
        return self._table.to_durable_keys(pl.concat(members)).select(self._table.layout.key)
