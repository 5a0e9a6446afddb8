"""The entry point of the merge: `Merge`."""

from dataclasses import dataclass, field, replace
from datetime import datetime

import polars as pl

from metaflow_dagster.frames.names import FINGERPRINT
from metaflow_dagster.merge.change_set import CHANGED, ChangeSet, as_new, opened, reconcile
from metaflow_dagster.merge.fields import (
    AT,
    DELIVERY,
    IS_CURRENT,
    IS_DELETED,
    IS_INFERRED,
    KIND,
    LOAD_ID,
    MEMBER,
    ROW_HASH,
    VALID_FROM,
    Kind,
)
from metaflow_dagster.merge.journal import ENTRY, entries, expand_implied_events, tombstones
from metaflow_dagster.merge.row_hash import with_row_hash
from metaflow_dagster.merge.spec import MergeSpec, Stamp, Timeline
from metaflow_dagster.merge.states import ALIVE, WAS_ALIVE, WAS_LISTED, is_kind, play, sequence_of
from metaflow_dagster.merge.stored_events import pins, stored_events
from metaflow_dagster.merge.versions import OLD, wanted_rows

WAS_LIVE = WAS_LISTED | (WAS_ALIVE & ~pl.col(ALIVE))  # at a played event, as the counts and guards have it


@dataclass(frozen=True)
class Merged:
    """The changes to write to the table and its journal, and their counts."""

    changes: ChangeSet
    entries_added: pl.DataFrame = field(default_factory=pl.DataFrame)
    entries_removed: pl.DataFrame = field(default_factory=pl.DataFrame)
    inserted: int = 0  # members that had no real row before
    updated: int = 0
    deleted: int = 0  # members that were live at the delivery's time, and that it deletes
    live: int = 0  # members that it names and that were live at its time


