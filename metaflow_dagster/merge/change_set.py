"""What a load does to a table. A warehouse applies it, `plan` prints it, and `undo` reverses it."""

from dataclasses import dataclass

import polars as pl

from metaflow_dagster.merge.fields import (
    INSERTED,
    IS_CURRENT,
    IS_DELETED,
    IS_INFERRED,
    LAST_UPDATED,
    LOAD_ID,
    MEMBER,
    ROW_HASH,
    VALID_FROM,
    VALID_TO,
)
from metaflow_dagster.merge.row_hash import row_hashes
from metaflow_dagster.merge.shape import Shape, Stamp
from metaflow_dagster.merge.states import FIRST
from metaflow_dagster.merge.versions import OLD

CHANGED = "_changed"  # in `after`: false where only the hash is renewed


@dataclass(frozen=True)
class ChangeSet:
    """One chunk of a load's changes. An empty frame may have no columns."""

    table: str
    inserted: pl.DataFrame  # in source order, without surrogate keys
    before: pl.DataFrame  # the stored rows that are updated or closed
    after: pl.DataFrame  # the same rows, as they become
    removed: pl.DataFrame  # versions that vanish, and rows that are replaced


def as_new(rows: pl.DataFrame, stamp: Stamp, inferred: bool = False) -> pl.DataFrame:
    """The rows with the audit fields that every inserted row has."""
    return rows.with_columns(
        pl.lit(stamp.time).alias(INSERTED),
        *_touched(stamp),
        pl.lit(inferred).alias(IS_INFERRED),
        *([] if IS_DELETED in rows.columns else [pl.lit(False).alias(IS_DELETED)]),
    )


def opened(start: pl.Expr) -> list[pl.Expr]:
    """The fields of a version that has no end yet."""
    return [start.alias(VALID_FROM), pl.lit(None, pl.Datetime("us")).alias(VALID_TO), pl.lit(True).alias(IS_CURRENT)]


def reconcile(wanted: pl.DataFrame, stored: pl.DataFrame, shape: Shape, stamp: Stamp) -> ChangeSet:
    """The least change that turns the stored rows of some members into the wanted ones."""
    wanted = wanted.with_columns(row_hashes(wanted, shape.dtypes), pl.lit(False).alias(IS_INFERRED))
    continued = wanted.filter(pl.col(OLD).is_not_null())
    orphans = stored.filter(~pl.col(OLD).is_in(continued[OLD].implode()))
    keeps_place = FIRST & ~pl.col(MEMBER).is_in(wanted[MEMBER].implode())
    emptied = _emptied(orphans.filter(keeps_place, ~pl.col(IS_INFERRED)), shape).select(continued.columns)
    continued = pl.concat([continued, emptied])
    before, after = _updates(stored[continued[OLD]], continued, stamp)
    inserted = as_new(wanted.filter(pl.col(OLD).is_null()).drop(OLD), stamp)
    return ChangeSet(shape.table, inserted, before, after, removed=orphans.filter(~keeps_place))


def _emptied(rows: pl.DataFrame, shape: Shape) -> pl.DataFrame:
    """A member that is corrected away keeps one deleted row, so that references to it hold."""
    closed = [pl.col(VALID_FROM).alias(VALID_TO), pl.lit(False).alias(IS_CURRENT)] if shape.versioned else []
    return rows.with_columns(pl.lit(True).alias(IS_DELETED), *closed)


def _updates(before: pl.DataFrame, wanted: pl.DataFrame, stamp: Stamp) -> tuple[pl.DataFrame, pl.DataFrame]:
    compared = [field for field in wanted.columns if field not in (MEMBER, OLD, ROW_HASH)]
    changed = pl.DataFrame([before[field].ne_missing(wanted[field]) for field in compared]).max_horizontal()
    after = before.with_columns(*wanted.get_columns(), changed.alias(CHANGED))
    after = after.with_columns(pl.when(CHANGED).then(new).otherwise(new.meta.output_name()) for new in _touched(stamp))
    written = changed | before[ROW_HASH].ne_missing(wanted[ROW_HASH])
    return before.filter(written), after.filter(written)


def _touched(stamp: Stamp) -> list[pl.Expr]:
    return [pl.lit(stamp.time).alias(LAST_UPDATED), pl.lit(stamp.load_id, pl.Int64).alias(LOAD_ID)]
