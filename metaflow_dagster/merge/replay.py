"""The merge: plays each member's past together with the news of it, and compares the outcome with what is stored."""

from dataclasses import dataclass, field, replace
from datetime import datetime

import polars as pl

from metaflow_dagster.merge.change_set import CHANGED, ChangeSet, as_new, opened, reconcile
from metaflow_dagster.merge.fields import (
    AT,
    DELIVERY,
    IS_DELETED,
    IS_INFERRED,
    KIND,
    LOAD_ID,
    MEMBER,
    ROW_HASH,
    VALID_FROM,
    Kind,
)
from metaflow_dagster.merge.journal import ENTRY, entries, spelt_out, tombstones
from metaflow_dagster.merge.row_hash import row_hashes
from metaflow_dagster.merge.shape import Shape, Stamp, Timeline
from metaflow_dagster.merge.states import WAS_ALIVE, is_kind, play
from metaflow_dagster.merge.stored_events import pins, stored_events
from metaflow_dagster.merge.versions import OLD, wanted_rows


@dataclass(frozen=True)
class Merged:
    changes: ChangeSet
    entries_added: pl.DataFrame = field(default_factory=pl.DataFrame)
    entries_removed: pl.DataFrame = field(default_factory=pl.DataFrame)
    inserted: int = 0  # members that had no real row before
    updated: int = 0
    deleted: int = 0  # members that were live at the delivery's time, and that it deletes
    live: int = 0  # members that it names and that were live at its time


