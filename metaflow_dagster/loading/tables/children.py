"""What a table owes to the tables that refer to it."""

from __future__ import annotations

from typing import TYPE_CHECKING

import polars as pl

from metaflow_dagster.loading.tables.table import Table
from metaflow_dagster.merge.fields import KEY

if TYPE_CHECKING:
    from metaflow_dagster.loading.tables.work import Work


def children_of(work: Work, parent: str) -> list[tuple[Table, str]]:
    """Each stored table that refers to the parent, with each field that does."""
    names = [name for name in work.catalog.children(parent) if work.warehouse.describe(name) is not None]
    return [
        (child, field)
        for child in map(work.table, names)
        for field, column in child.columns.items()
        if column.references == parent
    ]


def unknown_field(work: Work, table: Table) -> str | None:
    """The field that holds -1 in the unknown member's row, if the table may have one."""
    if table.has_surrogate:
        return KEY
    columns = (c for child in work.catalog.children(table.name) for c in work.catalog.table(child).references)
    unknown = any(column.references == table.name and column.on_missing == "unknown" for column in columns)
    return table.layout.key[0] if unknown else None


def correct_references(work: Work, parent: str, members: pl.DataFrame) -> int:
    """Points every reference to these members, whose history has changed, at the right version."""
    if members.is_empty() or not work.catalog.children(parent) or not (versions := work.versions(parent)):
        return 0
    versions.forget_versions()
    if not (children := children_of(work, parent)):
        return 0
    keys = versions.keys_of(versions.find(members.select(versions.key).unique()))[KEY]
    return sum(_repoint(child, field, keys) for child, field in children)


def _repoint(child: Table, field: str, keys: pl.Series) -> int:
    fields = [field, *filter(None, [child.as_of(field)])]
    held = child.stored.read(fields, keys=keys.to_frame(field)).unique()
    right = child.pointed(child.anchored(held)).select(field)
    wrong = held[field] != right[field]
    return child.stored.move(held.filter(wrong), right.filter(wrong))
