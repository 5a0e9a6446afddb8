"""Brings stored tables in line with the seeds. It is a step of its own, before any row is loaded."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import polars as pl

from metaflow_dagster.frames.dtypes import dtype_of
from metaflow_dagster.frames.names import value_field
from metaflow_dagster.frames.text import as_text, widened
from metaflow_dagster.ledger.copies import Copies
from metaflow_dagster.merge.fields import UNKNOWN_KEY
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.column_types import DOUBLE, TEXT, ColumnType, parse_type
from metaflow_dagster.metadata.graph import reach
from metaflow_dagster.metadata.name_checks import VIEW_SUFFIX
from metaflow_dagster.metadata.specs import ColumnSpec, TableSpec
from metaflow_dagster.tables.adoption import adopt, adopt_keys, adopt_unknown_member, start_versions
from metaflow_dagster.tables.assessment import Assessment, assess
from metaflow_dagster.tables.children import catch_up, has_unknown_member, parents_missed
from metaflow_dagster.tables.constraints import constraints, lookups
from metaflow_dagster.tables.definition import Definitions, TableDefinition
from metaflow_dagster.tables.journal import journal_column, journal_name
from metaflow_dagster.tables.layout import StoredLayout
from metaflow_dagster.tables.merging import rebuild_history
from metaflow_dagster.tables.schema import SchemaPlanner
from metaflow_dagster.tables.table import Table
from metaflow_dagster.tables.transaction import LoadTransaction
from metaflow_dagster.warehouse.schema_changes import (
    AddColumn,
    DropColumn,
    DropView,
    RenameColumn,
    SetPrimaryKey,
)


def needs_migration(definitions: Definitions, assessment: Assessment) -> bool:
    """Whether a stored table has new seeds to take, or its parents' history to catch up with."""
    return assessment.needs_migration or bool(parents_missed(definitions, assessment.spec.name))


def migrate_relatives(txn: LoadTransaction, spec: TableSpec, source: bool = True) -> None:
    """Migrates the other tables that a load of this one reads: its parents, and its source."""
    for name in relatives_read(txn.catalog, spec, source):
        if not txn.is_open(name) and name not in txn.migrating:
            migrate(txn, txn.catalog.table(name))


def relatives_read(catalog: Catalog, spec: TableSpec, source: bool = True) -> list[str]:
    """Lists the other stored tables that a load of this one opens, in the order to migrate them."""
    parents = reach(catalog.parents(spec.name), lambda name: _key_parents(catalog.table(name)))
    tables = (own.source_table for own in spec.by_source if source)
    read = [name for name in tables if name and not catalog.table(name).target]
    return [name for name in (*reversed(parents), *read) if name != spec.name]


def _key_parents(spec: TableSpec) -> list[str]:
    return [column.references for column in spec.business_key if column.references]


def migrate(txn: LoadTransaction, spec: TableSpec, mapped: Sequence[ColumnSpec] | None = None) -> Table:
    """Creates, adopts or alters the table, and opens it. `mapped` are its columns as a delivery has typed them."""
    assessment = assess(txn.definitions, spec.name)
    assessment.require_loadable(spec.name in txn.reloading)
    if spec.target or not needs_migration(txn.definitions, assessment):
        return _alter(txn, spec, mapped, txn.planner(spec))
    txn.migrating.add(spec.name)
    stored, today = txn.definitions.stored(spec.name), txn.definitions.of(spec.name)
    assert stored
    behind = _references_behind(txn, spec, stored, today)
    migrate_relatives(txn, spec, source=False)
    statements, layout = len(txn.ddl), _with_surrogate_references(txn, spec)
    planner = txn.planner(spec, layout)
    planner.view_is_gone = len(txn.ddl) > statements
    table = _alter(txn, spec, mapped, planner)
    if not table.created:
        for field in behind:
            table.moved_references += catch_up(txn, table, field)
    return table