@dataclass(frozen=True)
class Merge:
    """Merges a delivery's events into the stored rows of their members, and gives the changes to write.

    There is one algorithm, for a file that comes in order, late or as a correction:

    1. Turn what is stored of each member (its journal entries, or else its rows) into past events.
    2. Drop those of the deliveries being corrected, add the incoming events, and play all in time order.
    3. Derive the rows that should exist, and compare them with the rows that do.

    Say that customer A, whose town is type 2, lived in Ayr on 1 March and in Rye on 5 March. Now the file of
    3 March arrives, late, and says Ely:

        stored rows                 events, played       wanted rows         change set
        key 1  Ayr  1 to 5 March    1 March  Ayr         Ayr  1 to 3 March   update key 1: it ends on 3 March
                                    3 March  Ely (new)   Ely  3 to 5 March   insert, with a new key
        key 2  Rye  from 5 March    5 March  Rye         Rye  from 5 March   none

    Had the file of 5 March repeated Ayr, it would have made no version. The ledger and the journal remember that it
    came, so the replay would still end Ely on 5 March, and start a second Ayr there.

    Two shortcuts skip the playing where it could change nothing: for a new member, and for a table with no history.
    `combined.CombinedMerge` gives the same three steps the events of several deliveries at once.
    """

    spec: MergeSpec
    timeline: Timeline
    stamp: Stamp
    since: datetime  # nothing before this time changes
    journalled: bool

    def __call__(self, incoming: pl.DataFrame, stored: pl.DataFrame, journal: pl.DataFrame | None) -> Merged:
        """Merges one bucket of events, by a shortcut where there is one.

        `incoming` are events in source order, perhaps hashed. `stored` and `journal` hold at least their members.
        """
        incoming, members = self._numbered(incoming)
        only_rows = incoming[KIND].max() == Kind.ROW
        if only_rows and self._new_members_are_plain and stored.is_empty() and (journal is None or journal.is_empty()):
            return Merged(ChangeSet(self.spec.table, self._first_rows(incoming)), inserted=incoming.height)
        stored = self._of(members, stored)
        if only_rows and self._keeps_only_the_latest:
            return self._overwrite(incoming, stored)
        return self._with_history(incoming, members, stored, None if journal is None else self._of(members, journal))

    @property
    def _new_members_are_plain(self) -> bool:
        """Whether a member that is new has no other event than its one row, and so needs no replay and no journal."""
        return not self.spec.has_changed_at and all(info.at < self.since for info in self.timeline.snapshots)

    @property
    def _keeps_only_the_latest(self) -> bool:
        """Whether playing a member's events would just give its new row."""
        spec, has_past = self.spec, self.journalled or self.spec.has_changed_at
        return not (has_past or spec.versioned or spec.fixed or self.timeline.current.absent)

    def _overwrite(self, incoming: pl.DataFrame, stored: pl.DataFrame) -> Merged:
        """Writes each row over the stored one, where the table keeps no history."""
        stored = stored.with_row_index(OLD)
        old = pl.col(MEMBER).replace_strict(stored[MEMBER], stored[OLD], default=None, return_dtype=pl.UInt32)
        wanted = incoming.drop(AT, KIND).with_columns(old.alias(OLD), pl.lit(False).alias(IS_DELETED))
        changes, filled = reconcile(wanted, stored, self.spec, self.stamp), int(stored[IS_INFERRED].sum())
        live = stored.height - filled - int(stored[IS_DELETED].sum())
        updated = int(changes.after[CHANGED].sum()) - filled
        return Merged(changes, inserted=changes.inserted.height + filled, updated=updated, live=live)

    def _with_history(
        self, incoming: pl.DataFrame, members: pl.DataFrame, stored: pl.DataFrame, journal: pl.DataFrame | None
    ) -> Merged:
        """Replays the members that have a past, and inserts the others as they are."""
        known = (pl.col(MEMBER).is_in(rows[MEMBER].implode()) for rows in (stored, journal) if rows is not None)
        newcomer = incoming.select(
            is_kind(Kind.ROW) & self._new_members_are_plain & ~pl.any_horizontal(known)
        ).to_series()
        merged = self._replay(incoming.filter(~newcomer), members, stored, journal)
        if not newcomer.any():
            return merged
        inserted = pl.concat([merged.changes.inserted, self._first_rows(incoming.filter(newcomer))], how="diagonal")
        changes = replace(merged.changes, inserted=inserted.sort(MEMBER, maintain_order=True))
        return replace(merged, changes=changes, inserted=merged.inserted + int(newcomer.sum()))

    def _numbered(self, incoming: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
        """Gives each member a number, in source order, which is cheaper to sort by than its key."""
        if not self.spec.has_changed_at:
            incoming = incoming.with_row_index(MEMBER)
            return incoming, incoming[[MEMBER, *self.spec.key]]
        members = incoming.select(self.spec.key).unique(maintain_order=True).with_row_index(MEMBER)
        return incoming.join(members, on=self.spec.key, nulls_equal=True, maintain_order="left"), members

    def _of(self, members: pl.DataFrame, rows: pl.DataFrame) -> pl.DataFrame:
        """Keeps the rows of these members, each with its member's number."""
        numbers = rows[self.spec.key].join(
            members, on=self.spec.key, nulls_equal=True, how="left", maintain_order="left"
        )
        numbered = rows.hstack([numbers[MEMBER]])
        return numbered.drop_nulls(MEMBER) if numbers[MEMBER].has_nulls() else numbered

    def _first_rows(self, incoming: pl.DataFrame) -> pl.DataFrame:
        validity = opened(pl.col(AT)) if self.spec.versioned else []
        hashed = incoming if ROW_HASH in incoming else with_row_hash(incoming, self.spec)
        return as_new(hashed.with_columns(validity), self.stamp)

    def _with_fingerprints(self, wanted: pl.DataFrame, stored: pl.DataFrame, last: pl.DataFrame) -> pl.DataFrame:
        """Gives each member's latest row the fingerprint of its record in `last`, or none.

        A record that differs in a type 0 column is not what the row holds, and leaves none. Closed versions never
        match, so they are spared the write. A later source leaves the first one's record, and its fingerprint, alone.
        """
        if FINGERPRINT not in stored:
            return wanted
        spec, old = self.spec, wanted[OLD]
        latest = pl.col(IS_CURRENT) if spec.versioned else pl.lit(True)
        kept, renewed = ~latest, pl.lit(None)
        if self.timeline.current.source:
            kept |= stored[IS_CURRENT].gather(old) if spec.versioned else True
        elif FINGERPRINT in last:
            fixed = [name for name in spec.fixed if name not in self.timeline.current.absent]
            given = wanted[[MEMBER]].join(last[[MEMBER, FINGERPRINT, *fixed]], MEMBER, "left", maintain_order="left")
            same = (pl.col(name).eq_missing(given[name]) for name in fixed)
            renewed = pl.when(latest, *same).then(given[FINGERPRINT])
        fingerprint = pl.when(kept).then(stored[FINGERPRINT].gather(old)).otherwise(renewed)
        return wanted.with_columns(fingerprint.alias(FINGERPRINT))

    def _last_records(self, incoming: pl.DataFrame, past: pl.DataFrame) -> pl.DataFrame:
        """Picks the incoming rows that have a fingerprint, and are the last that their source says of their members."""
        if FINGERPRINT not in incoming:
            return incoming.clear()
        others = [number for numbers in self.timeline.of_later_sources for number in numbers]
        overtaken = past.filter(pl.col(AT) >= self.timeline.current.at, ~pl.col(DELIVERY).is_in(others))[MEMBER]
        return incoming.filter(pl.col(FINGERPRINT).is_not_null(), ~pl.col(MEMBER).is_in(overtaken.implode()))

    def _without_needless(self, added: pl.DataFrame, last: pl.DataFrame, journal: pl.DataFrame | None) -> pl.DataFrame:
        """Keeps a member out of the journal if only its fingerprint is new, as if the filter had dropped its row."""
        if self.timeline.later or last.is_empty():
            return added
        current = pl.col(DELIVERY) == self.timeline.current.id
        needed = [added.filter(current, ~is_kind(Kind.SAME))[MEMBER]]
        needed += [] if journal is None else [journal.filter(is_kind(Kind.ROW, Kind.NOTHING))[MEMBER]]
        member = pl.col(MEMBER)
        repeated = member.is_in(last[MEMBER].implode()) & ~member.is_in(pl.concat(needed).implode())
        return added.filter(~repeated | is_kind(Kind.SAME))

    def _replay(
        self, incoming: pl.DataFrame, members: pl.DataFrame, stored: pl.DataFrame, journal: pl.DataFrame | None
    ) -> Merged:
        """Runs the three steps of the algorithm."""
        spec, timeline = self.spec, self.timeline
        incoming = incoming.with_columns(pl.lit(timeline.current.id, pl.Int64).alias(DELIVERY))
        stored, past, corrected, played = self._play(incoming, stored, journal)
        last = self._last_records(incoming, past)
        wanted = self._with_fingerprints(wanted_rows(played, stored, spec), stored, last)
        changes = reconcile(self._keyed(wanted, members), stored, spec, self.stamp)
        real = stored.filter(~pl.col(IS_INFERRED))[MEMBER]
        merged = _counted(changes, played, real, corrected.filter(is_kind(Kind.ROW))[MEMBER], timeline)
        if not self.journalled:
            return merged
        added = pl.concat([entries(played, spec, timeline), tombstones(played, real)], how="diagonal")
        return self._with_entries(merged, self._without_needless(added, last, journal), members, journal)

    def _play(
        self, incoming: pl.DataFrame, stored: pl.DataFrame, journal: pl.DataFrame | None
    ) -> tuple[pl.DataFrame, pl.DataFrame, pl.DataFrame, pl.DataFrame]:
        """Gives the stored rows in order, the past events that stand, those that are corrected, and all as played."""
        spec, timeline = self.spec, self.timeline
        stored = stored.sort([MEMBER, VALID_FROM] if spec.versioned else MEMBER).with_row_index(OLD)
        past = expand_implied_events(self._past(stored, journal), incoming, spec, timeline, self.since)
        is_corrected = pl.col(DELIVERY).is_in(list(timeline.corrected))
        past, corrected = (
            (past.filter(~is_corrected), past.filter(is_corrected)) if timeline.corrected else (past, past.clear())
        )
        events = [past, incoming.select(MEMBER, AT, KIND, *sequence_of(incoming), *spec.values, DELIVERY)]
        events += [pins(stored, spec)] if spec.versioned else []
        return stored, past, corrected, play(pl.concat(events, how="diagonal"), spec, timeline)

    def _with_entries(
        self, merged: Merged, added: pl.DataFrame, members: pl.DataFrame, journal: pl.DataFrame | None
    ) -> Merged:
        """Adds the changes that turn the members' journal entries into those that they should have."""
        if journal is not None:
            identity = [MEMBER, *ENTRY, *sequence_of(journal)]
            merged = replace(merged, entries_removed=journal.join(added, identity, "anti", nulls_equal=True))
            added = added.join(journal, identity, "anti", nulls_equal=True)
        written_by = pl.lit(self.stamp.load_id, pl.Int64).alias(LOAD_ID)
        return replace(merged, entries_added=self._keyed(added, members).with_columns(written_by))

    def _past(self, stored: pl.DataFrame, journal: pl.DataFrame | None) -> pl.DataFrame:
        """Gives the past events: from the journal, or for a member with no entry, from its rows."""
        if journal is None:
            return pl.concat(stored_events(stored, self.spec, self.timeline), how="diagonal")
        journalled = journal.filter(is_kind(Kind.ROW, Kind.NOTHING))[MEMBER]
        unjournalled = stored_events(
            stored.filter(~pl.col(MEMBER).is_in(journalled.implode())), self.spec, self.timeline
        )
        journalled_events = journal.select(MEMBER, *ENTRY, *sequence_of(journal), *self.spec.event_values)
        return pl.concat([journalled_events, *unjournalled], how="diagonal")

    def _keyed(self, rows: pl.DataFrame, members: pl.DataFrame) -> pl.DataFrame:
        """Adds each member's business key to rows that have only its number."""
        return rows.hstack(members.select(self.spec.key)[rows[MEMBER]])


def _counted(
    changes: ChangeSet, played: pl.DataFrame, real: pl.Series, were_here: pl.Series, timeline: Timeline
) -> Merged:
    """Counts the members that were inserted, updated and deleted.

    `were_here` are the members that the corrected delivery had, which count as live at its time.
    """
    member = pl.col(MEMBER)
    journalled = played.select(MEMBER, KIND, DELIVERY, live=WAS_LIVE | member.is_in(were_here.implode()))
    live = journalled.filter(pl.col(DELIVERY) == timeline.current.id, "live")
    deleted = live.filter(is_kind(Kind.DELETE))[MEMBER].unique()
    written = (changes.inserted[MEMBER], changes.after.filter(CHANGED)[MEMBER], changes.removed[MEMBER])
    touched = pl.concat(written).unique()
    known = touched.is_in(real.implode())
    updated = int((known & ~touched.is_in(deleted.implode())).sum())
    return Merged(
        changes, inserted=int((~known).sum()), updated=updated, deleted=deleted.len(), live=live[MEMBER].n_unique()
    )
