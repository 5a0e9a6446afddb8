"""Runs the merge on a stored table: fetches what is stored of some members, and writes what comes out."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cache, cached_property
from math import ceil

import polars as pl

from metaflow_dagster.datasets.stores.listing import natural_key
from metaflow_dagster.frames.prefetch import prefetched
from metaflow_dagster.frames.spool import regrouped
from metaflow_dagster.ledger.records import Load
from metaflow_dagster.merge.fields import (
    AT,
    BEGINNING,
    DELIVERY,
    IS_CURRENT,
    KEY,
    LOAD_ID,
    VALID_FROM,
    VALID_TO,
    Kind,
)
from metaflow_dagster.merge.replay import Merge, Merged
from metaflow_dagster.merge.spec import DeliveryInfo, MergeSpec, Timeline
from metaflow_dagster.merge.stored_events import kind
from metaflow_dagster.tables.children import unknown_field
from metaflow_dagster.tables.table import Table
from metaflow_dagster.tables.transaction import LoadTransaction
from metaflow_dagster.tables.writing import Tally, apply
from metaflow_dagster.warehouse.base import ROW_GROUP, Condition

BUCKET_VALUES = 3_000_000  # rows times columns
_FEW_MEMBERS = 10_000
_MOST_BUCKETS = 100  # for a delivery that changes every row

Keep = Callable[[pl.DataFrame, pl.DataFrame], pl.DataFrame]


def bucket_rows(merge_spec: MergeSpec) -> int:
    """Gives how many of a table's rows to handle at once."""
    rows = max(1, BUCKET_VALUES // max(len(merge_spec.dtypes), 12))
    return rows - rows % ROW_GROUP or rows


def in_buckets(chunks: Iterable[pl.DataFrame], merge_spec: MergeSpec) -> Iterator[pl.DataFrame]:
    """Regroups rows for inserting. A small last insert would make DuckDB write the row group before it again."""
    rows = bucket_rows(merge_spec)
    return regrouped(chunks, rows, least=ROW_GROUP if rows >= ROW_GROUP else 0)


def without_values(members: pl.DataFrame, merge_spec: MergeSpec, at: datetime) -> pl.DataFrame:
    """Events that say when, and nothing of the members' values."""
    unsaid = (pl.lit(None, merge_spec.dtypes[name]).alias(name) for name in merge_spec.values)
    return members.with_columns(pl.lit(at).alias(AT), *unsaid)


@dataclass
class BucketMerger:
    """Merges events into a table in buckets of whole members, so that memory stays bounded."""

    txn: LoadTransaction
    table: Table
    timeline: Timeline
    journalled: bool
    was_empty: bool = False  # the table had no row when the load began to write
    tally: Tally = field(default_factory=Tally)
    live: int = 0  # of the members merged so far, those that were live at the delivery's time

    def merge(self, incoming: pl.DataFrame, since: datetime, keep: Keep | None = None) -> None:
        """Merges the events into the table, one bucket of members at a time.

        Stored rows are fetched for several buckets at once, because each fetch scans the table. `keep` is given the
        events and those rows, and gives back the events to merge.
        """
        journal, merge_spec = self.txn.journal(self.table.name), self.table.merge_spec
        members = (
            incoming[merge_spec.key].unique(maintain_order=True)
            if merge_spec.has_changed_at
            else incoming[merge_spec.key]
        )
        stored = self._stored(members)
        if keep and (kept := keep(incoming, stored)).height < incoming.height:
            incoming, members = kept, kept[merge_spec.key]
            if kept.is_empty():
                return
        in_order = not (self.timeline.later or merge_spec.has_changed_at)
        entries = None if self.was_empty else journal.fetch(members, None if in_order else since)
        merge = Merge(
            merge_spec if self.journalled else replace(merge_spec, dropped=()),
            self.timeline,
            self.txn.stamp,
            since,
            self.journalled,
        )
        events = incoming.height + stored.height + (0 if entries is None else entries.height)
        in_one = self.was_empty and not merge_spec.has_changed_at  # these come as one bucket
        size = members.height if in_one else max(1, members.height * self._most_events // events)
        outcomes = (merge(bucket, stored, entries) for bucket in self._split(incoming, members, size))
        for merged in prefetched(outcomes) if size < members.height else outcomes:
            self._write(merged)

    def _stored(self, members: pl.DataFrame) -> pl.DataFrame:
        return self.table.stored.empty(self.table.schema.names) if self.was_empty else stored_rows(self.table, members)

    def _split(self, incoming: pl.DataFrame, members: pl.DataFrame, size: int) -> Iterator[pl.DataFrame]:
        if not self.table.merge_spec.has_changed_at or members.height <= size:
            return incoming.iter_slices(size if members.height > size else incoming.height)
        on = members.columns
        return (
            incoming.join(some, on, "semi", nulls_equal=True, maintain_order="left")
            for some in members.iter_slices(size)
        )

    @cached_property
    def _bucket_rows(self) -> int:
        """The size of a bucket. It grows with a very large table, since each bucket may scan all of it."""
        size = bucket_rows(self.table.merge_spec)
        return size if self.was_empty else size * max(1, round(self.table.rows / (size * _MOST_BUCKETS)))

    @cached_property
    def _most_events(self) -> int:
        """How many events fit a bucket, given that each later snapshot may add one for each member."""
        later = sum(info.at >= self.timeline.current.at for info in self.timeline.snapshots)
        return max(1, self._bucket_rows // (1 + (later if self.table.merge_spec.fixed else min(later, 3))))

    def fetch_size(self, rows: int) -> int:
        """For how many of the delivery's rows to fetch at once: fewer where members have many versions."""
        size, table = self._bucket_rows, self.table
        if self.was_empty:
            return size
        deep = table.layout.versioned and table.rows > size and rows > _FEW_MEMBERS
        depth = table.rows // max(1, table.stored.count([Condition(IS_CURRENT, "=", True)])) if deep else 1
        most = max(min(size, _FEW_MEMBERS), 3 * size // max(1, depth))
        return max(most, ceil(rows / max(1, ceil(rows / most - 0.25))))  # a small remainder is not worth another

    def _write(self, merged: Merged) -> None:
        table, journal = self.table, self.txn.journal(self.table.name)
        journal.remove(merged.entries_removed)
        journal.add(merged.entries_added)
        apply(merged.changes, table, self.txn, self.tally)
        self.tally.inserted += merged.inserted
        self.tally.updated += merged.updated
        self.tally.deleted += merged.deleted
        self.live += merged.live


def stored_rows(table: Table, members: pl.DataFrame) -> pl.DataFrame:
    """Fetches the members' rows. A small table is read whole, which costs less than a join."""
    if table.rows <= min(_FEW_MEMBERS, 2 * members.height):
        rows = table.stored.read(table.schema.names)
        if table.layout.has_numbered_key:
            table.keys.note_all_stored(rows[KEY])
        return table.to_durable_keys(rows)
    return table.fetch(members)


def rebuild_history(txn: LoadTransaction, table: Table) -> None:
    """Gives a column that has become type 2 the history that the journal has of it."""
    now = DeliveryInfo(txn.stamp.load_id, txn.stamp.time)
    buckets = BucketMerger(txn, table, timeline_of(table, now), journalled=True)
    for members in txn.journal(table.name).members().iter_slices(bucket_rows(table.merge_spec)):
        buckets.merge(without_values(members.with_columns(kind(Kind.NOTHING)), table.merge_spec, now.at), now.at)


def members_where(txn: LoadTransaction, table: Table, *where: Condition) -> pl.DataFrame:
    """Reads the keys of the stored rows that meet the conditions. The row -1 is no member, and never missing."""
    real = [Condition(unknown, "!=", table.unknown_key)] if (unknown := unknown_field(txn, table)) else []
    return table.to_durable_keys(table.stored.read(table.layout.key, [*where, *real])).select(table.layout.key)


def members_changed_by(txn: LoadTransaction, table: Table, loads: Sequence[Load]) -> pl.DataFrame:
    """Finds the members of which these deliveries said more than "the same"."""
    key, ids, times = table.layout.key, [load.id for load in loads], [load.at for load in loads]
    if not loads:
        return table.stored.empty(key)
    marks = [(LOAD_ID, ids), *((VALID_FROM, times), (VALID_TO, times)) * table.layout.versioned]
    rows = [members_where(txn, table, Condition(field, "in", values)) for field, values in marks]
    entries = txn.journal(table.name).members([Condition(DELIVERY, "in", ids)])
    return pl.concat([*rows, entries]).unique()


def remove_delivery(txn: LoadTransaction, table: Table, load: Load) -> Tally:
    """Plays history again without one delivery, by correcting it with another that says nothing."""
    nothing = DeliveryInfo(txn.stamp.load_id, load.at)
    buckets = BucketMerger(txn, table, timeline_of(table, nothing, load.delivery, load.date, [load]), journalled=True)
    since = BEGINNING if table.merge_spec.has_changed_at else load.at
    for members in members_changed_by(txn, table, [load]).iter_slices(bucket_rows(table.merge_spec)):
        buckets.merge(without_values(members.with_columns(kind(Kind.NOTHING)), table.merge_spec, load.at), since)
    txn.members(table.name).infer_unused_reservations()
    txn.journal(table.name).remove_markers([load.id])
    return buckets.tally


_natural = cache(natural_key)
_TieBreak = tuple[datetime, tuple[str | int, ...]]
_Rank = tuple[_TieBreak, int]


def tie_break(date: datetime | None, name: str) -> _TieBreak:
    """Gives the sort key for deliveries of one time: date, then name, as if they had arrived together."""
    return date or datetime.min, _natural(name)


def timeline_of(
    table: Table, current: DeliveryInfo, name: str = "", date: datetime | None = None, corrects: Sequence[Load] = ()
) -> Timeline:
    """Lists the table's deliveries for the merge, with the current one, which has this name and date."""
    current = replace(current, absent=current.absent.union(table.merge_spec.dropped))
    deliveries = _ranked(table, table.history.standing, [((tie_break(date, name), current.id), current)])
    return Timeline(deliveries, current, frozenset(load.id for load in corrects))


def timeline_of_all(table: Table, in_hand: Sequence[Load], corrected: Sequence[Load]) -> Timeline:
    """Lists the table's deliveries for the merge of several, which the ledger has recorded already."""
    deliveries, (first, *others) = _ranked(table, [*corrected, *table.history.standing], []), in_hand
    current = next(info for info in deliveries if info.id == first.id)
    return Timeline(deliveries, current, *(frozenset(load.id for load in loads) for loads in (corrected, others)))


def _ranked(table: Table, loads: Sequence[Load], ranked: list[tuple[_Rank, DeliveryInfo]]) -> tuple[DeliveryInfo, ...]:
    """Adds the loads, and gives all in the order that breaks ties in time."""
    absences = _Absences(table)
    for load in loads:
        scope = load.scope and {absences.renamer(load)(field): text for field, text in load.scope.items()}
        info = DeliveryInfo(load.id, load.at, absences.of(load), scope, load.source)
        ranked.append(((tie_break(load.date, load.delivery), load.id), info))
    ranked.sort(key=lambda pair: pair[0])
    return tuple(info for _, info in ranked)


class _Absences:
    """Works out which fields each earlier load lacked. Most had those of the load before, and share one answer."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._last: tuple[Sequence[str] | None, frozenset[str]] = (None, frozenset())

    def renamer(self, load: Load) -> Callable[[str], str]:
        return self._table.history.renamer(load.id, self._table.schema.renamed)

    def of(self, load: Load) -> frozenset[str]:
        if load.fields != self._last[0] or load.id <= self._table.history.last_renaming():
            present = set(map(self.renamer(load), load.fields or ()))
            self._last = load.fields, frozenset(self._table.merge_spec.event_values) - present
        return self._last[1]
