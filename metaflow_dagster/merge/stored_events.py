"""Reads events off stored rows.

A member that has not changed since it was inserted needs no journal, since its row says it all. The same reading
serves tables that keep no journal, and history that was adopted.
"""

import polars as pl

from metaflow_dagster.merge.fields import (
    AT,
    BEGINNING,
    DELIVERY,
    INSERTED,
    IS_DELETED,
    IS_INFERRED,
    KIND,
    LAST_UPDATED,
    LOAD_ID,
    MEMBER,
    NO_DELIVERY,
    VALID_FROM,
    VALID_TO,
    Kind,
)
from metaflow_dagster.merge.spec import MergeSpec, Timeline
from metaflow_dagster.merge.states import FIRST, LAST

# A row that only keeps a key: an inferred member, or one that was corrected away.
KEEPS_PLACE = pl.col(IS_INFERRED) | pl.col(VALID_FROM).eq_missing(pl.col(VALID_TO))


def kind(value: Kind) -> pl.Expr:
    """Builds a KIND column with this one value."""
    return pl.lit(int(value), pl.Int32).alias(KIND)


def stored_events(stored: pl.DataFrame, spec: MergeSpec, timeline: Timeline) -> list[pl.DataFrame]:
    """Gives the events that would have made these rows. `stored` is sorted by member and start."""
    if not spec.versioned:
        return _of_rows(stored.filter(~pl.col(IS_INFERRED)), spec, timeline)
    real = stored.filter(~KEEPS_PLACE)
    followed = ~LAST & pl.col(VALID_TO).eq_missing(pl.col(VALID_FROM).shift(-1))
    ending = pl.when(IS_DELETED).then(kind(Kind.DELETE)).otherwise(kind(Kind.ENDED))
    return [
        real.select(MEMBER, *spec.event_values, kind(Kind.ROW), *_when(VALID_FROM, timeline)),
        real.filter(pl.col(VALID_TO).is_not_null(), ~followed).select(MEMBER, ending, *_when(VALID_TO, timeline)),
    ]


def pins(stored: pl.DataFrame, spec: MergeSpec) -> pl.DataFrame:
    """Gives a PIN event at the start of each stored version that has the same type 2 values as the one before.

    They differ only in what was erased, or in a column that is no longer mapped. The pin keeps them apart.
    """
    alike = (pl.col(field).eq_missing(pl.col(field).shift()) for field in spec.tracked)
    repeats = pl.all_horizontal(~FIRST, pl.col(VALID_FROM).eq_missing(pl.col(VALID_TO).shift()), *alike)
    no_delivery = pl.lit(NO_DELIVERY, pl.Int64).alias(DELIVERY)
    return stored.filter(repeats).select(MEMBER, pl.col(VALID_FROM).alias(AT), kind(Kind.PIN), no_delivery)


def _of_rows(rows: pl.DataFrame, spec: MergeSpec, timeline: Timeline) -> list[pl.DataFrame]:
    """Does the same for a table without versions, where a row tells only what its last load said."""
    known = pl.col(LOAD_ID).is_in(timeline.ids.implode()).fill_null(False)
    loaded = pl.col(LOAD_ID).replace_strict(timeline.ids, timeline.times, default=BEGINNING)
    dated = rows.with_columns(
        (pl.lit(BEGINNING) if spec.has_changed_at else loaded).cast(pl.Datetime("us")).alias(AT),
        pl.when(known).then(LOAD_ID).otherwise(NO_DELIVERY).alias(DELIVERY),
    )
    # A row that was overwritten with no journal kept still tells since which delivery its member has been there.
    older = dated.filter(pl.col(INSERTED) < pl.col(AT), pl.col(INSERTED) != pl.col(LAST_UPDATED))
    first = older.select(MEMBER, *spec.event_values, kind(Kind.ROW), *_when(INSERTED, timeline))
    return [
        first.filter(pl.col(DELIVERY) != NO_DELIVERY),
        dated.select(MEMBER, *spec.event_values, kind(Kind.ROW), AT, DELIVERY),
        dated.filter(IS_DELETED).select(MEMBER, kind(Kind.DELETE), AT, DELIVERY),
    ]


def _when(field: str, timeline: Timeline) -> tuple[pl.Expr, pl.Expr]:
    """A version's start or end, and the delivery of that time: the row's own load, if several share it."""
    earlier = {info.at: info.id for info in timeline.deliveries if info.id not in timeline.in_hand}
    times, ids = pl.Series(list(earlier), dtype=pl.Datetime("us")), pl.Series(list(earlier.values()), dtype=pl.Int64)
    own = pl.col(LOAD_ID).replace_strict(timeline.ids, timeline.times, default=None) == pl.col(field)
    by_time = pl.col(field).replace_strict(times, ids, default=NO_DELIVERY, return_dtype=pl.Int64)
    return pl.col(field).alias(AT), pl.when(own).then(LOAD_ID).otherwise(by_time).alias(DELIVERY)
