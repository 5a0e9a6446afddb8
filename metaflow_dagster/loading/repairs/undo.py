"""Takes back a table's last load."""

from collections.abc import Iterator
from shlex import quote

import polars as pl

from metaflow_dagster.errors import Refused
from metaflow_dagster.loading.ledger.blobs import BlobKind
from metaflow_dagster.loading.ledger.format import REJECTS
from metaflow_dagster.loading.ledger.ledger import Ledger, of_table
from metaflow_dagster.loading.ledger.records import Load
from metaflow_dagster.loading.tables.children import children_of, correct_references, unknown_field
from metaflow_dagster.loading.tables.table import Table
from metaflow_dagster.loading.tables.work import Work
from metaflow_dagster.merge.fields import IS_INFERRED, KEY, LOAD_ID, UNKNOWN_KEY, VALID_FROM
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.warehouse.base import Condition


def undo(catalog: Catalog, ledger: Ledger, spec: TableSpec) -> Load:
    """The caller holds the locks."""
    load = _undoable(catalog, ledger, spec)
    with ledger.transaction():
        work = Work(catalog, ledger, spec.name)
        table = work.table(spec.name)
        (_restore_members if spec.load == "merge" else _restore_rows)(work, table, load)
        table.blobs.forget_undone(load.id)
        ledger.warehouse.delete(REJECTS, [of_table(spec.name), Condition("load_id", "=", load.id)])
        work.finish()
        load.outcome = "undone"
        ledger.amend(spec.name, [load])
    return load


def _undoable(catalog: Catalog, ledger: Ledger, spec: TableSpec) -> Load:
    history = ledger.history(spec.name)
    if spec.target:
        raise Refused(f"{spec.name} is written to files, which cannot be undone. Mend the input, or use `mfd reload`.")
    if (load := history.last) is None:
        raise Refused(f"{spec.name} has no load to undo.")
    if load.id <= history.undo_floor:
        raise Refused(
            f"The load of {load.delivery} into {spec.name} can no longer be undone: undo goes back ten loads for merge "
            "and append and one for other tables, and not past a reload or the start of history. Use `mfd reload`."
        )
    for name in catalog.dependents(spec.name):
        if any(later.upstream.get(spec.name) == load.id for later in ledger.history(name).standing):
            raise Refused(f"{name} has taken that load of {spec.name}. Undo it there first: `mfd undo {quote(name)}`.")
    return load


def _kept(table: Table, kind: BlobKind, load: Load) -> Iterator[pl.DataFrame]:
    """What the load replaced, under today's fields."""
    rename = table.history.renamer(load.id, table.design.renamed)
    return (rows.rename(rename) for rows in table.blobs.get(kind, load.id))


def _before(table: Table, load: Load) -> Iterator[pl.DataFrame]:
    dtypes = table.stored.empty(table.design.names).schema
    for rows in _kept(table, "rows", load):
        known = [field for field in rows.columns if field in dtypes]
        yield table.anchored(rows.select(pl.col(field).cast(dtypes[field]) for field in known))


def _restore_rows(work: Work, table: Table, load: Load) -> None:
    table.rows -= table.stored.delete([Condition(LOAD_ID, "=", load.id)])
    for rows in _before(table, load):
        table.insert(rows)
        _require_parents(work, table, rows)


def _restore_members(work: Work, table: Table, load: Load) -> None:
    key, members = table.layout.key, work.members(table.name)
    written = [Condition(LOAD_ID, "=", load.id), Condition(IS_INFERRED, "=", False)]
    unknown = unknown_field(work, table)
    written += [Condition(unknown, "!=", UNKNOWN_KEY)] if unknown else []
    identity = [KEY] * table.has_surrogate + [VALID_FROM] * table.layout.versioned
    added = table.anchored(table.stored.read([*identity, *key], written))
    touched, restored = [added.select(key)], []
    held = _held_keys(work, table, added)
    if not table.has_surrogate:
        table.remove(added)
    for rows in _before(table, load):
        there = rows[KEY].is_in(added[KEY].implode()) if table.has_surrogate else pl.lit(False)
        if table.has_surrogate:
            kept = rows.filter(there)
            table.update(kept, kept)
            added = added.join(rows, on=KEY, how="anti")
        table.insert(rows.filter(~there))
        touched.append(rows.select(key))
        restored.append(
            rows.select(key + [f for f, c in table.columns.items() if c.references and f in rows and f not in key])
        )
    if table.has_surrogate:
        table.remove(added)
    _restore_journal(work, table, load)
    members.forget_versions()
    _refuse_orphans(work, table, held)
    correct_references(work, table.name, pl.concat([*touched, *(_own_parents(table, rows) for rows in restored)]))
    for rows in restored:
        _require_parents(work, table, rows)


def _own_parents(table: Table, rows: pl.DataFrame) -> pl.DataFrame:
    """The table's own members that these rows refer to: their versions were in flux as the rows were written."""
    own = [field for field in rows.columns if field in table.columns and table.columns[field].references == table.name]
    if not (own and table.has_surrogate):
        return table.stored.empty(table.layout.key)
    keys = pl.concat(rows[field].alias(KEY) for field in own).drop_nulls().unique().to_frame()
    retired = table.keys.retired.join(keys.cast(pl.Int64), on=KEY, how="semi").select(table.layout.key)
    return pl.concat([table.anchored(table.stored.read(table.layout.key, keys=keys)).select(table.layout.key), retired])


def _held_keys(work: Work, table: Table, rows: pl.DataFrame) -> pl.DataFrame:
    """The business key of each of these members, beside each value that a reference to it may hold."""
    key = table.layout.key
    if not work.catalog.children(table.name):
        return pl.DataFrame()
    if not table.has_surrogate:
        return rows.select(*key, pl.col(key[0]).alias(KEY))
    retired = table.keys.retired.join(rows, on=key, how="semi", nulls_equal=True)
    return pl.concat([rows.select(*key, pl.col(KEY).cast(pl.Int64)), retired.select(*key, KEY)])


def _refuse_orphans(work: Work, table: Table, held: pl.DataFrame) -> None:
    if held.is_empty():
        return
    key = table.layout.key
    gone = held.join(table.fetch(held.select(key).unique(), key), on=key, how="anti", nulls_equal=True)
    for child, field in children_of(work, table.name):
        keys, journal = gone[KEY].to_frame(field), work.journal(child.name)
        in_journal = journal.exists and journal.stored.read([field], keys=keys).height
        if in_journal or child.stored.read([field], keys=keys).height:
            raise Refused(
                f"{child.name} refers to members that this load added to {table.name}. "
                f"Undo the load that brought those references first: `mfd undo {quote(child.name)}`."
            )


def _restore_journal(work: Work, table: Table, load: Load) -> None:
    journal = work.journal(table.name)
    if journal.exists:
        journal.stored.delete([Condition(LOAD_ID, "=", load.id)])
        for entries in _kept(table, "entries", load):
            journal.add(entries)


def _require_parents(work: Work, table: Table, rows: pl.DataFrame) -> None:
    for field, column in table.columns.items():
        if column.references and field in rows.columns:
            parent = work.table(column.references)
            held = KEY if parent.has_surrogate else parent.layout.key[0]
            wanted = table.pointed(rows.select(field).drop_nulls().unique())[field].to_frame(held)
            if parent.stored.read([held], keys=wanted).n_unique() < wanted.height:
                raise Refused(
                    f"Rows that would come back to {table.name} refer to members that {parent.name} has lost."
                )
