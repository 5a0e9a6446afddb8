"""Keeps the references to a table right: when its history changes, and when a child has missed such a change."""

from itertools import takewhile

import polars as pl

from metaflow_dagster.frames.names import FINGERPRINT
from metaflow_dagster.merge.fields import BEGINNING, KEY, VALID_FROM
from metaflow_dagster.tables.assessment import assess
from metaflow_dagster.tables.definition import Definitions
from metaflow_dagster.tables.members import Members
from metaflow_dagster.tables.table import Table
from metaflow_dagster.tables.transaction import LoadTransaction


def children_of(txn: LoadTransaction, parent: str) -> list[tuple[Table, str]]:
    """Opens each stored table that refers to the parent, and gives it with each field that does.

    A child that has yet to take new seeds is left out, as is one that has left the seeds. The parent's record names
    those that were kept right, so that the others know to catch up.
    """
    names = [name for name in txn.catalog.children(parent) if txn.is_open(name) or _is_as_seeded(txn, name)]
    txn.table(parent).referrers = sorted(name.casefold() for name in names)
    return [
        (child, field)
        for child in map(txn.table, names)
        for field, column in child.columns.items()
        if column.references == parent
    ]


def _is_as_seeded(txn: LoadTransaction, table: str) -> bool:
    if txn.warehouse.describe(table) is None or not txn.ledger.history(table).layout:
        return False
    assessment = assess(txn.definitions, table)
    return not (assessment.needs_migration or assessment.breaking)


def parents_missed(definitions: Definitions, table: str) -> set[str]:
    """Finds the parents whose history has changed without this stored table's references following, in lower case."""
    records = definitions.history(table).records
    since = next((load.id for load in reversed(records) if load.outcome in ("loaded", "altered")), None)
    if since is None or not records[-1].layout or definitions.catalog.table(table).target:
        return set()
    return {
        parent.casefold()
        for parent in definitions.catalog.parents(table)
        for load in takewhile(lambda load: load.id > since, reversed(definitions.history(parent).records))
        if load.referrers is not None and table.casefold() not in load.referrers
    }


def has_unknown_member(txn: LoadTransaction, table: Table) -> bool:
    """Whether some reference to the table points at -1 where its parent is missing."""
    columns = (c for child in txn.catalog.children(table.name) for c in txn.catalog.table(child).references)
    return any(column.references == table.name and column.on_missing == "unknown" for column in columns)


def unknown_field(txn: LoadTransaction, table: Table) -> str | None:
    """Gives the field that holds -1 in the unknown member's row, if the table may have one."""
    if table.layout.surrogate:
        return KEY
    return table.layout.key[0] if has_unknown_member(txn, table) else None


def correct_references(txn: LoadTransaction, parent: str, members: pl.DataFrame) -> int:
    """Points every reference to these members, whose history has changed, at the right version."""
    if members.is_empty() or not txn.definitions.has_version_keys(parent):
        return 0
    if txn.catalog.children(parent):
        txn.members(parent).forget_versions()
    if not (children := children_of(txn, parent)):
        return 0
    versions = txn.members(parent)
    keys = versions.keys_of(versions.find(members.select(versions.key).unique()))[KEY]
    return sum(_repoint(child, field, keys) for child, field in children)


def _repoint(child: Table, field: str, keys: pl.Series | None = None) -> int:
    """Corrects the references that hold one of these keys, or all of them, and counts the rows."""
    fields = [field, *filter(None, [child.as_of(field)])]
    held = child.stored.distinct(fields) if keys is None else child.stored.read(fields, keys=keys.to_frame(field))
    held = held.unique().drop_nulls(field)
    right = child.to_version_keys(child.to_durable_keys(held)).select(field)
    wrong = held[field] != right[field]
    return child.stored.move(held.filter(wrong), right.filter(wrong))


def catch_up(txn: LoadTransaction, child: Table, field: str) -> int:
    """Corrects all of one column's references, whatever became of the parent meanwhile, and counts the rows.

    A member that the parent has lost, by an undo or a rebuild, is inferred again.
    """
    parent = child.columns[field].references or ""
    members, journal, moved = txn.members(parent), txn.journal(child.name), 0
    members.forget_versions()
    for stored in journal.and_table():
        held = stored.distinct([field]).drop_nulls().to_series()
        durable, there = _recover(txn, members, held)
        wrong = (durable != held) & (~there if stored is child.stored else True)
        right = durable.filter(wrong).to_frame(field).with_columns(pl.lit(None).alias(FINGERPRINT))
        count = stored.move(held.filter(wrong).to_frame(), right)
        moved += count if stored is child.stored else 0
    if not txn.definitions.has_version_keys(parent):
        child.undo_floor = txn.stamp.load_id - 1 if moved else child.undo_floor  # its undo data has the old keys
        return moved
    return max(moved, _repoint(child, field))


def _recover(txn: LoadTransaction, members: Members, held: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Finds the durable key behind each held value, inferring lost members. Also tells which values a row has."""
    table = members.table
    known = held != table.unknown_key if held.dtype.is_integer() or table.layout.hashed else held.is_not_null()
    if not known.all():
        members.add_unknown()
    if table.layout.hashed:
        txn.hash_keys(table.name).infer_again(held.filter(known))
        return held, held.is_not_null()
    if not table.layout.has_numbered_key:
        keys = held.filter(known).cast(table.merge_spec.dtypes[members.key[0]]).to_frame(members.key[0])
        members.infer(keys.filter(members.find(keys).is_null()))
        return held, held.is_not_null()
    keys = held.filter(known).cast(pl.Int64).to_frame(KEY)
    owners = table.to_durable_keys(table.stored.read([KEY, *members.key], keys=keys)).select(KEY, *members.key)
    owners = owners.cast({KEY: pl.Int64})
    there = held.cast(pl.Int64).is_in(owners[KEY].implode())
    if owners.height < keys.height:
        lost = table.keys.given().join(keys.join(owners, on=KEY, how="anti"), on=KEY, how="semi").unique(KEY)
        _infer_again(members, lost)
        owners = pl.concat([owners, lost.select(owners.columns)])
    durable = members.find(owners.select(members.key))
    return held.cast(pl.Int64).replace(owners[KEY], durable).cast(held.dtype), there


def _infer_again(members: Members, lost: pl.DataFrame) -> None:
    """Infers those of these members that have no row, each under the first of its keys."""
    absent = lost.filter(members.find(lost.select(members.key)).is_null()).sort(KEY)
    first = absent.unique(members.key, keep="first", maintain_order=True)
    members.table.keys.offer(first.with_columns(pl.lit(BEGINNING).alias(VALID_FROM)))
    members.infer(first.select(members.key))


def reconnect_children(txn: LoadTransaction, table: Table) -> None:
    """Makes the references to a table right again after it has been built anew."""
    if table.spec.load != "merge":
        return
    if table.layout.has_numbered_key and table.layout.versioned:
        table.keys.retire(table.keys.unused())
    for child, field in children_of(txn, table.name):
        child.moved_references += catch_up(txn, child, field)
