"""The writer for `merge`."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from itertools import chain

import polars as pl

from metaflow_dagster.conform.mapping import bind
from metaflow_dagster.errors import Held, command
from metaflow_dagster.frames.names import CHANGED_AT, DELETE, FINGERPRINT, RECORD, value_field
from metaflow_dagster.frames.reading import OneRowReading
from metaflow_dagster.frames.spool import regrouped
from metaflow_dagster.frames.text import widened
from metaflow_dagster.ledger.records import Load
from metaflow_dagster.loading.fingerprints import Fingerprinter
from metaflow_dagster.loading.intake import Intake
from metaflow_dagster.loading.look_alikes import LOOK_ALIKE_GUARD, NewLookAlikes
from metaflow_dagster.loading.references import Reference
from metaflow_dagster.loading.source_keys import SourceKeys, note_bad_keys
from metaflow_dagster.loading.unchanged_rows import UnchangedRows
from metaflow_dagster.loading.writer import Writer, Written, guard_deletes
from metaflow_dagster.merge.fields import AT, BEGINNING, DELIVERY, LOAD_ID, Kind
from metaflow_dagster.merge.row_hash import with_row_hash
from metaflow_dagster.merge.spec import DeliveryInfo, Timeline, in_scope
from metaflow_dagster.merge.states import sequence_of
from metaflow_dagster.merge.stored_events import kind
from metaflow_dagster.metadata.graph import reach
from metaflow_dagster.metadata.secrets import MASK
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.sources.base import Delivery, OpenDelivery
from metaflow_dagster.sources.files import scoping_columns
from metaflow_dagster.sources.future import hold_future_time, latest_allowed
from metaflow_dagster.tables.children import unknown_field
from metaflow_dagster.tables.erasures import key_texts
from metaflow_dagster.tables.merging import (
    BucketMerger,
    in_buckets,
    members_changed_by,
    members_where,
    remove_delivery,
    timeline_of,
    without_values,
)
from metaflow_dagster.tables.table import Table, live_rows
from metaflow_dagster.tables.transaction import LoadTransaction
from metaflow_dagster.tables.undo import restore_members
from metaflow_dagster.tables.writing import Tally
from metaflow_dagster.warehouse.base import Condition

_USUAL_DELETES, _USUAL_SHARE = 10, 0.3  # a snapshot that deletes more than both is held
_BYTES_PER_VALUE = 16  # to guess the number of rows in files


class MergeWriter(Writer):
    """Keeps one row, or one history, for each member."""

    def write(self, opened: OpenDelivery, intake: Intake) -> Written:
        merge = _DeliveryMerge(opened, intake)
        scope = merge.run()
        return Written(merge.tally, scope)

    def undo(self, txn: LoadTransaction, table: Table, load: Load) -> None:
        restore_members(txn, table, load)

    def take_out(self, txn: LoadTransaction, table: Table, load: Load) -> Tally | None:
        return remove_delivery(txn, table, load)


class _DeliveryMerge:
    """Turns one delivery into events, which `BucketMerger` merges: its rows, and the members that it lacks."""

    def __init__(self, opened: OpenDelivery, intake: Intake) -> None:
        txn, delivery, self._opened = opened.txn, opened.delivery, opened
        self._txn, self._intake, self._delivery, self._accepted = txn, intake, delivery, opened.accepted
        self._table = table = intake.table
        self._key, self._is_partial = table.layout.key, self._lacks_other_parameters()
        complete = delivery.complete and not self._is_partial
        self._is_snapshot = (table.spec.deletes_missing or complete) and not delivery.source
        self._journal = txn.journal(table.name)
        self._journalled = bool(
            self._journal.exists
            or delivery.corrects
            or delivery.date
            or delivery.input_date
            or delivery.one_load
            or (table.merge_spec.has_changed_at and not table.spec.changes)  # nothing in a log comes late
            or table.spec.later_sources
        )
        current = DeliveryInfo(txn.stamp.load_id, delivery.time or txn.stamp.time, intake.absent)
        if table.spec.later_sources:
            may_be_preceded = delivery.date or delivery.upstream or intake.mapping.ordering
            current = replace(current, source=delivery.source, never_preceded=not may_be_preceded)
        self._timeline = (
            timeline_of(table, current, delivery.name, delivery.date, delivery.corrects)
            if self._journalled
            else Timeline((current,), current)
        )
        self._changed_later = self._keys_with_later_changes()
        unknown, remainder = unknown_field(txn, table), opened.remainder if table.spec.deletes_missing else None
        self._source_keys = SourceKeys(txn, intake, remainder) if remainder else None
        trusted = not (table.created or table.name in txn.reloading)
        self._unchanged = intake.unchanged = UnchangedRows(
            table, intake.reading, self._fingerprinter(), self._changed_later, unknown, opened.spool, trusted
        )
        self.tally = Tally()
        if self._timeline.later and table.layout.versioned and not table.merge_spec.has_changed_at:
            self.tally.blanking.at = current.at

    def _lacks_other_parameters(self) -> bool:
        """Whether it is complete only for its values of --param, and the table has been loaded with others too."""
        spec, record = self._table.spec, self._opened.record
        if not (self._delivery.complete and record.run_parameters) or spec.deletes_missing or spec.changes:
            return False
        return any(load.chosen_by != record.run_parameters for load in self._table.history.of_source("").standing)

    def _of_same_parameters(self) -> pl.DataFrame:
        """Lists the live members that were last written with this delivery's values of --param."""
        table, own = self._table, self._opened.record.run_parameters
        loads = table.history.of_source("").standing
        if any(load.chosen_by.keys() != own.keys() for load in loads):
            self.tally.notes.append("Members that were not loaded by these parameters keep their old keys.")
        ids = [load.id for load in loads if load.chosen_by == own]
        return members_where(self._txn, table, Condition(LOAD_ID, "in", ids), *live_rows(table.layout.versioned))

    def _fingerprinter(self) -> Fingerprinter | None:
        """Gives the delivery's fingerprinter. A table with `changed_at` has none, and nor has a later source."""
        table, intake = self._table, self._intake
        if table.merge_spec.has_changed_at or self._delivery.source:
            return None
        settings, parts = self._txn.definitions.of(table.name).settings, intake.references.parts(table.columns)
        return Fingerprinter(table, settings or {}, intake.reading, intake.mapping, parts)

    def _read(self) -> None:
        """Takes in the delivery. A snapshot needs the live members whatever its size, to tell which it lacks."""
        if self._is_snapshot and not (self._source_keys or self._table.created):
            self._unchanged.read_live_members()
        size = sum(file.size for file in self._delivery.files)
        self._unchanged.prepare(size // (_BYTES_PER_VALUE * max(1, len(self._intake.reading.columns))))
        self._intake.take()

    def _keys_with_later_changes(self) -> pl.DataFrame:
        """Lists the members that have changed at or after the delivery's time, as they may have if it is late."""
        later, table = self._timeline.later, self._table
        if table.created or not (later or (table.merge_spec.has_changed_at and self._is_snapshot)):
            return table.stored.empty(self._key)
        unjournalled = members_where(self._txn, table, Condition(LOAD_ID, "in", later))
        journalled = self._journal.members([Condition(AT, ">=", self._timeline.current.at)])
        return pl.concat([unjournalled.select(self._key), journalled, self._of_corrected]).unique()

    @cached_property
    def _of_corrected(self) -> pl.DataFrame:
        """The members that were changed by the loads which this delivery corrects."""
        return members_changed_by(self._txn, self._table, self._delivery.corrects)

    def run(self) -> dict[str, str] | None:
        """Reads, checks and merges the delivery. Gives its scope if it is a snapshot, and otherwise None."""
        table, intake = self._table, self._intake
        was_empty = table.created and table.name not in reach(
            self._txn.catalog.parents(table.name), self._txn.catalog.parents
        )
        if (
            was_empty
            and intake.write_before_validation
            and not (table.merge_spec.has_changed_at or table.spec.deletes_where)
        ):
            self._write_early()
        else:
            self._read()
        self._guard_future()
        look_alikes = self._new_look_alikes()
        bad, readable = intake.bad_keys()
        if table.spec.watermark and table.spec.deletes_missing and not self._delivery.source:
            note_bad_keys(table, pl.concat([bad, self._source_keys.known_bad]) if self._source_keys else bad)
        readable &= not self._source_keys or self._source_keys.readable
        scope = snapshot_scope(self._txn, table, self._delivery, readable, self.tally) if self._is_snapshot else None
        current = replace(self._timeline.current, scope=scope)
        if current.scope is not None:
            self._timeline = self._timeline.with_current(current)
        live = table.stored.count(live_rows(table.layout.versioned)) if limits_a_feed(table.spec) else 0
        buckets = BucketMerger(self._txn, table, self._timeline, self._journalled, was_empty, self.tally)
        others = self._others(bad, readable)
        chunks = self._incoming(others, buckets.fetch_size(intake.spool.rows + others.height))
        for incoming in self._hashed(chunks) if was_empty else chunks:
            buckets.merge(incoming, self._since(incoming), self._unchanged.without_stored)
        if self._timeline.later or table.merge_spec.has_changed_at:
            self._txn.members(table.name).infer_unused_reservations()
        if look_alikes:
            look_alikes.hold(intake.reading.place, bool(self._delivery.corrects))
        live = max(live, buckets.live + self._unchanged.count)
        live = self._source_keys.live if self._source_keys else live
        guard_member_deletes(table.spec, intake.reading.place, self.tally.deleted, live, self._accepted)
        self._note_unchanged()
        return None if current.scope is None else dict(current.scope)

    def _new_look_alikes(self) -> NewLookAlikes | None:
        """Looks for new keys that resemble stored ones. None in a new table or a reload, or if that was accepted."""
        if self._table.created or self._txn.reloading or LOOK_ALIKE_GUARD in self._accepted:
            return None
        same = self._unchanged.same() if self._table.spec.later_sources else ()  # none of them is new, or inferred
        return NewLookAlikes(self._txn, self._table, chain(self._intake.kept(), same))

    def _guard_future(self) -> None:
        """Holds a `changed_at` past `max_ahead`, unless the table already has that change."""
        spec, limit = self._table.spec, latest_allowed(self._table.spec)
        for rows in self._intake.kept() if self._intake.mapping.ordering else ():
            ahead = rows.filter(pl.col(CHANGED_AT) > limit).rename({CHANGED_AT: AT})
            if ahead.height and self._journal.exists:
                had = self._journal.stored.read([*self._key, AT], [Condition(AT, ">", limit)])
                ahead = ahead.join(had, [*self._key, AT], "anti", nulls_equal=True, maintain_order="left")
            if ahead.height:
                (place,) = self._intake.reading.locate([ahead[RECORD][0]])
                time = MASK if self._intake.mapping.masks(CHANGED_AT) else ahead[AT][0]
                fault = f"{place}: '{spec.changed_at}' is {time}"
                return hold_future_time(spec, self._opened, fault, "Correct the row, or leave it out with `where`")

    def _write_early(self) -> None:
        """Fills a new table while the delivery is still being read, and empties it again if a key repeats.

        In a new table each row starts a member, whatever the rest of the delivery holds.
        """
        buckets = BucketMerger(self._txn, self._table, self._timeline, self._journalled, True, self.tally)
        for incoming in self._hashed(in_buckets(map(self._events, self._intake.early()), self._table.merge_spec)):
            buckets.merge(incoming, self._timeline.current.at)
        if self._intake.taken_back:
            self._table.empty_again()
            self.tally = Tally()

    def _others(self, bad: pl.DataFrame, keys_readable: bool) -> pl.DataFrame:
        """Gives the events of members that may have no row in the delivery: bad, missing, or only to be replayed."""
        scope, told = self._timeline.current.scope, []
        if scope is not None:
            missing = self._missing()
            for same in self._unchanged.same() if bad.height else ():
                bad = bad.join(same, on=self._key, how="anti", nulls_equal=True)
            told += [(bad, Kind.BAD), (missing.filter(in_scope(scope, self._table.merge_spec)), Kind.DELETE)]
        if self._is_partial and keys_readable:
            told.append((self._of_same_parameters().join(bad, self._key, "anti", nulls_equal=True), Kind.DELETE))
        if self._timeline.corrected:
            told.append((self._of_corrected, Kind.NOTHING))
        if not told:
            return pl.DataFrame()
        events = pl.concat(members.with_columns(kind(event)) for members, event in told)
        return events.unique(self._key, keep="first", maintain_order=True) if events.height else events

    def _missing(self) -> pl.DataFrame:
        """Lists the members that a complete delivery deletes, unless it has a row for them."""
        if keys := self._source_keys:
            return pl.concat([keys.missing, keys.lacking(self._changed_later)])
        if self._table.created:
            return self._changed_later
        return pl.concat([self._unchanged.unmatched(), self._changed_later])

    def _hashed(self, buckets: Iterator[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        """Adds the row hashes for an empty table, one bucket ahead of the one that is being written.

        Such a table takes nearly every row as it is, so little of the work is wasted.
        """
        return self._intake.prefetched(with_row_hash(incoming, self._table.merge_spec) for incoming in buckets)

    def _incoming(self, others: pl.DataFrame, size: int) -> Iterator[pl.DataFrame]:
        """Gives the delivery's events in chunks of about `size`: its rows, and then the `others` that had no row."""
        merge_spec, at = self._table.merge_spec, self._timeline.current.at

        def chunks() -> Iterator[pl.DataFrame]:
            nonlocal others
            for rows in self._whole_members(size) if merge_spec.has_changed_at else self._intake.rows():
                if others.height:
                    others = others.join(rows, on=self._key, how="anti", nulls_equal=True, maintain_order="left")
                yield self._events(rows)
            if others.height:
                yield without_values(others, merge_spec, at)

        return (chunk for chunk in chunks() if chunk.height) if merge_spec.has_changed_at else regrouped(chunks(), size)

    def _whole_members(self, size: int) -> Iterator[pl.DataFrame]:
        """Gives the rows in buckets of about `size`, with all the rows of a member in one bucket.

        A member's bucket is that of its first row, which keeps new keys in source order.
        """
        if self._intake.spool.rows <= size:
            yield pl.concat(self._intake.rows())
            return
        hashes = pl.concat(rows.select(self._key).hash_rows() for rows in self._intake.rows()).to_frame("hash")
        buckets = hashes.with_row_index().select(pl.col("index").min().over("hash") // size).to_series()
        for bucket in buckets.unique().sort():
            start, parts = 0, []
            for rows in self._intake.rows():
                parts.append(rows.filter(buckets.slice(start, rows.height) == bucket))
                start += rows.height
            yield pl.concat(parts)

    def _events(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Turns rows into events, each at its `changed_at` or else at the delivery's time."""
        merge_spec, current = self._table.merge_spec, self._timeline.current
        time = pl.col(CHANGED_AT) if CHANGED_AT in rows else pl.lit(current.at)
        fields = [*merge_spec.dtypes, *[FINGERPRINT] * (FINGERPRINT in rows)]
        events = rows.select(*fields, event_kind(rows), time.alias(AT), *sequence_of(rows))
        if merge_spec.has_changed_at and current.scope is not None:
            present = rows.select(self._key).unique().with_columns(kind(Kind.PRESENT), pl.lit(current.at).alias(AT))
            return pl.concat([events, present], how="diagonal")
        return events

    def _since(self, incoming: pl.DataFrame) -> datetime:
        """The time before which these events change nothing."""
        has_changed_at = self._table.merge_spec.has_changed_at
        earliest: datetime = incoming[AT].min() if has_changed_at else self._timeline.current.at  # type: ignore[assignment]
        self._refuse_before_adoption(earliest)
        return BEGINNING if has_changed_at and self._timeline.corrected else earliest

    def _refuse_before_adoption(self, time: datetime) -> None:
        """Holds a delivery that would change the history which the table had when it was adopted."""
        until = self._table.layout.adopted_until
        if until and time < datetime.fromisoformat(until):
            raise Held(
                f"{self._intake.reading.place} has changes of {time}, and the history that {self._table.name} had "
                f"when it was adopted runs to {until.replace('T', ' ')}. "
                f"Use `{command('skip', self._table.name)}`."
            )

    def _note_unchanged(self) -> None:
        """Notes in the journal which members came unchanged, since a late change may yet precede them.

        A snapshot needs no such entries: it has every member that it does not delete.
        """
        current = self._timeline.current
        self._journal.remove_markers(list(self._timeline.corrected))
        if self._journalled and current.scope is None and not current.never_preceded:
            ids = (pl.lit(current.id, pl.Int64).alias(field) for field in (DELIVERY, LOAD_ID))
            marker = [pl.lit(current.at).alias(AT), kind(Kind.SAME), *ids]
            for same in regrouped(self._unchanged.same(), 1_000_000):
                self._journal.add(same.with_columns(marker))


def event_kind(rows: pl.DataFrame) -> pl.Expr:
    """Gives the KIND of each row's event: a delete where the source flags one, and otherwise a row."""
    return pl.when(DELETE).then(kind(Kind.DELETE)).otherwise(kind(Kind.ROW)) if DELETE in rows else kind(Kind.ROW)


def limits_a_feed(spec: TableSpec) -> bool:
    """Whether a change feed's deletes are limited, and so measured against all the live members."""
    return bool(spec.deletes_where and spec.max_deletes)


def guard_member_deletes(spec: TableSpec, place: str, deleted: int, live: int, accepted: Collection[str]) -> None:
    """Holds a merge that deletes more than `max_deletes`, or with none set, a snapshot that deletes unusually many."""
    unusual = spec.deletes_missing and (deleted >= live or deleted > max(_USUAL_DELETES, _USUAL_SHARE * live))
    guard_deletes(spec, place, deleted, live, accepted, by_default=unusual, verb="delete")


def snapshot_scope(
    txn: LoadTransaction, table: Table, delivery: Delivery, keys_readable: bool, tally: Tally
) -> dict[str, str] | None:
    """Gives the scope of a snapshot, unless a bad row keeps it from saying who is missing."""
    if keys_readable:
        return scope_values(txn, table, delivery)
    tally.notes.append("A bad row's key could not be read, so no member was deleted for being missing.")
    return None


def scope_values(txn: LoadTransaction, table: Table, delivery: Delivery) -> dict[str, str] | None:
    """Gives the values of the business key that the path fixes, which limit what a snapshot speaks for.

    They are by field, as text. None if the path names a parent that is not there, so that no member is in scope.
    """
    fields = [value_field(column.name) for column in scoping_columns(table.spec)]
    if not fields:
        return {}
    row = _conformed_path(txn, table, delivery, fields)
    for field in fields:
        if (column := table.columns[field]).references:
            policy = column.on_missing
            row = Reference(txn, table, field).resolved(row, policy in (None, "infer"), policy == "unknown")
    values = key_texts(widened(row[fields], table.merge_spec.dtypes))
    return None if None in values.row(0) else values.row(0, named=True)


def _conformed_path(txn: LoadTransaction, table: Table, delivery: Delivery, fields: list[str]) -> pl.DataFrame:
    """Maps the path's parameters as if they were a row, so that a file with no rows has a scope too."""
    columns = tuple(replace(table.columns[field], key=None, optional=False) for field in fields)
    spec = TableSpec(table.name, table.spec.dataset, load="append", columns=columns)
    parts = {column.name: txn.key_parts(column.references) for column in columns if column.references}
    path = OneRowReading(delivery.name, delivery.parameters)
    try:
        conformed = bind(spec, path, {}, parts, ()).conform(next(path.chunks()))
    except Held:
        raise Held(
            f"{table.spec.place}: {table.name} cannot tell which members {delivery.name} covers, since its path "
            "feeds only part of a key column. Give the path's parameter a business-key column of its own."
        ) from None
    if conformed.bad.height:
        raise Held(f"{delivery.name}: in its path, {conformed.bad['reason'][0]}")
    return conformed.rows
