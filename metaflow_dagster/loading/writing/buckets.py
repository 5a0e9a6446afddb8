"""Merges one bucket of whole members: fetches what is stored of them, and writes what comes out."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from math import ceil
from typing import TYPE_CHECKING

import polars as pl

from metaflow_dagster.frames.ahead import ahead
from metaflow_dagster.loading.deliveries.delivery import Delivery
from metaflow_dagster.loading.tables.table import Table
from metaflow_dagster.loading.writing.applying import apply
from metaflow_dagster.loading.writing.tally import Tally
from metaflow_dagster.loading.writing.timeline import timeline_of
from metaflow_dagster.merge.fields import AT, IS_CURRENT, Kind
from metaflow_dagster.merge.replay import Merge, Merged
from metaflow_dagster.merge.shape import Moment, Shape, Timeline
from metaflow_dagster.merge.stored_events import kind
from metaflow_dagster.warehouse.base import ROW_GROUP, Condition

if TYPE_CHECKING:
    from metaflow_dagster.loading.tables.work import Work

BUCKET_VALUES = 3_000_000  # rows times columns
_FEW_MEMBERS = 10_000
_MOST_BUCKETS = 100  # for a delivery that changes every row


def bucket_rows(shape: Shape) -> int:
    rows = max(1, BUCKET_VALUES // max(len(shape.dtypes), 12))
    return rows - rows % ROW_GROUP or rows


def without_values(members: pl.DataFrame, shape: Shape, at: datetime) -> pl.DataFrame:
    """Events that say when, and nothing of the members' values."""
    unsaid = (pl.lit(None, shape.dtypes[name]).alias(name) for name in shape.values)
    return members.with_columns(pl.lit(at).alias(AT), *unsaid)


@dataclass
class Buckets:
    work: Work
    table: Table
    timeline: Timeline
    journalled: bool
    was_empty: bool = False  # the table had no row when the load began to write
    tally: Tally = field(default_factory=Tally)
    live: int = 0  # of the members merged so far, those that were live at the delivery's time

    def merge(self, news: pl.DataFrame, since: datetime) -> None:
        """A fetch scans the table, so it serves several buckets."""
        journal, shape = self.work.journal(self.table.name), self.table.shape
        members = news[shape.key].unique(maintain_order=True) if shape.own_times else news[shape.key]
        stored = self._stored(members)
        in_order = not (self.timeline.later or shape.own_times)
        entries = None if self.was_empty else journal.fetch(members, None if in_order else since)
        merge = Merge(shape, self.timeline, self.work.stamp, since, self.journalled)
        events = news.height + stored.height + (0 if entries is None else entries.height)
        size = max(1, members.height * self._most_events // events)
        outcomes = (merge(bucket, stored, entries) for bucket in self._split(news, members, size))
        for merged in ahead(outcomes) if size < members.height else outcomes:
            self._write(merged)

    def _stored(self, members: pl.DataFrame) -> pl.DataFrame:
        """A join costs more than reading a small table that has few other rows."""
        table = self.table
        if self.was_empty:
            return table.stored.empty(table.design.names)
        if table.rows <= min(_FEW_MEMBERS, 2 * members.height):
            return table.anchored(table.stored.read(table.design.names))
        return table.fetch(members)

    def _split(self, news: pl.DataFrame, members: pl.DataFrame, size: int) -> Iterator[pl.DataFrame]:
        if not self.table.shape.own_times or members.height <= size:
            return news.iter_slices(size if members.height > size else news.height)
        on = members.columns
        return (
            news.join(some, on, "semi", nulls_equal=True, maintain_order="left") for some in members.iter_slices(size)
        )

    @cached_property
    def _bucket_rows(self) -> int:
        """Each bucket's fetch and write may scan the table, so in a very large one their number must stay bounded."""
        size = bucket_rows(self.table.shape)
        return size if self.was_empty else size * max(1, round(self.table.rows / (size * _MOST_BUCKETS)))

    @cached_property
    def _most_events(self) -> int:
        """Each later snapshot may add an event per member, and always does where a column is of type 0."""
        later = sum(moment.at >= self.timeline.current.at for moment in self.timeline.snapshots)
        return max(1, self._bucket_rows // (1 + (later if self.table.shape.fixed else min(later, 3))))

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
        table, journal = self.table, self.work.journal(self.table.name)
        journal.remove(merged.entries_removed)
        journal.add(merged.entries_added)
        apply(merged.changes, table, self.work, self.tally)
        self.tally.inserted += merged.inserted
        self.tally.updated += merged.updated
        self.tally.deleted += merged.deleted
        self.live += merged.live


def rebuild_history(work: Work, table: Table) -> None:
    """A column that has become type 2 gets the history that the journal has of it."""
    now = Moment(work.stamp.load_id, work.stamp.time)
    buckets = Buckets(work, table, timeline_of(table, Delivery(""), now), journalled=True)
    for members in work.journal(table.name).members().iter_slices(bucket_rows(table.shape)):
        buckets.merge(without_values(members.with_columns(kind(Kind.NOTHING)), table.shape, now.at), now.at)
