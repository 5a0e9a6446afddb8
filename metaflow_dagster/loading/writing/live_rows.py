"""Sets a delivery against the table's live rows: which of its rows are unchanged, and which members it lacks."""

from collections.abc import Iterator
from functools import cached_property

import polars as pl

from metaflow_dagster.frames.names import DELETE, RECORD
from metaflow_dagster.frames.spool import Spool
from metaflow_dagster.loading.tables.table import Table, live_rows
from metaflow_dagster.merge.fields import ROW_HASH, UNKNOWN_KEY
from metaflow_dagster.merge.row_hash import row_hashes, stable_hashes
from metaflow_dagster.merge.unchanged import StoredHashes
from metaflow_dagster.warehouse.base import Condition

# Reading every stored hash pays once the delivery has this share of the table's rows. Below it, fetching by key does.
_WORTH_HASHING = 1 / 8
FEW_ROWS = 2000


class LiveRows:
    def __init__(
        self, table: Table, restless: pl.DataFrame, parts: list[str], unknown: str | None, keys: Spool, same: Spool
    ) -> None:
        """`restless` members have changes at or after the delivery's time, so their stored rows say nothing of it.

        `unknown` is the field that holds -1 in the unknown member's row.
        """
        self._table, self._parts, self._unknown, self._keys = table, parts, unknown, keys
        self._restless = restless.hash_rows().implode() if restless.height else None
        self._complete = table.spec.deletes_missing
        self._seen = 0
        keys.budget, same.budget = keys.budget // 8, same.budget // 8
        self.same = same  # RECORD and key of each unchanged row

    @cached_property
    def _hashes(self) -> StoredHashes:
        return StoredHashes(self._read())

    def _read(self) -> Iterator[pl.Series]:
        where = live_rows(self._table.layout.versioned)
        where += [Condition(self._unknown, "!=", UNKNOWN_KEY)] if self._unknown else []
        for rows in self._table.stored.stream([ROW_HASH, *(self._table.layout.key if self._complete else ())], where):
            short = stable_hashes(rows[ROW_HASH]).alias(ROW_HASH)
            if self._complete:
                self._keys.append(rows.with_columns(short))
            yield short

    def sift(self, rows: pl.DataFrame) -> pl.DataFrame:
        """The rows that may differ from what is stored."""
        self._seen += rows.height
        if not self._complete and self._seen < max(FEW_ROWS, _WORTH_HASHING * self._table.rows):
            return rows
        key = self._table.layout.key
        doubts = [pl.col(part).is_not_null() for part in self._parts] + [pl.col(DELETE)] * (DELETE in rows.columns)
        if self._restless is not None:
            doubts.append(pl.lit(rows.select(key).hash_rows().is_in(self._restless)))
        hashes = stable_hashes(row_hashes(rows, self._table.shape.dtypes, to_store=False))
        if doubts:
            hashes = rows.select(pl.when(~pl.any_horizontal(doubts)).then(hashes)).to_series()
        same = self._hashes.match(hashes)
        self.same.append(rows.select(RECORD, *key).filter(same))
        # The texts are copied, or a few rows would keep all the chunk's alive.
        return rows.filter(~same).with_columns(pl.col(pl.String) + "")

    def release(self) -> None:
        """Frees the memory that only sifting and `unmatched` need."""
        vars(self).pop("_hashes", None)
        self._keys.close()

    def unmatched(self) -> pl.DataFrame:
        """The live members for which no unchanged row came."""
        unmatched = pl.col(ROW_HASH).is_in(self._hashes.unmatched().implode()).fill_null(True)
        members = [keys.filter(unmatched) for keys in self._keys]
        return self._table.anchored(pl.concat(members)).select(self._table.layout.key)