def _references_behind(txn: LoadTransaction, spec: TableSpec, old: TableDefinition, new: TableDefinition) -> list[str]:
    """Lists the stored references that may point at the wrong version, or at a member that is gone."""
    missed = parents_missed(txn.definitions, spec.name)
    unchecked = not txn.definitions.history(spec.name).records[-1].definition  # format 1 kept no account of them
    before, after = (old.settings or {}).get("columns", {}), (new.settings or {})["columns"]
    rekeyed = set(old.layout.business_key_references or ()) - set(new.layout.business_key_references or ())
    return [
        field
        for field, column in after.items()
        if (parent := column.get("references")) and old.layout.references.get(field) == parent
        if unchecked
        or parent in missed
        or field in rekeyed
        or field not in before
        or before[field].get("as_of") != column.get("as_of")
    ]


def _alter(txn: LoadTransaction, spec: TableSpec, mapped: Sequence[ColumnSpec] | None, planner: SchemaPlanner) -> Table:
    """Makes the schema changes, opens the table, and migrates or adopts the rows that it has."""
    columns = planner.declared_columns() if mapped is None else mapped
    schema = planner.schema(columns, txn.stamp.time, loading=mapped is not None)
    for change in () if spec.target else schema.changes:
        txn.warehouse.alter(change)
        txn.ddl.append(str(change))
    if schema.changes:
        Copies(txn.warehouse).note_changed(spec.name)
    table = txn.open(planner, columns, schema)
    if not spec.target and (not (planner.exists and planner.old) or spec.name in txn.migrating):
        _constrain(txn, table, planner.old if planner.exists else None)
    if planner.exists and planner.old:
        _migrate_rows(txn, table, planner.old)
    elif planner.exists:
        adopt(table)
        if table.layout.hashed:
            txn.hash_keys(table.name).adopt()
    if not spec.target and (table.created or not planner.old):
        parents = {name.casefold() for name in txn.catalog.parents(spec.name) if txn.definitions.has_version_keys(name)}
        txn.indexes += lookups(table.name, table.layout, schema.names, parents)
    return table


def _constrain(txn: LoadTransaction, table: Table, old: StoredLayout | None) -> None:
    """Declares the table's key when the rows are in. A business key that no longer identifies a row goes at once."""
    if old and not old.surrogate and (table.layout.has_numbered_key or table.layout.versioned):
        txn.warehouse.alter(SetPrimaryKey(table.name, ()))
    txn.indexes.append(constraints(table.name, table.layout, table.schema.names, table.spec))


def _migrate_rows(txn: LoadTransaction, table: Table, old: StoredLayout) -> None:
    """Brings the stored rows and the journal in line with a new layout: versions, surrogate keys and history."""
    if (table.schema.changes or table.spec.sequence) and txn.journal(table.name).exists:
        txn.journal(table.name).follow_table()
    for field, kind in table.layout.types.items():
        if old.types.get(field) == str(DOUBLE) and kind == str(TEXT):
            _respell_doubles(txn, table, field)
    if table.layout.versioned and not old.versioned:
        start_versions(table)
        table.undo_floor = txn.stamp.load_id - 1
    if table.layout.surrogate and not old.surrogate:
        if has_unknown_member(txn, table):
            adopt_unknown_member(table)
        if table.layout.hashed:
            txn.hash_keys(table.name).adopt()
        else:
            adopt_keys(table)
        table.undo_floor = txn.stamp.load_id - 1
    if (set(table.layout.tracked) - set(old.tracked)) & set(old.types):
        rebuild_history(txn, table)
        table.undo_floor = txn.stamp.load_id if txn.journal(table.name).exists else txn.stamp.load_id - 1


def _respell_doubles(txn: LoadTransaction, table: Table, field: str) -> None:
    """Writes doubles that were widened to text as a load would. The engines agree with it on every other type."""
    for stored in txn.journal(table.name).and_table():
        old = stored.distinct([field]).drop_nulls()
        stored.move(old, old.select(as_text(pl.col(field).cast(pl.Float64), pl.Float64())))


