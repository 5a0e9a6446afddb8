"""The rows that played events call for, and the stored row that each of them continues."""

from datetime import datetime

import polars as pl

from metaflow_dagster.merge.fields import AT, IS_CURRENT, IS_DELETED, KIND, MEMBER, VALID_FROM, VALID_TO, Kind
from metaflow_dagster.merge.spec import MergeSpec
from metaflow_dagster.merge.states import ALIVE, BORN, FIRST, LAST, WAS_ALIVE, is_kind, state
from metaflow_dagster.merge.stored_events import KEEPS_PLACE

OLD = "_old"  # the number of the stored row that a wanted row continues, or NULL


def wanted_rows(played: pl.DataFrame, stored: pl.DataFrame, spec: MergeSpec) -> pl.DataFrame:
    """Derives the rows that should exist, by member and start. `stored` is sorted so too, and numbered in OLD."""
    if spec.versioned:
        versions = _versions(played, spec)
        return versions.with_columns(_continued(versions, stored).alias(OLD))
    latest = played.filter(LAST, BORN).select(MEMBER, ~pl.col(ALIVE).alias(IS_DELETED), *_states(spec.values))
    return latest.join(stored.select(MEMBER, OLD), on=MEMBER, how="left", maintain_order="left")


def _states(fields: tuple[str, ...] | list[str]) -> list[pl.Expr]:
    return [pl.col(state(field)).alias(field) for field in fields]


def _versions(played: pl.DataFrame, spec: MergeSpec) -> pl.DataFrame:
    """Derives each member's versions. One starts when the member appears or a type 2 value changes."""
    shared = [field for field in spec.values if field not in spec.tracked]
    latest = played.filter(LAST).select(MEMBER, *_states(shared))
    per_instant = _last_of_each_instant(played.select(MEMBER, AT, KIND, ALIVE, *_states(spec.tracked)))
    changed = pl.any_horizontal("_pinned", *(pl.col(field).ne_missing(pl.col(field).shift()) for field in spec.tracked))
    turns = per_instant.filter((pl.col(ALIVE) != WAS_ALIVE) | (pl.col(ALIVE) & changed))
    spans = turns.select(
        MEMBER,
        ALIVE,
        *spec.tracked,
        pl.col(AT).alias(VALID_FROM),
        pl.when(~LAST).then(pl.col(AT).shift(-1)).alias(VALID_TO),
        (~LAST & (~pl.col(ALIVE) & ~is_kind(Kind.ENDED)).shift(-1, fill_value=False)).alias(IS_DELETED),
        LAST.alias(IS_CURRENT),
    )
    return spans.filter(ALIVE).drop(ALIVE).join(latest, on=MEMBER, how="left", maintain_order="left")


def _last_of_each_instant(events: pl.DataFrame) -> pl.DataFrame:
    """Keeps only the last state of several events at one instant, so that no version has zero length."""
    starts = FIRST | pl.col(AT).ne_missing(pl.col(AT).shift())
    pins = is_kind(Kind.PIN).cast(pl.UInt32)
    pinned = pins.cum_sum() > pl.when(starts).then(pins.cum_sum() - pins).forward_fill()
    return events.with_columns(_pinned=pinned).filter(starts.shift(-1, fill_value=True))


def instant(member: pl.Expr, time: pl.Expr) -> pl.Expr:
    """Combines a member and a time into one number, which sorts by member and then by time."""
    return member.cast(pl.Int128) * pl.lit(2**62, pl.Int128) + time.dt.epoch("us").cast(pl.Int128)


def _continued(versions: pl.DataFrame, stored: pl.DataFrame) -> pl.Series:
    """Finds the stored version that each wanted version continues, and whose surrogate key it keeps.

    In time order, each version takes the earliest overlapping stored version that is not yet taken.
    """
    member, end = pl.col(MEMBER), pl.col(VALID_TO).fill_null(datetime.max)
    old = stored.select(
        start=instant(member, pl.when(KEEPS_PLACE).then(datetime.min).otherwise(VALID_FROM)),
        end=instant(member, pl.when(KEEPS_PLACE).then(datetime.max).otherwise(end)),
    )
    new = versions.select(start=instant(member, pl.col(VALID_FROM)), end=instant(member, end))
    overlaps = pl.DataFrame(
        {
            "first": old["end"].search_sorted(new["start"], side="right"),
            "past": old["start"].search_sorted(new["end"], side="left"),
        }
    )
    # Only a version's first overlap can be taken by an earlier one, which then pushes it on to its second. Each
    # round settles one more link in a chain of such pushes.
    taken = pl.repeat(None, versions.height, dtype=pl.UInt32, eager=True)
    while True:
        pushed = (pl.lit(taken).forward_fill().shift() >= pl.col("first")).fill_null(False)
        choice = pl.col("first") + pushed.cast(pl.UInt32)
        chosen = overlaps.select(pl.when(choice < pl.col("past")).then(choice)).to_series()
        if chosen.equals(taken, check_names=False):
            return chosen
        taken = chosen
