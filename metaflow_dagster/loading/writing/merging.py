"""Merges a delivery into a table, a bucket of whole members at a time."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from shlex import quote

import polars as pl

from metaflow_dagster.errors import Held
from metaflow_dagster.frames.names import CHANGED_AT, DELETE
from metaflow_dagster.frames.spool import Spool, regrouped
from metaflow_dagster.loading.deliveries.delivery import Delivery
from metaflow_dagster.loading.deliveries.lineage import reach
from metaflow_dagster.loading.tables.children import unknown_field
from metaflow_dagster.loading.tables.table import live_rows
from metaflow_dagster.loading.tables.work import Work
from metaflow_dagster.loading.writing.buckets import Buckets, bucket_rows, without_values
from metaflow_dagster.loading.writing.deletes import guard_deletes
from metaflow_dagster.loading.writing.intake import Intake
from metaflow_dagster.loading.writing.live_rows import LiveRows
from metaflow_dagster.loading.writing.scope_values import scope_values
from metaflow_dagster.loading.writing.tally import Tally
from metaflow_dagster.loading.writing.timeline import timeline_of
from metaflow_dagster.merge.fields import AT, BEGINNING, DELIVERY, LOAD_ID, VALID_FROM, VALID_TO, Kind
from metaflow_dagster.merge.row_hash import row_hashes
from metaflow_dagster.merge.shape import Moment, Timeline, in_scope
from metaflow_dagster.merge.stored_events import kind
from metaflow_dagster.warehouse.base import Condition


class Merging:
    def __init__(
        self, work: Work, intake: Intake, delivery: Delivery, accepted: Collection[str], spool: Callable[[], Spool]
    ) -> None:
        self._work, self._intake, self._delivery, self._accepted = work, intake, delivery, accepted
        self._table = table = intake.table
        self._key = table.layout.key
        self._journal = work.journal(table.name)
        self._journalled = bool(
            self._journal.exists or delivery.corrects or delivery.date or delivery.one_load or table.shape.own_times
        )
        current = Moment(work.stamp.load_id, delivery.time or work.stamp.time, intake.absent)
        self._timeline = timeline_of(table, delivery, current) if self._journalled else Timeline((current,), current)
        self._restless = self._find_restless()
        parts = intake.references.parts(table.columns)
        self._live = LiveRows(table, self._restless, parts, unknown_field(work, table), spool, self._journalled)
        self.tally = Tally()

    def _find_restless(self) -> pl.DataFrame:
        later, table = self._timeline.later, self._table
        if table.created or not (later or (table.shape.own_times and table.spec.deletes_missing)):
            return table.stored.empty(self._key)
        unjournalled = table.anchored(table.stored.read(self._key, [Condition(LOAD_ID, "in", later)]))
        journalled = self._journal.members([Condition(AT, ">=", self._timeline.current.at)])
        return pl.concat([unjournalled.select(self._key), journalled, self._of_corrected]).unique()

    @cached_property
    def _of_corrected(self) -> pl.DataFrame:
        """The members of which the corrected deliveries said more than "the same"."""
        corrected, table = list(self._timeline.corrected), self._table
        if not corrected:
            return table.stored.empty(self._key)
        times = [load.at for load in self._delivery.corrects]
        marks = [(LOAD_ID, corrected), *((VALID_FROM, times), (VALID_TO, times)) * table.layout.versioned]
        rows = [table.anchored(table.stored.read(self._key, [Condition(f, "in", values)])) for f, values in marks]
        entries = self._journal.members([Condition(DELIVERY, "in", corrected)])
        return pl.concat([*(part.select(self._key) for part in rows), entries]).unique()

    def run(self) -> dict[str, str] | None:
        """Gives the delivery's scope, if it is complete."""
        table, intake = self._table, self._intake
        was_empty = table.created and table.name not in reach(
            self._work.catalog.parents(table.name), self._work.catalog.parents
        )
        if was_empty and intake.hurries and not (table.shape.own_times or table.spec.deletes_where):
            self._write_early()
        elif table.created or table.shape.own_times or intake.absent:
            intake.take()
        else:
            intake.take(self._live.sifted)
        bad, readable = intake.bad_keys()
        current = replace(self._timeline.current, scope=self._scope(readable))
        if current.scope is not None:
            self._timeline = self._timeline.with_current(current)
        live = table.stored.count(live_rows(table.layout.versioned)) if self._limits_a_feed() else 0
        buckets = Buckets(self._work, table, self._timeline, self._journalled, was_empty, self.tally)
        others = self._others(bad)
        self._live.release()
        chunks = self._news(others, buckets.fetch_size(intake.spool.rows + others.height))
        for news in self._hashed(chunks) if was_empty else chunks:
            buckets.merge(news, self._since(news))
        if self._timeline.later or table.shape.own_times:
            self._work.members(table.name).honour_reservations()
        live = max(live, buckets.live + sum(same.height for same in intake.kept(self._live.same)))
        guard_deletes(table.spec, intake.reading.place, self.tally.deleted, live, self._accepted)
        self._note_unchanged()
        return None if current.scope is None else dict(current.scope)

    def _write_early(self) -> None:
        """In a new table each row starts a member, whatever the rest of the delivery holds, unless its key repeats."""
        buckets = Buckets(self._work, self._table, self._timeline, self._journalled, True, self.tally)
        for news in self._hashed(regrouped(map(self._events, self._intake.early()), bucket_rows(self._table.shape))):
            buckets.merge(news, self._timeline.current.at)
        if self._intake.taken_back:
            self._table.empty_again()
            self.tally = Tally()

    def _scope(self, keys_readable: bool) -> dict[str, str] | None:
        if not self._table.spec.deletes_missing:
            return None
        if not keys_readable:
            self.tally.notes.append("A bad row's key could not be read, so no member was deleted for being missing.")
            return None
        return scope_values(self._work, self._table, self._delivery)

    def _limits_a_feed(self) -> bool:
        return bool(self._table.spec.deletes_where and self._table.spec.max_deletes)

    def _others(self, bad: pl.DataFrame) -> pl.DataFrame:
        """Events for members that may have no row here: bad, missing, or just to be replayed."""
        scope, told = self._timeline.current.scope, []
        if scope is not None:
            missing = self._restless if self._table.created else pl.concat([self._live.unmatched(), self._restless])
            for same in self._intake.kept(self._live.same) if bad.height else ():
                bad = bad.join(same, on=self._key, how="anti", nulls_equal=True)
            told += [(bad, Kind.BAD), (missing.filter(in_scope(scope)), Kind.DELETE)]
        if self._timeline.corrected:
            told.append((self._of_corrected, Kind.NOTHING))
        if not told:
            return pl.DataFrame()
        events = pl.concat(members.with_columns(kind(event)) for members, event in told)
        return events.unique(self._key, keep="first", maintain_order=True) if events.height else events

    def _hashed(self, buckets: Iterator[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        """An empty table takes nearly every row as it is, so one bucket is hashed while the last is written."""
        dtypes = self._table.shape.dtypes
        return self._intake.prefetched(news.hstack([row_hashes(news, dtypes)]) for news in buckets)

    def _news(self, others: pl.DataFrame, size: int) -> Iterator[pl.DataFrame]:
        shape, at = self._table.shape, self._timeline.current.at

        def chunks() -> Iterator[pl.DataFrame]:
            nonlocal others
            for rows in self._whole_members(size) if shape.own_times else self._intake.rows():
                if others.height:
                    others = others.join(rows, on=self._key, how="anti", nulls_equal=True, maintain_order="left")
                yield self._events(rows)
            if others.height:
                yield without_values(others, shape, at)

        return (chunk for chunk in chunks() if chunk.height) if shape.own_times else regrouped(chunks(), size)

    def _whole_members(self, size: int) -> Iterator[pl.DataFrame]:
        """A member's bucket is that of its first row, which keeps new keys in source order."""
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
        shape, current = self._table.shape, self._timeline.current
        event = pl.when(DELETE).then(kind(Kind.DELETE)).otherwise(kind(Kind.ROW)) if DELETE in rows else kind(Kind.ROW)
        time = pl.col(CHANGED_AT) if shape.own_times else pl.lit(current.at)
        events = rows.select(*shape.dtypes, event, time.alias(AT))
        if shape.own_times and current.scope is not None:
            present = rows.select(self._key).unique().with_columns(kind(Kind.PRESENT), pl.lit(current.at).alias(AT))
            return pl.concat([events, present], how="diagonal")
        return events

    def _since(self, news: pl.DataFrame) -> datetime:
        """The time before which these events change nothing."""
        own_times = self._table.shape.own_times
        earliest: datetime = news[AT].min() if own_times else self._timeline.current.at  # type: ignore[assignment]
        self._refuse_before_adoption(earliest)
        return BEGINNING if own_times and self._timeline.corrected else earliest

    def _refuse_before_adoption(self, time: datetime) -> None:
        until = self._table.layout.adopted_until
        if until and time < datetime.fromisoformat(until):
            raise Held(
                f"{self._intake.reading.place} has changes of {time}, and the history that {self._table.name} had "
                f"when it was adopted runs to {until.replace('T', ' ')}. "
                f"Use `mfd skip {quote(self._table.name)}`."
            )

    def _note_unchanged(self) -> None:
        """Outside a snapshot, the journal must know that an ignored row came: a late change may yet precede it."""
        current = self._timeline.current
        self._journal.remove_markers(list(self._timeline.corrected))
        if self._journalled and current.scope is None:
            ids = (pl.lit(current.id, pl.Int64).alias(field) for field in (DELIVERY, LOAD_ID))
            marker = [pl.lit(current.at).alias(AT), kind(Kind.SAME), *ids]
            for same in regrouped(self._intake.kept(self._live.same), 1_000_000):
                self._journal.add(same.with_columns(marker))
