"""The writers for `append`, `replace` and `consolidate`."""

import zlib
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from datetime import timedelta
from itertools import chain, islice

import polars as pl

from metaflow_dagster.errors import Held, Refused, Unavailable, command
from metaflow_dagster.frames.spool import Spool
from metaflow_dagster.ledger.history import History
from metaflow_dagster.ledger.ledger import Ledger
from metaflow_dagster.ledger.records import Load
from metaflow_dagster.loading.intake import Frames, Intake
from metaflow_dagster.loading.writer import Writer, Written, guard_deletes
from metaflow_dagster.merge.change_set import ChangeSet, as_new
from metaflow_dagster.merge.fields import LOAD_ID
from metaflow_dagster.merge.row_hash import with_row_hash
from metaflow_dagster.sources.base import Delivery, OpenDelivery
from metaflow_dagster.tables.merging import in_buckets
from metaflow_dagster.tables.table import Table
from metaflow_dagster.tables.transaction import LoadTransaction
from metaflow_dagster.tables.undo import restore_rows
from metaflow_dagster.tables.writing import Tally, apply
from metaflow_dagster.warehouse.base import Condition, Where


class RowWriter(Writer):
    """Adds a delivery's rows as they come, and removes those of the loads that it replaces."""

    @abstractmethod
    def replaced_loads(self, history: History, delivery: Delivery) -> list[Load]:
        """Lists the loads whose rows make way for the delivery's."""

    @abstractmethod
    def guard(self, opened: OpenDelivery, intake: Intake, replaced: int) -> None:
        """Holds a delivery that gives too few rows for the `replaced` ones."""

    def write(self, opened: OpenDelivery, intake: Intake) -> Written:
        return self._write(opened, intake, lambda rows: None)

    def _write(self, opened: OpenDelivery, intake: Intake, see: Callable[[pl.DataFrame], None]) -> Written:
        """Removes the replaced rows and inserts the delivery's, calling `see` with each bucket.

        A small delivery is checked before anything is written, and a large one while it is.
        """
        table, txn, tally = intake.table, opened.txn, Tally()
        where = None if table.created else self._replaced_rows(table.history, opened.delivery)
        replaced = 0 if where is None else table.stored.count(where)

        def chunks() -> Iterator[pl.DataFrame]:
            yield from intake.early()
            opened.check()
            self.guard(opened, intake, replaced)
            yield from intake.rows()

        with _read_to_the_end(intake.prefetched(_new_rows(chunks(), table, txn))) as buckets:
            first = list(islice(buckets, 1))
            if where is not None:
                _remove(table, where, opened.spool(), tally)
            if table.name in txn.keeping_keys and table.layout.has_numbered_key and not table.spec.watermark:
                table.keys.offer(
                    table.keys.given(load.id for load in (*opened.delivery.corrects, *opened.delivery.rebuilds))
                )
            for rows in chain(first, buckets):
                apply(ChangeSet(table.name, rows), table, txn, tally)
                tally.inserted += rows.height
                see(rows)
        return Written(tally)

    def _replaced_rows(self, history: History, delivery: Delivery) -> Where | None:
        """Gives the condition for the stored rows that make way. None is no row, and an empty list is all."""
        loads = [load.id for load in self.replaced_loads(history, delivery)]
        return [Condition(LOAD_ID, "in", loads)] if loads else None

    def undo(self, txn: LoadTransaction, table: Table, load: Load) -> None:
        restore_rows(txn, table, load)


class AppendWriter(RowWriter):
    """Keeps the rows of every delivery."""

    def replaced_loads(self, history: History, delivery: Delivery) -> list[Load]:
        return list(delivery.corrects)

    def take_out(self, txn: LoadTransaction, table: Table, load: Load) -> Tally | None:
        deleted = table.stored.delete([Condition(LOAD_ID, "=", load.id)])
        table.rows -= deleted
        return Tally(deleted=deleted, changed=deleted > 0)

    def guard(self, opened: OpenDelivery, intake: Intake, replaced: int) -> None:
        """Holds a reload by watermark if the source no longer has all the rows that the table took from it."""
        if self.spec.watermark and (purged := replaced - (intake.read - opened.delivery.newer)) > 0:
            name, last = self.spec.name, max(load.at for load in opened.delivery.corrects)
            after = (last + timedelta(microseconds=1)).isoformat()
            raise Held(
                f"{intake.reading.place} no longer gives {purged:,} of the rows that {name} took from it. "
                f"`{command('reload', name, '--from', after)}` keeps the stored rows as they are, and later runs add "
                f"what is new: all the rows, if this is another source. To have only the rows that it gives now, run "
                f"`{command('rebuild', name, '--lose-history')}`."
            )


