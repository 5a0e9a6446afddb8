"""The merge for the events of several deliveries at once, which also tells what each of them did."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property

import polars as pl

from metaflow_dagster.merge.change_set import CHANGED, ChangeSet, reconcile
from metaflow_dagster.merge.fields import (
    AT,
    DELIVERY,
    INSERTED,
    IS_INFERRED,
    KIND,
    LAST_UPDATED,
    LOAD_ID,
    MEMBER,
    VALID_FROM,
    VALID_TO,
    Kind,
)
from metaflow_dagster.merge.journal import entries, tombstones
from metaflow_dagster.merge.replay import WAS_LIVE, Merge, Merged
from metaflow_dagster.merge.states import ALIVE, BORN, FIRST, WAS_ALIVE, is_kind, state
from metaflow_dagster.merge.versions import wanted_rows

ORDER = "_order"  # in events and inserted rows: rises through the deliveries, and through the records of each
_BY = "_by"  # the last delivery that changed a row

_MEMBER, _DELIVERY = pl.col(MEMBER), pl.col(DELIVERY)


def blanked(field: str) -> str:
    """Names the count of the members whose value in this field became NULL."""
    return f"-{field}"


def gained(field: str) -> str:
    """Names the count of how many more members have a value in this field."""
    return f"+{field}"


@dataclass(frozen=True)
class MergedTogether:
    """The changes to write, and `counts` by DELIVERY, which are to be summed. NULL is 0.

    The counts are those of `Merged`; `changed`, the members whose rows changed; `versions`, the rows that began, moved
    or vanished; `new_rows`; and `rows` and `more_live`, how many more rows and live members the table has. For
    deliveries in order there are also `blanked` and `gained` of each field, as `Blanking` counts them.
    """

    merged: Merged
    counts: pl.DataFrame


@dataclass(frozen=True)
class CombinedMerge(Merge):
    """Plays the events of the timeline's deliveries `in_hand` as `Merge` plays those of one.

    Deliveries that come in order, each later than the last, leave the rows and counts that they would have left one at
    a time, since the played events show each member before and after each of them.

    Corrections leave the same values and intervals. A row that they change counts for the delivery that starts it, or
    else for the member's last, as there are no states in between to compare.
    """

    load_times: Mapping[int, datetime]

    def merge_all(self, incoming: pl.DataFrame, stored: pl.DataFrame, journal: pl.DataFrame | None) -> MergedTogether:
        """Merges the events of all the deliveries into their members' stored rows and journal entries.

        `incoming` have DELIVERY, and are sorted by ORDER. A member has at most one event in each delivery.
        """
        spec, timeline = self.spec, self.timeline
        members = incoming.select(spec.key).unique(maintain_order=True).with_row_index(MEMBER)
        incoming, journal = self._of(members, incoming), None if journal is None else self._of(members, journal)
        stored, past, corrected, played = self._play(incoming, self._of(members, stored), journal)
        steps = self._steps(played, corrected.filter(is_kind(Kind.ROW)))
        latest = incoming.unique(MEMBER, keep="last")
        last = self._last_records(latest, past)
        wanted = self._with_fingerprints(wanted_rows(played, stored, spec), stored, last)
        if self._in_order:  # a row that changed and changed back is written too, for its audit columns
            no_change = pl.lit(None, pl.Int64).alias(_BY)
            wanted, stored = self._with_last_change(wanted, steps), stored.with_columns(no_change)
        changes = self._stamped(reconcile(self._keyed(wanted, members), stored, spec, self.stamp), incoming, latest)
        real = stored.filter(~pl.col(IS_INFERRED))[MEMBER]
        added = pl.concat([entries(played, spec, timeline), tombstones(played, real)], how="diagonal")
        if self._in_order:
            added = self._without_unchanged(added, stored, journal)
        merged = self._with_entries(Merged(changes), added, members, journal)
        return MergedTogether(merged, self._counts(steps, changes, real))

    @property
    def _in_order(self) -> bool:
        return not self.timeline.later

    @cached_property
    def _in_hand(self) -> pl.Expr:
        return _DELIVERY.is_in(list(self.timeline.in_hand))

    def _steps(self, played: pl.DataFrame, corrected_rows: pl.DataFrame) -> pl.DataFrame:
        """Gives the played events of the deliveries in hand, each with what it did to its member."""
        spec, alive = self.spec, pl.col(ALIVE)

        def differs(fields: list[str]) -> pl.Expr:
            states = (pl.col(state(field)) for field in fields)
            return pl.any_horizontal(False, *(values.ne_missing(values.shift()) for values in states))

        shared = differs([field for field in spec.values if field not in spec.tracked]) & ~FIRST
        flags = {
            "turn": (alive != WAS_ALIVE) | (alive & differs(list(spec.tracked))),
            "shared": shared & pl.col(BORN).shift(fill_value=False),
            "live": WAS_LIVE,
            "more_live": alive.cast(pl.Int8) - WAS_ALIVE.cast(pl.Int8),
        }
        for field in spec.values if self._in_order else ():
            has = alive & pl.col(state(field)).is_not_null()
            had = has.shift(fill_value=False) & ~FIRST
            flags |= {blanked(field): had & alive & ~has, gained(field): has.cast(pl.Int8) - had.cast(pl.Int8)}
        steps = played.select(MEMBER, AT, DELIVERY, KIND, **flags).filter(self._in_hand, ~is_kind(Kind.NOTHING))
        if corrected_rows.is_empty():
            return steps
        were_here = corrected_rows.select(MEMBER, AT, was_here=True).unique()
        steps = steps.join(were_here, on=[MEMBER, AT], how="left", maintain_order="left")
        return steps.with_columns(pl.col("live") | pl.col("was_here").is_not_null()).drop("was_here")

    def _with_last_change(self, wanted: pl.DataFrame, steps: pl.DataFrame) -> pl.DataFrame:
        """Adds to each wanted row the last delivery that changed it.

        A version is changed by the deliveries that start and end it, and by any that changes a type 1 column.
        """
        every_row = pl.col("shared") if self.spec.versioned else pl.col("shared") | pl.col("turn")
        last = steps.filter(every_row).group_by(MEMBER).agg(_DELIVERY.max().alias(_BY))
        wanted = wanted.join(last, on=MEMBER, how="left", maintain_order="left")
        if not self.spec.versioned:
            return wanted
        ids = self.timeline.ids.filter(self.timeline.ids.is_in(list(self.timeline.in_hand)))
        times = self.timeline.times.filter(self.timeline.ids.is_in(ids.implode()))
        ends = (pl.col(field).replace_strict(times, ids, default=None) for field in (VALID_FROM, VALID_TO))
        return wanted.with_columns(pl.max_horizontal(_BY, *ends).alias(_BY))

    def _stamped(self, changes: ChangeSet, incoming: pl.DataFrame, latest: pl.DataFrame) -> ChangeSet:
        """Gives each row the DELIVERY that starts it, and the audit values of the loads that wrote it."""
        start = [MEMBER, VALID_FROM] if self.spec.versioned else [MEMBER]
        starts = incoming.filter(is_kind(Kind.ROW)).rename({AT: VALID_FROM}).select(*start, DELIVERY, ORDER)
        starts = starts.unique(start, keep="first" if self._in_order else "last")
        latest = latest.select(MEMBER, pl.col(DELIVERY, ORDER).name.suffix("_last"))

        def attributed(rows: pl.DataFrame) -> pl.DataFrame:
            rows = rows.join(starts, on=start, how="left", maintain_order="left")
            rows = rows.join(latest, on=MEMBER, how="left", maintain_order="left")
            rows = rows.with_columns(pl.coalesce(field, f"{field}_last") for field in (DELIVERY, ORDER))
            return rows.with_columns(pl.coalesce(_BY if self._in_order else None, DELIVERY).alias(_BY))

        def time_of(field: str) -> pl.Expr:
            return pl.col(field).replace_strict(dict(self.load_times), return_dtype=pl.Datetime("us"))

        audit = {LOAD_ID: pl.col(_BY), LAST_UPDATED: time_of(_BY)}
        inserted = attributed(changes.inserted).with_columns(time_of(DELIVERY).alias(INSERTED), **audit)
        changed = {field: pl.when(CHANGED).then(value).otherwise(field) for field, value in audit.items()}
        after = attributed(changes.after).with_columns(**changed)
        return replace(changes, inserted=inserted.sort(ORDER), after=after, removed=attributed(changes.removed))

    def _without_unchanged(
        self, added: pl.DataFrame, stored: pl.DataFrame, journal: pl.DataFrame | None
    ) -> pl.DataFrame:
        """Keeps a member out of the journal while its row says it all: if it is only repeated, or only inserted."""
        is_new = ~_MEMBER.is_in(stored[MEMBER].implode())
        telling = added.filter(self._in_hand, ~is_kind(Kind.SAME))
        needed = [telling.filter(~(is_new & is_kind(Kind.ROW) & _MEMBER.is_first_distinct()))[MEMBER]]
        needed += [] if journal is None else [journal[MEMBER]]
        return added.filter(_MEMBER.is_in(pl.concat(needed).implode()) | is_kind(Kind.SAME))

    def _counts(self, steps: pl.DataFrame, changes: ChangeSet, real: pl.Series) -> pl.DataFrame:
        """Counts what each delivery did, as `MergedTogether` describes."""
        pair, after = [MEMBER, DELIVERY], changes.after
        written = [rows.select(MEMBER, pl.col(_BY).alias(DELIVERY)) for rows in (changes.inserted, changes.removed)]
        written.append(after.filter(CHANGED).select(MEMBER, pl.col(_BY).alias(DELIVERY)))
        written += [steps.filter(pl.col("turn") | pl.col("shared")).select(pair)] * self._in_order
        deleted = steps.filter(is_kind(Kind.DELETE), "live").select(*pair, deleted=True)
        touched = pl.concat(written).unique().join(deleted, on=pair, how="left").sort(pair)
        known = _MEMBER.is_in(real.implode()) | ~FIRST
        moved = after.filter(after[VALID_FROM] != changes.before[VALID_FROM]) if self.spec.versioned else after.clear()
        parts = [
            steps.drop(MEMBER, AT, KIND, "turn", "shared"),
            deleted.drop(MEMBER),
            touched.select(DELIVERY, changed=True, inserted=~known, updated=known & pl.col("deleted").is_null()),
            changes.inserted.select(DELIVERY, versions=1, rows=1, new_rows=1),
            changes.removed.select(DELIVERY, versions=1, rows=-1),
            moved.select(DELIVERY, versions=1),
        ]
        return pl.concat((part.group_by(DELIVERY).agg(pl.all().cast(pl.Int64).sum()) for part in parts), how="diagonal")
