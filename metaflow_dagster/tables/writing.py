"""Writes a change set to its table, keeps what undo needs, and corrects the references that it affects."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import polars as pl

from metaflow_dagster.merge.change_set import CHANGED, ChangeSet
from metaflow_dagster.merge.fields import IS_DELETED, KEY, VALID_FROM, VALID_TO
from metaflow_dagster.metadata.secrets import MASK
from metaflow_dagster.tables.blanking import Blanking
from metaflow_dagster.tables.children import correct_references
from metaflow_dagster.tables.table import Table
from metaflow_dagster.tables.transaction import LoadTransaction

_EXAMPLES = 3  # of each kind


@dataclass(frozen=True)
class Example:
    """One changed row. `before` is None for an insert, and `after` for a row that was removed."""

    before: Mapping[str, object] | None
    after: Mapping[str, object] | None


@dataclass
class Tally:
    """What a load has done so far, for its report."""

    inserted: int = 0
    updated: int = 0
    deleted: int = 0
    corrected: int = 0
    changed: bool = False
    notes: list[str] = field(default_factory=list)
    examples: list[Example] = field(default_factory=list)
    blanking: Blanking = field(default_factory=Blanking)
    _kept: Counter[tuple[bool, ...]] = field(default_factory=Counter, init=False)  # examples, by kind

    def show(self, table: Table, before: pl.DataFrame | None, after: pl.DataFrame | None) -> None:
        """Keeps the first few of these inserted, updated or removed rows, and of those that are marked as deleted."""
        if before is None or after is None or IS_DELETED not in after.columns:
            return self._keep(table, before, after, deleted=False)
        is_deleted = (after[IS_DELETED] & ~before[IS_DELETED]).fill_null(False)
        if not is_deleted.any():
            return self._keep(table, before, after, deleted=False)
        for deleted in (False, True):
            first = (is_deleted == deleted).arg_true().head(_EXAMPLES)
            self._keep(table, before[first], after[first], deleted)

    def _keep(self, table: Table, before: pl.DataFrame | None, after: pl.DataFrame | None, deleted: bool) -> None:
        height = max(rows.height for rows in (before, after) if rows is not None)
        self.changed |= height > 0
        kind = before is None, after is None, deleted
        if count := min(height, _EXAMPLES - self._kept[kind]):
            self._kept[kind] += count
            old, new = ([None] * count if rows is None else _shown(table, rows.head(count)) for rows in (before, after))
            self.examples += map(Example, old, new)


def _shown(table: Table, rows: pl.DataFrame) -> list[Mapping[str, object]]:
    history = (VALID_FROM, VALID_TO, IS_DELETED) if table.layout.view else ()
    fields = [name for name in (KEY, *table.columns, *history) if name in rows.columns]
    hidden = {name for name, column in table.columns.items() if column.sensitive}
    return [
        {table.schema.names[name]: MASK if name in hidden and row[name] is not None else row[name] for name in fields}
        for row in table.to_version_keys(table.to_durable_keys(rows)).iter_rows(named=True)
    ]


def apply(changes: ChangeSet, table: Table, txn: LoadTransaction, tally: Tally) -> None:
    """Removes, updates and inserts the rows of a change set."""
    tally.blanking.note(changes, table)
    if not changes.removed.is_empty():
        table.remove(changes.removed)
        table.keep_for_undo(changes.removed)
        tally.show(table, changes.removed, None)
        if table.name in txn.reloading and table.layout.has_numbered_key:
            table.keys.offer(changes.removed)
    if not changes.after.is_empty():
        table.update(changes.before, changes.after)
        before, after, changed = changes.before, changes.after, changes.after[CHANGED]
        if not changed.all():
            before, after = before.filter(changed), after.filter(changed)
        table.keep_for_undo(before)
        tally.show(table, before, after)
    if not changes.inserted.is_empty():
        inserted = table.keys.assign(changes.inserted) if table.layout.has_numbered_key else changes.inserted
        table.insert(inserted)
        tally.show(table, None, inserted)
    if table.layout.versioned and table.layout.has_numbered_key:
        tally.corrected += _follow_versions(changes, table, txn)


def _follow_versions(changes: ChangeSet, table: Table, txn: LoadTransaction) -> int:
    """Corrects the references to members whose versions have changed, and counts them."""
    moved = changes.after
    if not moved.is_empty():
        moved = moved.filter(moved[VALID_FROM] != changes.before[VALID_FROM])
        table.keys.note(moved)
    changed = [rows.select(table.layout.key) for rows in (changes.inserted, moved, changes.removed) if rows.height]
    return correct_references(txn, table.name, pl.concat(changed)) if changed else 0
