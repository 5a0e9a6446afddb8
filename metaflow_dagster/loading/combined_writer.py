"""Several deliveries of a `merge` table that are read and recorded one by one, and then merged at once."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import polars as pl

from metaflow_dagster.errors import Held, MetaflowError
from metaflow_dagster.frames.names import FINGERPRINT
from metaflow_dagster.frames.spool import Spool
from metaflow_dagster.frames.work_folder import work_folder
from metaflow_dagster.ledger.records import Load
from metaflow_dagster.loading.fingerprints import Fingerprinter
from metaflow_dagster.loading.guards import emptied_columns
from metaflow_dagster.loading.intake import Intake
from metaflow_dagster.loading.merge_writer import event_kind, guard_member_deletes, limits_a_feed, snapshot_scope
from metaflow_dagster.loading.results import LoadResult
from metaflow_dagster.loading.shared_commits import NeedsOwnCommit
from metaflow_dagster.loading.unchanged_rows import UnchangedRows
from metaflow_dagster.loading.writer import Written, counts_of
from metaflow_dagster.merge.combined import blanked, gained
from metaflow_dagster.merge.fields import AT, DELIVERY, Kind
from metaflow_dagster.merge.stored_events import kind
from metaflow_dagster.metadata.specs import ColumnSpec
from metaflow_dagster.sources.base import Delivery, OpenDelivery
from metaflow_dagster.tables.blanking import Blanking
from metaflow_dagster.tables.combined_merging import Unmerged, merge_together
from metaflow_dagster.tables.merging import bucket_rows, tie_break
from metaflow_dagster.tables.table import Table, live_rows
from metaflow_dagster.tables.transaction import LoadTransaction
from metaflow_dagster.tables.writing import Tally

Scope = tuple[tuple[str, str], ...]

_MOST_BUCKETS = 2  # of events that come in order. Their new rows wait in memory, so that they get their keys in order.


@dataclass(frozen=True)
class _Waiting:
    """What is needed of a delivery once it has been merged."""

    id: int
    position: int  # in `CombinedWriter.results`
    place: str
    accepted: Collection[str]
    repeated: int  # rows that were dropped since the snapshot before had them


class CombinedWriter:
    """Takes the place of `MergeWriter` for deliveries whose times do not go back, within one transaction.

    Each goes through `DeliveryLoad` as usual, which records it as if it had changed nothing. Here its rows only become
    events. `merge` then merges them all, and completes the records and the `results`. Until then nothing may read the
    table. The loads keep no undo data.
    """

    def __init__(self) -> None:
        self.results: list[LoadResult] = []
        self._waiting: list[_Waiting] = []
        self._open: tuple[LoadTransaction, Table, Spool] | None = None  # the last delivery's, and all the events
        self._columns: Sequence[ColumnSpec] = ()
        self._last_snapshots: dict[Scope, pl.DataFrame] = {}  # key and fingerprint of each member that one named
        self._first_snapshots: list[int] = []  # those that have no snapshot before them to tell what they lack

    def takes(self, delivery: Delivery) -> bool:
        """Whether the merge would play the delivery after all those that wait."""
        if not (delivery.time and self._open):
            return delivery.time is not None
        last = self._open[1].history.by_id[self._waiting[-1].id]
        return (delivery.time, tie_break(delivery.date, delivery.name)) >= (
            last.at,
            tie_break(last.date, last.delivery),
        )

    def make_room(self, columns: Sequence[ColumnSpec]) -> None:
        """Merges what waits, if it is much or if the next delivery has other columns, which may alter the table."""
        if self._open:
            txn, table, events = self._open
            is_full = not txn.reloading and events.rows > _MOST_BUCKETS * bucket_rows(table.merge_spec)
            if is_full or columns != self._columns:
                self.merge()
        self._columns = columns

    def write(self, opened: OpenDelivery, intake: Intake) -> Written:
        """Reads and checks the delivery, and keeps its events."""
        txn, table, tally = opened.txn, intake.table, Tally()
        events = self._open[2] if self._open else Spool(work_folder(txn.catalog.settings.home))
        settings, parts = txn.definitions.of(table.name).settings, intake.references.parts(table.columns)
        fingerprinter = Fingerprinter(table, settings or {}, intake.reading, intake.mapping, parts)
        nobody = table.stored.empty(table.layout.key)
        intake.unchanged = UnchangedRows(table, intake.reading, fingerprinter, nobody, None, opened.spool, False)
        intake.take()
        bad, readable = intake.bad_keys()
        is_snapshot = table.spec.deletes_missing or opened.delivery.complete
        scope = snapshot_scope(txn, table, opened.delivery, readable, tally) if is_snapshot else None
        when = pl.lit(opened.record.at).alias(AT), pl.lit(opened.record.id, pl.Int64).alias(DELIVERY)
        repeated = 0
        if scope is None:
            self._last_snapshots.clear()
            for rows in intake.rows():
                events.append(_events(rows, table, when))
        else:
            snapshot = _Snapshot(table, self._snapshot_before(opened, table, scope))
            for said in snapshot.events(intake.rows(), bad, when):
                events.append(said)
            self._first_snapshots += [opened.record.id] * (snapshot.before is None)
            self._last_snapshots[tuple(scope.items())], repeated = snapshot.named, snapshot.repeated
        position = len(self.results)
        self._waiting.append(_Waiting(opened.record.id, position, intake.reading.place, opened.accepted, repeated))
        self._open = txn, table, events
        return Written(tally, scope)

    def _snapshot_before(self, opened: OpenDelivery, table: Table, scope: dict[str, str]) -> pl.DataFrame | None:
        """Gives what the last snapshot of the scope named, unless a load that is not being merged may lie between."""
        if not (opened.txn.reloading and self._waiting):
            return self._last_snapshots.get(tuple(scope.items()))
        first, own = table.history.by_id[self._waiting[0].id], {load.id for load in opened.delivery.corrects}
        others = (load for load in table.history.standing if load.id < first.id and load.id not in own)
        between = any(first.at <= load.at <= opened.record.at and load.scope in (None, scope) for load in others)
        return None if between else self._last_snapshots.get(tuple(scope.items()))

    def merge(self) -> None:
        """Merges the deliveries that wait. Outside a reload, one that a guard would hold raises `NeedsOwnCommit`."""
        if not self._open:
            return
        (txn, table, events), waiting, first_snapshots = self._open, self._waiting, self._first_snapshots
        self._open, self._waiting, self._first_snapshots, self._last_snapshots = None, [], [], {}
        records = [table.history.by_id[each.id] for each in waiting]
        try:
            with events:
                counts = merge_together(txn, table, Unmerged(records, events, first_snapshots))
        except MetaflowError:
            if txn.reloading:
                raise
            raise NeedsOwnCommit(waiting[0].position) from None
        _guard(txn, table, waiting, records, counts)
        self._complete(table, waiting, records, counts)
        txn.save_blobs_and_keys()
        txn.ledger.complete(table.name, records)

    def _complete(self, table: Table, waiting: list[_Waiting], records: list[Load], counts: list[Counter[str]]) -> None:
        """Puts into each record and result what its delivery did."""
        rows = table.rows - sum(count["rows"] for count in counts)
        keys_to_come = sum(count["new_rows"] for count in counts)
        for each, record, count in zip(waiting, records, counts, strict=True):
            tally = Tally(count["inserted"], count["updated"], count["deleted"], count["corrected"])
            before, rows, keys_to_come = record.counts, rows + count["rows"], keys_to_come - count["new_rows"]
            record.counts = counts_of(table.spec, tally, before.read, before.rejected, before.inferred)
            record.rows, record.changed = rows, record.changed or count["changed"] > 0
            record.referrers = table.referrers if count["versions"] else None
            if table.layout.has_numbered_key and count["new_rows"]:  # a reload may have used old keys again
                record.last_key = table.keys.last - (0 if record.again else keys_to_come)
            self.results[each.position] = replace(self.results[each.position], counts=record.counts)


def _events(rows: pl.DataFrame, table: Table, when: Sequence[pl.Expr]) -> pl.DataFrame:
    return rows.select(*table.merge_spec.dtypes, FINGERPRINT, event_kind(rows), *when)


class _Snapshot:
    """Turns one snapshot into events, less the rows that the snapshot `before` had, as the journal leaves those out."""

    def __init__(self, table: Table, before: pl.DataFrame | None) -> None:
        self._table, self._key, self.before = table, table.layout.key, before
        self.named = pl.DataFrame()
        self.repeated = 0

    def events(
        self, chunks: Iterator[pl.DataFrame], bad: pl.DataFrame, when: Sequence[pl.Expr]
    ) -> Iterator[pl.DataFrame]:
        """Gives the changed rows, the members whose rows were bad, and a delete for each that only `before` had."""
        key, before, named = self._key, self.before, []
        # A row's type 0 values may differ from its member's, and then the journal keeps each repeat.
        known = None if before is None or self._table.merge_spec.fixed else before[FINGERPRINT].to_physical().implode()
        for rows in chunks:
            named.append(rows[[*key, FINGERPRINT]])
            if known is not None:
                is_new = ~rows[FINGERPRINT].to_physical().is_in(known).fill_null(False)
                self.repeated += rows.height - int(is_new.sum())
                # The texts are copied, or a few rows would keep all the chunk's alive.
                rows = rows.lazy().filter(is_new).with_columns(pl.col(pl.String) + "").collect()
            yield _events(rows, self._table, when)
        self.named = pl.concat(named)
        if bad.height:
            bad = bad.join(self.named, on=key, how="anti", nulls_equal=True)
            self.named = pl.concat([self.named, bad], how="diagonal")
            yield bad.select(*key, kind(Kind.BAD), *when)
        if before is not None:
            missing = before.lazy().join(self.named.lazy(), on=key, how="anti", nulls_equal=True)
            yield missing.select(*key, kind(Kind.DELETE), *when).collect()


def _guard(
    txn: LoadTransaction, table: Table, waiting: list[_Waiting], records: list[Load], counts: list[Counter[str]]
) -> None:
    """Applies to each delivery the guards that go by what it did. The table is as the last of them left it."""
    live_now = table.stored.count(live_rows(table.layout.versioned)) if limits_a_feed(table.spec) else 0
    to_come: Counter[str] = Counter()
    for count in counts:
        to_come.update(count)
    for each, record, count in zip(waiting, records, counts, strict=True):
        live = live_now - (to_come["more_live"] if limits_a_feed(table.spec) and not txn.reloading else 0)
        live = max(live, count["live"] + each.repeated)
        try:
            guard_member_deletes(table.spec, each.place, count["deleted"], live, each.accepted)
        except Held:
            if txn.reloading:
                raise
            raise NeedsOwnCommit(each.position) from None
        fields = table.merge_spec.values
        blanking = Blanking(
            blanked=Counter({field: count[blanked(field)] for field in fields}),
            gained=Counter({field: to_come[gained(field)] for field in fields}),
        )
        looks_cut = record.cut_file and record.scope is not None and count["deleted"]
        if not txn.reloading and (looks_cut or emptied_columns(blanking, table, record.scope)):
            raise NeedsOwnCommit(each.position)
        to_come.subtract(count)