@dataclass(frozen=True)
class Merge:
    shape: Shape
    timeline: Timeline
    stamp: Stamp
    since: datetime  # nothing before this time changes
    journalled: bool

    def __call__(self, news: pl.DataFrame, stored: pl.DataFrame, journal: pl.DataFrame | None) -> Merged:
        """`news` are events in source order, perhaps hashed. `stored` and `journal` hold at least their members."""
        news, members = self._numbered(news)
        only_rows = news[KIND].max() == Kind.ROW
        if only_rows and self._has_no_rivals and stored.is_empty() and (journal is None or journal.is_empty()):
            return Merged(ChangeSet(self.shape.table, self._first_rows(news)), inserted=news.height)
        stored = self._of(members, stored)
        if only_rows and self._keeps_only_the_latest:
            return self._overwrite(news, stored)
        return self._with_history(news, members, stored, None if journal is None else self._of(members, journal))

    @property
    def _has_no_rivals(self) -> bool:
        """Whether a member that is new has no other event than its one row, and so needs no replay and no journal."""
        return not self.shape.own_times and all(moment.at < self.since for moment in self.timeline.snapshots)

    @property
    def _keeps_only_the_latest(self) -> bool:
        """Whether playing a member's events would just give its new row."""
        return not (self.journalled or self.shape.versioned or self.shape.fixed or self.timeline.current.absent)

    def _overwrite(self, news: pl.DataFrame, stored: pl.DataFrame) -> Merged:
        stored = stored.with_row_index(OLD)
        old = pl.col(MEMBER).replace_strict(stored[MEMBER], stored[OLD], default=None, return_dtype=pl.UInt32)
        wanted = news.drop(AT, KIND).with_columns(old.alias(OLD), pl.lit(False).alias(IS_DELETED))
        changes, filled = reconcile(wanted, stored, self.shape, self.stamp), int(stored[IS_INFERRED].sum())
        live = stored.height - filled - int(stored[IS_DELETED].sum())
        updated = int(changes.after[CHANGED].sum()) - filled
        return Merged(changes, inserted=changes.inserted.height + filled, updated=updated, live=live)

    def _with_history(
        self, news: pl.DataFrame, members: pl.DataFrame, stored: pl.DataFrame, journal: pl.DataFrame | None
    ) -> Merged:
        known = (pl.col(MEMBER).is_in(rows[MEMBER].implode()) for rows in (stored, journal) if rows is not None)
        newcomer = news.select(is_kind(Kind.ROW) & self._has_no_rivals & ~pl.any_horizontal(known)).to_series()
        merged = self._replay(news.filter(~newcomer), members, stored, journal)
        if not newcomer.any():
            return merged
        inserted = pl.concat([merged.changes.inserted, self._first_rows(news.filter(newcomer))], how="diagonal")
        changes = replace(merged.changes, inserted=inserted.sort(MEMBER, maintain_order=True))
        return replace(merged, changes=changes, inserted=merged.inserted + int(newcomer.sum()))

    def _numbered(self, news: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
        if not self.shape.own_times:
            news = news.with_row_index(MEMBER)
            return news, news[[MEMBER, *self.shape.key]]
        members = news.select(self.shape.key).unique(maintain_order=True).with_row_index(MEMBER)
        return news.join(members, on=self.shape.key, nulls_equal=True, maintain_order="left"), members

    def _of(self, members: pl.DataFrame, rows: pl.DataFrame) -> pl.DataFrame:
        numbers = rows[self.shape.key].join(
            members, on=self.shape.key, nulls_equal=True, how="left", maintain_order="left"
        )
        numbered = rows.hstack([numbers[MEMBER]])
        return numbered.drop_nulls(MEMBER) if numbers[MEMBER].has_nulls() else numbered

    def _first_rows(self, news: pl.DataFrame) -> pl.DataFrame:
        validity = opened(pl.col(AT)) if self.shape.versioned else []
        hashes = news[ROW_HASH] if ROW_HASH in news else row_hashes(news, self.shape.dtypes)
        return as_new(news.with_columns(hashes, *validity), self.stamp)

    def _replay(
        self, news: pl.DataFrame, members: pl.DataFrame, stored: pl.DataFrame, journal: pl.DataFrame | None
    ) -> Merged:
        shape, timeline = self.shape, self.timeline
        stored = stored.sort([MEMBER, VALID_FROM] if shape.versioned else MEMBER).with_row_index(OLD)
        past = spelt_out(self._past(stored, journal), news, shape, timeline, self.since)
        corrected = pl.col(DELIVERY).is_in(list(timeline.corrected))
        current = pl.lit(timeline.current.id, pl.Int64).alias(DELIVERY)
        events = [past.filter(~corrected), news.select(MEMBER, AT, KIND, *shape.values, current)]
        played = play(pl.concat(events + ([pins(stored, shape)] if shape.versioned else []), how="diagonal"), *self._in)
        changes = reconcile(self._keyed(wanted_rows(played, stored, shape), members), stored, shape, self.stamp)
        real = stored.filter(~pl.col(IS_INFERRED))[MEMBER]
        merged = _counted(changes, played, real, past.filter(corrected, is_kind(Kind.ROW))[MEMBER], timeline)
        if not self.journalled:
            return merged
        added = pl.concat([entries(played, shape, timeline), tombstones(played, real)], how="diagonal")
        if journal is not None:
            merged = replace(merged, entries_removed=journal.join(added, on=[MEMBER, *ENTRY], how="anti"))
            added = added.join(journal, on=[MEMBER, *ENTRY], how="anti")
        written_by = pl.lit(self.stamp.load_id, pl.Int64).alias(LOAD_ID)
        return replace(merged, entries_added=self._keyed(added, members).with_columns(written_by))

    @property
    def _in(self) -> tuple[Shape, Timeline]:
        return self.shape, self.timeline

    def _past(self, stored: pl.DataFrame, journal: pl.DataFrame | None) -> pl.DataFrame:
        if journal is None:
            return pl.concat(stored_events(stored, *self._in), how="diagonal")
        told = journal.filter(is_kind(Kind.ROW, Kind.NOTHING))[MEMBER]
        untold = stored_events(stored.filter(~pl.col(MEMBER).is_in(told.implode())), *self._in)
        return pl.concat([journal.select(MEMBER, *ENTRY, *self.shape.values), *untold], how="diagonal")

    def _keyed(self, rows: pl.DataFrame, members: pl.DataFrame) -> pl.DataFrame:
        return rows.hstack(members.select(self.shape.key)[rows[MEMBER]])


def _counted(
    changes: ChangeSet, played: pl.DataFrame, real: pl.Series, were_here: pl.Series, timeline: Timeline
) -> Merged:
    """`were_here` are the members that the corrected delivery had, which count as live at its time."""
    member = pl.col(MEMBER)
    told = played.select(MEMBER, KIND, DELIVERY, live=WAS_ALIVE | member.is_in(were_here.implode()))
    live = told.filter(pl.col(DELIVERY) == timeline.current.id, "live")
    deleted = live.filter(is_kind(Kind.DELETE))[MEMBER].unique()
    written = (changes.inserted[MEMBER], changes.after.filter(CHANGED)[MEMBER], changes.removed[MEMBER])
    touched = pl.concat(written).unique()
    known = touched.is_in(real.implode())
    updated = int((known & ~touched.is_in(deleted.implode())).sum())
    return Merged(
        changes, inserted=int((~known).sum()), updated=updated, deleted=deleted.len(), live=live[MEMBER].n_unique()
    )
