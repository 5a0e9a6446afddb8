"""Merges one bucket of whole members: fetches what is stored of them, and writes what comes out."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING

import polars as pl

from metaflow_dagster.loading.deliveries.delivery import Delivery
from metaflow_dagster.loading.tables.table import Table
from metaflow_dagster.loading.writing.applying import apply
from metaflow_dagster.loading.writing.tally import Tally
from metaflow_dagster.loading.writing.timeline import timeline_of
from metaflow_dagster.merge.fields import AT, Kind
from metaflow_dagster.merge.replay import Merge, Merged
from metaflow_dagster.merge.shape import Moment, Shape, Timeline
from metaflow_dagster.merge.stored_events import kind

if TYPE_CHECKING:
    from metaflow_dagster.loading.tables.work import Work

BUCKET_VALUES = 3_000_000  # rows times columns
_ROW_GROUP = 122_880  # DuckDB writes whole row groups once, and parts of them twice


def bucket_rows(shape: Shape) -> int:
    rows = max(1, BUCKET_VALUES // max(len(shape.dtypes), 12))
    return rows - rows % _ROW_GROUP or rows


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
        """A fetch scans the table, so it serves several buckets. Only rows with their own times come as just one."""
        table, journal, shape = self.table, self.work.journal(self.table.name), self.table.shape
        members = news[shape.key].unique() if shape.own_times else news[shape.key]
        stored = table.stored.empty(table.design.names) if self.was_empty else table.fetch(members)
        in_order = not (self.timeline.later or shape.own_times)
        entries = None if self.was_empty else journal.fetch(members, None if in_order else since)
        merge = Merge(shape, self.timeline, self.work.stamp, since, self.journalled)
        for bucket in [news] if shape.own_times else news.iter_slices(self.size):
            self._write(merge(bucket, stored, entries))

    @cached_property
    def size(self) -> int:
        """Each later snapshot may add an event per member, and always does where a column is of type 0."""
        later = sum(moment.at >= self.timeline.current.at for moment in self.timeline.snapshots)
        return max(
            1,
            bucket_rows(self.table.shape)
            // (1 if self.was_empty else 2)
            // (1 + (later if self.table.shape.fixed else min(later, 3))),
        )

    @property
    def fetch_size(self) -> int:
        return self.size if self.was_empty or self.table.shape.own_times else 3 * bucket_rows(self.table.shape)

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
