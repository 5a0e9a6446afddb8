"""Writes a change set to its table, keeps what undo needs, and corrects the references that it affects."""

from __future__ import annotations

from typing import TYPE_CHECKING

import polars as pl

from metaflow_dagster.loading.tables.children import correct_references
from metaflow_dagster.loading.tables.table import Table
from metaflow_dagster.loading.writing.tally import Tally
from metaflow_dagster.merge.change_set import CHANGED, ChangeSet
from metaflow_dagster.merge.fields import VALID_FROM

if TYPE_CHECKING:
    from metaflow_dagster.loading.tables.work import Work


def apply(changes: ChangeSet, table: Table, work: Work, tally: Tally) -> None:
    if not changes.removed.is_empty():
        table.remove(changes.removed)
        table.keep_for_undo(changes.removed)
        tally.show(table, changes.removed, None)
        if table.name in work.reloading and table.has_surrogate:
            table.keys.offer(changes.removed)
    if not changes.after.is_empty():
        table.update(changes.before, changes.after)
        before, after, changed = changes.before, changes.after, changes.after[CHANGED]
        if not changed.all():
            before, after = before.filter(changed), after.filter(changed)
        table.keep_for_undo(before)
        tally.show(table, before, after)
    if not changes.inserted.is_empty():
        inserted = table.keys.assign(changes.inserted) if table.has_surrogate else changes.inserted
        table.insert(inserted)
        tally.show(table, None, inserted)
    if table.layout.versioned and table.has_surrogate:
        tally.corrected += _follow_versions(changes, table, work)


def _follow_versions(changes: ChangeSet, table: Table, work: Work) -> int:
    moved = changes.after
    if not moved.is_empty():
        moved = moved.filter(moved[VALID_FROM] != changes.before[VALID_FROM])
        table.keys.note(moved)
    changed = [rows.select(table.layout.key) for rows in (changes.inserted, moved, changes.removed) if rows.height]
    return correct_references(work, table.name, pl.concat(changed)) if changed else 0
