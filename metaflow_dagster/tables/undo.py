"""Puts a table's rows back as they were before its last load, from the undo data that the load kept."""

from collections.abc import Iterator

import polars as pl

from metaflow_dagster.errors import Refused, command
from metaflow_dagster.frames.names import FINGERPRINT
from metaflow_dagster.frames.text import widened
from metaflow_dagster.ledger.blobs import BlobKind
from metaflow_dagster.ledger.records import Load
from metaflow_dagster.merge.fields import IS_DELETED, IS_INFERRED, KEY, LOAD_ID, ROW_HASH, VALID_FROM
from metaflow_dagster.tables.children import children_of, correct_references, unknown_field
from metaflow_dagster.tables.table import Table
from metaflow_dagster.tables.transaction import LoadTransaction
from metaflow_dagster.warehouse.base import Condition


def restore_rows(txn: LoadTransaction, table: Table, load: Load) -> None:
    """Deletes the rows that the load added, and puts back those that it replaced."""
    table.rows -= table.stored.delete([Condition(LOAD_ID, "=", load.id)])
    for rows in _before(table, load):
        table.insert(rows)
        _require_parents(txn, table, rows)


def restore_members(txn: LoadTransaction, table: Table, load: Load) -> None:
    """Puts back the rows and journal entries of the members that the load changed, and corrects references to them."""
    key, members = table.layout.key, txn.members(table.name)
    written = [Condition(LOAD_ID, "=", load.id), Condition(IS_INFERRED, "=", False)]
    unknown = unknown_field(txn, table)
    written += [Condition(unknown, "!=", table.unknown_key)] if unknown else []
    identity = [KEY] * bool(table.layout.surrogate) + [VALID_FROM] * table.layout.versioned
    added = table.to_durable_keys(table.stored.read([*identity, *key], written))
    touched, restored = [added.select(key)], []
    held = _held_keys(txn, table, added)
    if not table.layout.has_numbered_key:
        table.remove(added)
    for rows in _before(table, load):
        there = rows[KEY].is_in(added[KEY].implode()) if table.layout.has_numbered_key else pl.lit(False)
        if table.layout.has_numbered_key:
            kept = rows.filter(there)
            table.update(kept, kept)
            added = added.join(rows, on=KEY, how="anti")
        table.insert(rows.filter(~there))
        touched.append(rows.select(key))
        restored.append(
            rows.select(key + [f for f, c in table.columns.items() if c.references and f in rows and f not in key])
        )
    if table.layout.has_numbered_key:
        table.remove(added)
    _restore_journal(txn, table, load)
    if table.spec.later_sources and not load.source and FINGERPRINT in table.schema.names:
        _forget_fingerprints(table)
    members.forget_versions()
    children_of(txn, table.name)  # notes who is kept right, whether or not any is concerned
    _refuse_orphans(txn, table, held)
    correct_references(txn, table.name, pl.concat([*touched, *(_own_parents(table, rows) for rows in restored)]))
    for rows in restored:
        _require_parents(txn, table, rows)


def _forget_fingerprints(table: Table) -> None:
    """Clears the fingerprints of all the rows that are not deleted.

    The undone load may have been the first to name a member that another source added, and yet have left its row alone.
    """
    table.stored.move(pl.DataFrame({IS_DELETED: [False]}), pl.DataFrame({FINGERPRINT: [None]}))


def _kept(table: Table, kind: BlobKind, load: Load) -> Iterator[pl.DataFrame]:
    """What the load replaced, under today's fields."""
    rename = table.history.renamer(load.id, table.schema.renamed)
    return (rows.rename(rename) for rows in table.blobs.get(kind, load.id))


def _before(table: Table, load: Load) -> Iterator[pl.DataFrame]:
    """Gives the rows as they were. A hash or a fingerprint that was not kept is NULL, so that no later one stays."""
    dtypes = table.stored.empty(table.schema.names).schema
    for rows in _kept(table, "rows", load):
        known = [field for field in rows.columns if field in dtypes]
        blanks = (pl.lit(None, dtypes[f]).alias(f) for f in (ROW_HASH, FINGERPRINT) if f in dtypes and f not in known)
        yield table.to_durable_keys(widened(rows[known], dtypes).with_columns(blanks))


def _own_parents(table: Table, rows: pl.DataFrame) -> pl.DataFrame:
    """The table's own members that these rows refer to: their versions were in flux as the rows were written."""
    own = [field for field in rows.columns if field in table.columns and table.columns[field].references == table.name]
    if not (own and table.layout.has_numbered_key):
        return table.stored.empty(table.layout.key)
    keys = pl.concat(rows[field].alias(KEY) for field in own).drop_nulls().unique().to_frame()
    retired = table.keys.retired.join(keys.cast(pl.Int64), on=KEY, how="semi").select(table.layout.key)
    return pl.concat(
        [table.to_durable_keys(table.stored.read(table.layout.key, keys=keys)).select(table.layout.key), retired]
    )


def _held_keys(txn: LoadTransaction, table: Table, rows: pl.DataFrame) -> pl.DataFrame:
    """The business key of each of these members, beside each value that a reference to it may hold."""
    key = table.layout.key
    if not txn.catalog.children(table.name):
        return pl.DataFrame()
    if not table.layout.has_numbered_key:
        return rows.select(*key, pl.col(KEY if table.layout.hashed else key[0]).alias(KEY))
    retired = table.keys.retired.join(rows, on=key, how="semi", nulls_equal=True)
    return pl.concat([rows.select(*key, pl.col(KEY).cast(pl.Int64)), retired.select(*key, KEY)])


def _refuse_orphans(txn: LoadTransaction, table: Table, held: pl.DataFrame) -> None:
    """Refuses the undo if a child refers to a member that it would remove."""
    if held.is_empty():
        return
    key = table.layout.key
    gone = held.join(table.fetch(held.select(key).unique(), key), on=key, how="anti", nulls_equal=True)
    for child, field in children_of(txn, table.name):
        keys, journal = gone[KEY].to_frame(field), txn.journal(child.name)
        in_journal = journal.exists and journal.stored.read([field], keys=keys).height
        if in_journal or child.stored.read([field], keys=keys).height:
            raise Refused(
                f"{child.name} refers to members that this load added to {table.name}. "
                f"Undo the load that brought those references first: `{command('undo', child.name)}`."
            )


def _restore_journal(txn: LoadTransaction, table: Table, load: Load) -> None:
    journal = txn.journal(table.name)
    if journal.exists:
        journal.stored.delete([Condition(LOAD_ID, "=", load.id)])
        for entries in _kept(table, "entries", load):
            journal.add(widened(entries, journal.stored.empty(journal.stored.types).schema))


def _require_parents(txn: LoadTransaction, table: Table, rows: pl.DataFrame) -> None:
    """Refuses the undo if a restored row refers to a parent that is no longer there."""
    for field, column in table.columns.items():
        if column.references and field in rows.columns:
            parent = txn.table(column.references)
            held = KEY if parent.layout.surrogate else parent.layout.key[0]
            wanted = table.to_version_keys(rows.select(field).drop_nulls().unique())[field].to_frame(held)
            if parent.stored.read([held], keys=wanted).n_unique() < wanted.height:
                raise Refused(
                    f"Rows that would come back to {table.name} refer to members that {parent.name} has lost."
                )
