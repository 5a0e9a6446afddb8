"""What a table owes to the tables that refer to it."""

import polars as pl

from metaflow_dagster.merge.fields import BEGINNING, KEY, UNKNOWN_KEY, VALID_FROM
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.tables.members import Members
from metaflow_dagster.tables.table import Table
from metaflow_dagster.tables.transaction import LoadTransaction


def children_of(txn: LoadTransaction, parent: str) -> list[tuple[Table, str]]:
    """Each stored table that refers to the parent, with each field that does."""
    names = [name for name in txn.catalog.children(parent) if txn.warehouse.describe(name) is not None]
    return [
        (child, field)
        for child in map(txn.table, names)
        for field, column in child.columns.items()
        if column.references == parent
    ]


def unknown_field(txn: LoadTransaction, table: Table) -> str | None:
    """The field that holds -1 in the unknown member's row, if the table may have one."""
    if table.has_surrogate:
        return KEY
    columns = (c for child in txn.catalog.children(table.name) for c in txn.catalog.table(child).references)
    unknown = any(column.references == table.name and column.on_missing == "unknown" for column in columns)
    return table.layout.key[0] if unknown else None


def correct_references(txn: LoadTransaction, parent: str, members: pl.DataFrame) -> int:
    """Points every reference to these members, whose history has changed, at the right version."""
    if members.is_empty() or not txn.catalog.children(parent) or not (versions := txn.versions(parent)):
        return 0
    versions.forget_versions()
    if not (children := children_of(txn, parent)):
        return 0
    keys = versions.keys_of(versions.find(members.select(versions.key).unique()))[KEY]
    return sum(_repoint(child, field, keys) for child, field in children)


def _repoint(child: Table, field: str, keys: pl.Series) -> int:
    fields = [field, *filter(None, [child.as_of(field)])]
    held = child.stored.read(fields, keys=keys.to_frame(field)).unique()
    right = child.to_version_keys(child.to_durable_keys(held)).select(field)
    wrong = held[field] != right[field]
    return child.stored.move(held.filter(wrong), right.filter(wrong))


def reconnect_children(txn: LoadTransaction, spec: TableSpec) -> None:
    table = txn.table(spec.name)
    for child, field in children_of(txn, spec.name):
        held = pl.concat(chunk.unique() for chunk in child.stored.stream([field]))[field].drop_nulls().unique()
        _restore(txn.members(spec.name), held)
    if table.has_surrogate and table.layout.versioned:
        table.keys.retire(table.keys.unused())
        correct_references(txn, spec.name, table.keys.given())


def _restore(members: Members, held: pl.Series) -> None:
    if held.dtype.is_integer() and UNKNOWN_KEY in held:
        members.add_unknown()
        held = held.filter(held != UNKNOWN_KEY)
    if members.table.has_surrogate:
        _infer_again(members, held)
    else:
        members.resolve(held.to_frame(), infer=True)


def _infer_again(members: Members, held: pl.Series) -> None:
    keys = members.table.keys
    unused = keys.unused().filter(pl.col(KEY).is_in(held.cast(pl.Int64).implode())).unique(KEY)
    absent = unused.filter(members.find(unused.select(members.key)).is_null()).sort(KEY)
    first = absent.unique(members.key, keep="first", maintain_order=True)
    keys.offer(first.with_columns(pl.lit(BEGINNING).alias(VALID_FROM)))
    members.infer(first.select(members.key))