class ReplaceWriter(RowWriter):
    """Keeps the newest delivery of each scope."""

    undo_depth = 1
    keeps_history = False

    def replaced_loads(self, history: History, delivery: Delivery) -> list[Load]:
        scope = delivery.parameters
        return [load for load in history.newest_by_scope() if load.parameters == scope or not scope]

    def _replaced_rows(self, history: History, delivery: Delivery) -> Where | None:
        return super()._replaced_rows(history, delivery) if delivery.parameters else []

    def guard(self, opened: OpenDelivery, intake: Intake, replaced: int) -> None:
        removed = replaced - intake.given - intake.spool.rows
        place, emptied = intake.reading.place, removed >= replaced
        guard_deletes(self.spec, place, removed, replaced, opened.accepted, by_default=emptied, verb="remove")

    def loads_in_effect(self, history: History) -> list[Load]:
        return history.newest_by_scope()

    def take_out(self, txn: LoadTransaction, table: Table, load: Load) -> Tally | None:
        if any(load.id == shown.id for shown in self.loads_in_effect(table.history)):
            raise Refused(
                f"{table.name} holds the rows of {load.delivery}, and no longer has those that they replaced. "
                "Correct the file, or deliver a later one."
            )
        return None

    def write(self, opened: OpenDelivery, intake: Intake) -> Written:
        """Writes the delivery, and counts it as no change if an undated read gave the same rows as the last.

        A database is read whether or not it has changed, and the table's dependents need not load the same rows again.
        """
        delivery, table, hashes = opened.delivery, intake.table, []
        if delivery.files or delivery.date or table.layout.has_numbered_key:
            return super().write(opened, intake)
        fields = sorted(table.merge_spec.dtypes)
        written = self._write(opened, intake, lambda rows: hashes.append(_hash_sum(rows, fields)))
        opened.record.rows_digest = f"{sum(hashes):x}.{zlib.crc32(repr(table.merge_spec.dtypes).encode()):x}"
        last = table.history.last
        written.tally.changed &= not (last and last.rows_digest == opened.record.rows_digest)
        return written


class ConsolidateWriter(ReplaceWriter):
    """Keeps all the files now present, which are one delivery."""

    def quarantining(self, history: History) -> list[Load]:
        """Lists at most the last load, since each consolidation finds the bad rows of the one before it again."""
        return [load for load in history.standing[-1:] if load.counts.rejected]

    def _superseded(self, ledger: Ledger, recent: list[Load], floor_before: int) -> list[Load]:
        """Lists the loads that are finally replaced, and removes their lists of files from the ledger.

        Every consolidation lists all the files, so the lists would grow with the square of their number.
        """
        floor = ledger.history(self.spec.name).undo_floor
        superseded = super()._superseded(ledger, recent, floor_before) + [load for load in recent if load.id < floor]
        if listing := [load for load in superseded if load.files]:
            for load in listing:
                load.files = {}
            ledger.amend(self.spec.name, listing)
        return superseded


@contextmanager
def _read_to_the_end(buckets: Frames) -> Iterator[Frames]:
    """Reads on if the table refuses a row, since a reason to hold the delivery, such as being a copy, says more."""
    with closing(buckets):
        try:
            yield buckets
        except Unavailable:
            with suppress(Unavailable):
                deque(buckets, maxlen=0)
            raise


def _hash_sum(rows: pl.DataFrame, fields: list[str]) -> int:
    """Sums the rows' hashes. Another release of Polars may give another sum, which costs one needless delivery."""
    return int(rows.select(fields).hash_rows().cast(pl.Int128).sum())


def _remove(table: Table, where: Where, old: Spool, tally: Tally) -> None:
    """Deletes the rows that meet the condition, and keeps them as undo data."""
    for rows in table.stored.stream(table.schema.names, where):
        old.append(rows)
    for rows in old:
        table.blobs.put("rows", rows)
        tally.show(table, rows, None)
    tally.deleted = table.stored.delete(where)
    table.rows -= tally.deleted


def _new_rows(chunks: Iterator[pl.DataFrame], table: Table, txn: LoadTransaction) -> Frames:
    for rows in in_buckets(chunks, table.merge_spec):
        yield as_new(with_row_hash(rows, table.merge_spec), txn.stamp)
