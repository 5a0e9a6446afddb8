"""Plays events in time order, giving each member's state after each of them."""

import polars as pl

from metaflow_dagster.frames.names import SEQUENCE
from metaflow_dagster.merge.fields import AT, DELIVERY, KIND, MEMBER, RANK, Kind
from metaflow_dagster.merge.spec import MergeSpec, Timeline

ALIVE = "_alive"
BORN = "_born"  # the member has had a row
LISTED = "_listed"  # the table's first source has it. With one source, that is the same as ALIVE.
MAY_REPEAT = "_may_repeat"  # a row that changes no value changes nothing: its source had the member just before

FIRST = pl.col(MEMBER).ne_missing(pl.col(MEMBER).shift())
LAST = pl.col(MEMBER).ne_missing(pl.col(MEMBER).shift(-1))
WAS_ALIVE = pl.col(ALIVE).shift(fill_value=False) & ~FIRST
WAS_LISTED = pl.col(LISTED).shift(fill_value=False) & ~FIRST

_ROW_NUMBER = pl.int_range(pl.len(), dtype=pl.UInt32)
_START = "_start"


def state(field: str) -> str:
    """Names the column that holds a member's value of this field after each played event."""
    return f"={field}"


def sequence_of(events: pl.DataFrame) -> list[str]:
    """Gives the field that orders the events of one time, if they have it."""
    return [SEQUENCE] if SEQUENCE in events.columns else []


def is_kind(*kinds: Kind) -> pl.Expr:
    return pl.col(KIND) == int(kinds[0]) if len(kinds) == 1 else pl.col(KIND).is_in([int(kind) for kind in kinds])


def play(events: pl.DataFrame, spec: MergeSpec, timeline: Timeline) -> pl.DataFrame:
    """Sorts the events by member and time, and adds the member's state after each: ALIVE, BORN and every value."""
    ordered = events.with_columns(timeline.rank()).sort(MEMBER, AT, *sequence_of(events), RANK, KIND)
    ordered = ordered.with_columns(pl.when(FIRST).then(_ROW_NUMBER).forward_fill().alias(_START))
    lacking = {field: timeline.lacking(field) for field in spec.event_values}
    givers = {ids: f"_giver{number}" for number, ids in enumerate({(), *lacking.values()})}
    ordered = ordered.with_columns(_latest(_gives(ids)).alias(name) for ids, name in givers.items())
    born = pl.col(givers[()]).is_not_null()
    return (
        _with_lives(ordered.with_columns(born.alias(BORN)), timeline)
        .with_columns(
            *(
                pl.col(field)
                .gather(_first(field, ids) if field in spec.fixed else pl.col(givers[ids]))
                .alias(state(field))
                for field, ids in lacking.items()
            ),
        )
        .drop(_START, *givers.values())
    )


def _with_lives(events: pl.DataFrame, timeline: Timeline) -> pl.DataFrame:
    """Adds ALIVE, LISTED and MAY_REPEAT.

    The first source decides whether a member is alive. Until it has named the member, any other source's row adds it,
    and a snapshot does not find it missing.
    """
    delivery, row, later = pl.col(DELIVERY), is_kind(Kind.ROW), timeline.of_later_sources
    named, ends = pl.col(BORN), is_kind(Kind.DELETE, Kind.ENDED)
    if later:
        row &= ~delivery.is_in([load for ids in later for load in ids])
        named = _latest(row).is_not_null()
        ends &= named | ~delivery.is_in(timeline.complete)
    lives = row | (is_kind(Kind.PRESENT) & named)
    events = events.with_columns(lives.gather(_latest(lives | ends)).alias(LISTED))
    events = events.with_columns(pl.col(LISTED).fill_null(pl.col(BORN)).alias(ALIVE), pl.col(LISTED).fill_null(False))
    may_repeat = WAS_LISTED
    for ids in later:
        had_a_row = _latest(is_kind(Kind.ROW) & delivery.is_in(ids)).shift().is_not_null() & ~FIRST
        may_repeat = pl.when(delivery.is_in(ids)).then(had_a_row).otherwise(may_repeat)
    return events.with_columns(may_repeat.alias(MAY_REPEAT))


def _gives(lacking: tuple[int, ...]) -> pl.Expr:
    """Is true for the events that give a field a value: rows, unless their delivery is one of those `lacking` it."""
    return is_kind(Kind.ROW) & ~pl.col(DELIVERY).is_in(lacking) if lacking else is_kind(Kind.ROW)


def _latest(condition: pl.Expr) -> pl.Expr:
    """The number of the member's last row so far that meets the condition."""
    number = pl.when(condition).then(_ROW_NUMBER).forward_fill()
    return pl.when(number >= pl.col(_START)).then(number)


def _first(field: str, lacking: tuple[int, ...]) -> pl.Expr:
    """The number of the member's first row so far that has a value for the field."""
    gives = _gives(lacking) & pl.col(field).is_not_null()
    return _latest(gives & (FIRST | _latest(gives).shift().is_null()))
