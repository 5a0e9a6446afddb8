"""Runs the merge of several deliveries on a stored table, one bucket of members at a time."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import ceil

import polars as pl

from metaflow_dagster.frames.spool import Spool, regrouped
from metaflow_dagster.ledger.records import Load
from metaflow_dagster.merge.change_set import ChangeSet
from metaflow_dagster.merge.combined import ORDER, CombinedMerge
from metaflow_dagster.merge.fields import AT, DELIVERY, IS_CURRENT, Kind
from metaflow_dagster.merge.spec import in_scope
from metaflow_dagster.merge.stored_events import kind
from metaflow_dagster.tables.merging import bucket_rows, members_changed_by, members_where, stored_rows, timeline_of_all
from metaflow_dagster.tables.table import Table, live_rows
from metaflow_dagster.tables.transaction import LoadTransaction
from metaflow_dagster.tables.writing import Tally, apply
from metaflow_dagster.warehouse.base import Condition

_MOST_BUCKETS = 100  # since each scans the table and the events


@dataclass(frozen=True)
class Unmerged:
    """Deliveries that the ledger has recorded, and that have yet to be merged."""

    loads: Sequence[Load]
    events: Spool  # in the order of the deliveries and of their records
    first_snapshots: Sequence[int]  # loads whose events do not yet say which members they lack


def merge_together(txn: LoadTransaction, table: Table, unmerged: Unmerged) -> list[Counter[str]]:
    """Merges the deliveries. Gives each one's counts, as in `MergedTogether`; the last has `corrected` references."""
    corrected = [table.history.by_id[number] for load in unmerged.loads for number in load.corrects]
    journal, tally, since = txn.journal(table.name), Tally(), unmerged.loads[0].at
    timeline = timeline_of_all(table, unmerged.loads, corrected)
    load_times = {load.id: load.loaded_at for load in unmerged.loads}
    merge = CombinedMerge(table.merge_spec, timeline, txn.stamp, since, True, load_times)
    table.blobs.keeps_undo_data = False
    counts, new_rows = [], []
    for incoming in _buckets(txn, table, unmerged, corrected):
        members = incoming.select(table.layout.key).unique()
        entries = journal.fetch(members, since if timeline.later else None)
        result = merge.merge_all(incoming, stored_rows(table, members), entries)
        changes, removed = result.merged.changes, result.merged.entries_removed
        journal.remove(removed.filter(~pl.col(DELIVERY).is_in(list(timeline.corrected))) if removed.height else removed)
        journal.add(result.merged.entries_added)
        if not timeline.later:  # keys are given in the order of the deliveries, whatever the buckets
            new_rows.append(changes.inserted)
            changes = replace(changes, inserted=changes.inserted.clear())
        apply(changes, table, txn, tally)
        counts.append(result.counts)
    if new_rows:
        apply(ChangeSet(table.name, pl.concat(new_rows).sort(ORDER)), table, txn, tally)
    journal.remove_markers(list(timeline.corrected))
    by_load: dict[int, Counter[str]] = defaultdict(Counter)
    if counts:
        for row in pl.concat(counts, how="diagonal").group_by(DELIVERY).sum().iter_rows(named=True):
            by_load[row[DELIVERY]].update(row)
    by_load[unmerged.loads[-1].id]["corrected"] = tally.corrected
    return [by_load[load.id] for load in unmerged.loads]


def _buckets(
    txn: LoadTransaction, table: Table, unmerged: Unmerged, corrected: Sequence[Load]
) -> Iterator[pl.DataFrame]:
    """Gives all the events of some members at a time, with ORDER."""
    key, first = table.layout.key, unmerged.loads[0]
    replayed = members_changed_by(txn, table, corrected)
    members = pl.concat([replayed, *(events.select(key).unique() for events in _events(table, unmerged))]).unique()
    if unmerged.first_snapshots:
        may_be_missing = members_where(txn, table, *(() if corrected else live_rows(table.layout.versioned)))
        members = pl.concat([members, may_be_missing]).unique()
    count = _bucket_count(table, unmerged, members.height)
    for number in range(count):
        in_bucket = pl.struct(key).hash() % count == number
        parts = [_no_events(table), *(events.filter(in_bucket) for events in _events(table, unmerged))]
        parts += _missing(table, unmerged, members.filter(in_bucket), pl.concat(parts, how="diagonal"))
        events = pl.concat(parts, how="diagonal")
        silent = replayed.filter(in_bucket).join(events, on=key, how="anti", nulls_equal=True)
        events = pl.concat([events, silent.with_columns(kind(Kind.NOTHING), *_when(first))], how="diagonal")
        if events.height:
            yield events.sort(DELIVERY, ORDER)


def _events(table: Table, unmerged: Unmerged) -> Iterator[pl.DataFrame]:
    count = 0
    for events in regrouped(unmerged.events, bucket_rows(table.merge_spec)):
        yield events.rechunk().with_columns(pl.int_range(count, count + events.height).alias(ORDER))
        count += events.height


def _no_events(table: Table) -> pl.DataFrame:
    own = {AT: pl.Datetime("us"), DELIVERY: pl.Int64(), ORDER: pl.Int64()}
    return pl.DataFrame(schema={**table.merge_spec.dtypes, **own}).with_columns(kind(Kind.ROW))


def _missing(table: Table, unmerged: Unmerged, members: pl.DataFrame, events: pl.DataFrame) -> Iterator[pl.DataFrame]:
    """Gives a delete for each of the members that one of the first snapshots speaks for, and lacks."""
    for load in map(table.history.by_id.__getitem__, unmerged.first_snapshots):
        named = events.lazy().filter(pl.col(DELIVERY) == load.id)
        wanted = members.lazy().filter(in_scope(load.scope or {}, table.merge_spec))
        missing = wanted.join(named, on=table.layout.key, how="anti", nulls_equal=True)
        yield missing.with_columns(kind(Kind.DELETE), *_when(load)).collect()


def _when(load: Load) -> tuple[pl.Expr, pl.Expr]:
    return pl.lit(load.at).alias(AT), pl.lit(load.id, pl.Int64).alias(DELIVERY)


def _bucket_count(table: Table, unmerged: Unmerged, members: int) -> int:
    """Chooses how many buckets keep each within memory. A stored row comes with about one journal entry."""
    size, depth = bucket_rows(table.merge_spec), 1
    if table.layout.versioned and table.rows > size:
        depth = ceil(table.rows / max(1, table.stored.count([Condition(IS_CURRENT, "=", True)])))
    rows = unmerged.events.rows + 2 * min(table.rows, members * depth)
    return max(1, min(_MOST_BUCKETS, ceil(rows / (2 * size))))
