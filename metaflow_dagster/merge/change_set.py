"""What a load does to a table. A warehouse applies it, `plan` prints it, and `undo` reverses it."""

from dataclasses import dataclass, field
from functools import reduce
from operator import or_

import polars as pl

from metaflow_dagster.frames.names import FINGERPRINT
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
from metaflow_dagster.merge.row_hash import with_row_hash
from metaflow_dagster.merge.spec import MergeSpec, Stamp
from metaflow_dagster.merge.states import FIRST
from metaflow_dagster.merge.versions import OLD

CHANGED = "_changed"  # in `after`: false where only the hash or the fingerprint is renewed


@dataclass(frozen=True)
class ChangeSet:
    """One chunk of a load's changes. An empty frame may have no columns."""

    table: str
    inserted: pl.DataFrame  # in source order, without surrogate keys
    before: pl.DataFrame = field(default_factory=pl.DataFrame)  # the stored rows that are updated or closed
    after: pl.DataFrame = field(default_factory=pl.DataFrame)  # the same rows, as they become
    removed: pl.DataFrame = field(default_factory=pl.DataFrame)  # versions that vanish, and rows that are replaced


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


def reconcile(wanted: pl.DataFrame, stored: pl.DataFrame, spec: MergeSpec, stamp: Stamp) -> ChangeSet:
    """The least change that turns the stored rows of some members into the wanted ones."""
    wanted = with_row_hash(wanted, spec).with_columns(pl.lit(False).alias(IS_INFERRED))
    is_new = wanted[OLD].is_null()
    continued, removed = wanted.filter(~is_new), stored.clear()
    if continued.height < stored.height:
        orphans = stored.filter(~pl.col(OLD).is_in(continued[OLD].implode()))
        keeps_place = FIRST & ~pl.col(MEMBER).is_in(wanted[MEMBER].implode())
        emptied = _emptied(orphans.filter(keeps_place, ~pl.col(IS_INFERRED)), spec).select(continued.columns)
        continued, removed = pl.concat([continued, emptied]), orphans.filter(~keeps_place)
    before, after = _updates(stored[continued[OLD]], continued, stamp)
    return ChangeSet(spec.table, as_new(wanted.filter(is_new), stamp), before, after, removed)


def _emptied(rows: pl.DataFrame, spec: MergeSpec) -> pl.DataFrame:
    """Flags the rows as deleted, and closes each version at its own start.

    A member that is corrected away keeps one deleted row, so that references to it hold.
    """
    closed = [pl.col(VALID_FROM).alias(VALID_TO), pl.lit(False).alias(IS_CURRENT)] if spec.versioned else []
    return rows.with_columns(pl.lit(True).alias(IS_DELETED), *closed)


def _updates(before: pl.DataFrame, wanted: pl.DataFrame, stamp: Stamp) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Gives the rows to update as they are and as they become, less those that stay the same."""
    differences = {column.name: _differs(before[column.name], column) for column in wanted.get_columns()}
    written = reduce(or_, differences.values())
    shown = (differs for name, differs in differences.items() if name not in (ROW_HASH, FINGERPRINT))
    changed = reduce(or_, shown).alias(CHANGED)
    touched = (pl.when(changed).then(new).otherwise(new.meta.output_name()) for new in _touched(stamp))
    after = before.with_columns(*wanted.get_columns(), changed, *touched)
    return (before, after) if written.all() else (before.filter(written), after.filter(written))


def _differs(old: pl.Series, new: pl.Series) -> pl.Series:
    """Tells which values differ, with NULL equal to NULL. Without NULLs, the plain comparison is much cheaper."""
    return old.ne_missing(new) if old.has_nulls() or new.has_nulls() else old != new


def _touched(stamp: Stamp) -> list[pl.Expr]:
    return [pl.lit(stamp.time).alias(LAST_UPDATED), pl.lit(stamp.load_id, pl.Int64).alias(LOAD_ID)]