def _with_surrogate_references(txn: LoadTransaction, spec: TableSpec) -> StoredLayout | None:
    """Replaces business keys by surrogate keys in the references to parents that have gained one.

    That is done in the table, its journal and its undo data. Gives the layout that the table then has.
    """
    layout = txn.definitions.stored_layout(spec.name)
    if not layout or txn.warehouse.describe(spec.name) is None:
        return layout
    former = {field: name for name, field in txn.definitions.renamed_columns(spec.name).items()}
    for column in spec.references:
        field, held = (
            former.get(value_field(column.name), value_field(column.name)),
            layout.business_key_references or [],
        )
        same_parent = layout.references.get(field) == (column.references or "").casefold()
        if same_parent and field in held and txn.catalog.table(column.references or "").surrogate_key:
            _replace_business_keys(txn, spec, column, field, parse_type(layout.types[field]))
            others = [name for name in held if name != field]
            layout = replace(layout, types={**layout.types, field: str(column.type)}, business_key_references=others)
    return layout


def _replace_business_keys(
    txn: LoadTransaction, spec: TableSpec, column: ColumnSpec, field: str, old: ColumnType
) -> None:
    """Replaces one reference's business keys by surrogate keys, inferring any parent that is missing."""
    assert column.references and column.type
    members, history = txn.members(column.references), txn.ledger.history(spec.name)

    def keys(values: pl.Series) -> pl.Series:
        unknown = values == UNKNOWN_KEY if values.dtype.is_integer() else values.is_null() & False
        key = members.key[0]
        wanted = widened(values.to_frame(key).select(pl.when(~unknown).then(key)), members.table.merge_spec.dtypes)
        members.infer(wanted.filter(members.find(wanted).is_null()).drop_nulls().unique())
        found = members.find(wanted)
        return found.scatter(unknown.fill_null(False).arg_true(), members.table.unknown_key).alias(values.name)

    stored = next(each.name for each in txn.warehouse.describe(spec.name) or () if value_field(each.name) == field)
    _convert_column(txn, spec.name, stored, old, column.type, keys)
    Copies(txn.warehouse).note_changed(spec.name)
    txn.ddl.append(f"update {spec.name}: {stored} now holds the surrogate key of {column.references}")
    if txn.warehouse.describe(journal_name(spec.name)) is not None:
        _convert_column(txn, journal_name(spec.name), journal_column(field), old, column.type, keys)

    def converted(load_id: int, rows: pl.DataFrame) -> pl.DataFrame:
        then = [name for name in rows.columns if history.renamer(load_id, {})(name) == field]
        return rows.with_columns(keys(rows[name]) for name in then)

    txn.blobs(spec.name).rewrite("rows", converted)
    txn.blobs(spec.name).rewrite("entries", converted)


def _convert_column(
    txn: LoadTransaction,
    table: str,
    column: str,
    old: ColumnType,
    new: ColumnType,
    convert: Callable[[pl.Series], pl.Series],
) -> None:
    """Gives a column another type and other values."""
    warehouse, spare = txn.warehouse, "_mfd_converted"
    chunks = warehouse.stream(table, {column: old})
    values = pl.concat(chunk.unique() for chunk in chunks).unique().drop_nulls().to_series()
    pairs = pl.DataFrame([values, convert(values).cast(dtype_of(new)).alias(spare)])
    if old == new:
        warehouse.update(table, pairs, [column], {spare: column})
        return
    warehouse.alter(DropView(table + VIEW_SUFFIX))
    warehouse.alter(AddColumn(table, spare, new))
    warehouse.update(table, pairs, [column])
    warehouse.alter(DropColumn(table, column))
    warehouse.alter(RenameColumn(table, spare, column))
