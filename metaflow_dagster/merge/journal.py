"""Turns events into journal entries and back. The journal keeps only what a member's earlier state does not tell."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime

import polars as pl

from metaflow_dagster.merge.fields import AT, BEGINNING, DELIVERY, KIND, MEMBER, NO_DELIVERY, Kind
from metaflow_dagster.merge.spec import DeliveryInfo, MergeSpec, Timeline, in_scope
from metaflow_dagster.merge.states import (
    BORN,
    LAST,
    LISTED,
    MAY_REPEAT,
    WAS_LISTED,
    is_kind,
    play,
    sequence_of,
    state,
)
from metaflow_dagster.merge.stored_events import kind

ENTRY = (AT, DELIVERY, KIND)  # with the member and any SEQUENCE, these identify a journal entry


def expand_implied_events(
    past: pl.DataFrame, incoming: pl.DataFrame, spec: MergeSpec, timeline: Timeline, since: datetime
) -> pl.DataFrame:
    """Fills in what the past events leave unsaid, before the incoming ones can change what it would mean.

    The journal notes an unchanged row as "the same", and a snapshot that repeated a member not at all.
    """
    implied = list(_implied(past, incoming, spec, timeline, since))
    if not implied and not (past[KIND] == Kind.SAME).any():
        return past
    played = play(pl.concat([past, *implied], how="diagonal"), spec, timeline)
    seen = kind(Kind.PRESENT if spec.has_changed_at else Kind.ROW)
    return played.select(
        MEMBER,
        AT,
        DELIVERY,
        *sequence_of(played),
        pl.when(is_kind(Kind.SAME))
        .then(kind(Kind.ROW))
        .when(is_kind(Kind.IMPLIED))
        .then(pl.when(LISTED).then(seen).otherwise(kind(Kind.DELETE)))
        .otherwise(KIND),
        *(pl.when(is_kind(Kind.ROW)).then(field).otherwise(state(field)).alias(field) for field in spec.event_values),
    )


def entries(played: pl.DataFrame, spec: MergeSpec, timeline: Timeline) -> pl.DataFrame:
    """Picks the played events that the journal must keep."""
    complete = pl.col(DELIVERY).is_in(timeline.complete)
    same = is_kind(Kind.ROW) & pl.col(MAY_REPEAT) & ~pl.any_horizontal(False, *_differences(spec, timeline))
    implied = complete & (
        (same & (not spec.has_changed_at)) | (is_kind(Kind.DELETE) & ~WAS_LISTED) | (is_kind(Kind.PRESENT) & WAS_LISTED)
    )
    if timeline.current.never_preceded:
        implied |= same & (pl.col(DELIVERY) == timeline.current.id)
    marked = played.with_columns(pl.when(same).then(kind(Kind.SAME)).otherwise(KIND), _implied=implied)
    kept = marked.filter(~pl.col("_implied"), ~is_kind(Kind.NOTHING, Kind.PIN))
    values = (pl.when(is_kind(Kind.ROW)).then(field) for field in spec.event_values)
    return kept.select(MEMBER, *ENTRY, *sequence_of(kept), *values)


def tombstones(played: pl.DataFrame, had_rows: pl.Series) -> pl.DataFrame:
    """Entries that stop the stored row of a member that was corrected away from being read as its history."""
    gone = played.filter(LAST, ~pl.col(BORN), pl.col(MEMBER).is_in(had_rows.implode()))
    return gone.select(MEMBER).with_columns(
        pl.lit(BEGINNING).alias(AT), pl.lit(NO_DELIVERY, pl.Int64).alias(DELIVERY), kind(Kind.NOTHING)
    )


def _differences(spec: MergeSpec, timeline: Timeline) -> Iterator[pl.Expr]:
    """Gives a test for each field: whether an event's value differs from the member's state before it."""
    for field in spec.event_values:
        differs = pl.col(field).ne_missing(pl.col(state(field)).shift())
        lacking = timeline.lacking(field)
        yield differs & ~pl.col(DELIVERY).is_in(lacking) if lacking else differs


def _implied(
    past: pl.DataFrame, incoming: pl.DataFrame, spec: MergeSpec, timeline: Timeline, since: datetime
) -> Iterator[pl.DataFrame]:
    """Gives an IMPLIED event where a snapshot from `since` on left no entry for one of the incoming members."""
    by_scope: dict[tuple[tuple[str, str], ...], list[DeliveryInfo]] = defaultdict(list)
    for info in timeline.snapshots:
        if info.at >= since:
            by_scope[tuple((info.scope or {}).items())].append(info)
    explicit = past.filter(is_kind(Kind.PRESENT, Kind.DELETE, Kind.BAD)) if spec.has_changed_at else past
    for scope, deliveries in by_scope.items():
        members = incoming.filter(in_scope(dict(scope), spec)).select(MEMBER, AT)
        events = pl.concat([members, past.select(MEMBER, AT).join(members, on=MEMBER, how="semi")])
        pairs = _pairs_that_matter(events, sorted(deliveries, key=lambda info: info.at), every=bool(spec.fixed))
        yield pairs.join(explicit, on=[MEMBER, DELIVERY], how="anti").with_columns(kind(Kind.IMPLIED))


def _pairs_that_matter(events: pl.DataFrame, deliveries: list[DeliveryInfo], every: bool) -> pl.DataFrame:
    """Picks the pairs of a member and a snapshot for which an implied event can change the result.

    Of a run of snapshots that repeat a member, only the first can come to differ from the state before it. That does
    not hold for type 0 columns, whose state ignores what later rows say: `every` then keeps all pairs.
    """
    times = pl.Series([info.at for info in deliveries], dtype=pl.Datetime("us"))
    ids = pl.Series([info.id for info in deliveries], dtype=pl.Int64)
    turns = [n for n, info in enumerate(deliveries) if every or n == 0 or info.absent != deliveries[n - 1].absent]
    following = events.select(MEMBER, number=times.search_sorted(events[AT]))
    pairs = pl.concat(
        [
            following,
            following.with_columns(pl.col("number") + 1),
            events.select(pl.col(MEMBER).unique()).join(pl.DataFrame({"number": turns}).cast(pl.UInt32), how="cross"),
        ]
    )
    pairs = pairs.filter(pl.col("number") < len(deliveries)).unique()
    numbers = pairs["number"]
    return pairs.select(MEMBER).with_columns(times.gather(numbers).alias(AT), ids.gather(numbers).alias(DELIVERY))
