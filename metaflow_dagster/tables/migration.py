"""Brings stored tables in line with the seeds. It is a step of its own, before any row is loaded."""

from collections.abc import Sequence

from metaflow_dagster.merge.fields import KEY
from metaflow_dagster.metadata.relatives import reach
from metaflow_dagster.metadata.specs import ColumnSpec, TableSpec
from metaflow_dagster.tables.adoption import adopt, adopt_keys, start_versions
from metaflow_dagster.tables.layout import StoredLayout
from metaflow_dagster.tables.merging import rebuild_history
from metaflow_dagster.tables.table import Table
from metaflow_dagster.tables.transaction import LoadTransaction
from metaflow_dagster.warehouse.schema_changes import CreateIndex


def migrate_relatives(txn: LoadTransaction, spec: TableSpec, children: bool = False) -> None:
    """Migrates the other tables that a load of this one reads or writes."""
    catalog = txn.catalog
    parents = reach(catalog.parents(spec.name), lambda name: _key_parents(catalog.table(name)))
    source = [spec.source_table] if spec.source_table and not catalog.table(spec.source_table).target else []
    referring = catalog.children(spec.name) if children or spec.versioned else ()
    for name in (*reversed(parents), *source, *filter(txn.warehouse.describe, referring)):
        if name != spec.name and not txn.is_open(name):
            migrate(txn, catalog.table(name))


def _key_parents(spec: TableSpec) -> list[str]:
    return [column.references for column in spec.business_key if column.references]


def migrate(txn: LoadTransaction, spec: TableSpec, mapped: Sequence[ColumnSpec] | None = None) -> Table:
    """Creates, adopts or alters the table, and opens it. `mapped` are its columns as a delivery has typed them."""
    planner = txn.planner(spec)
    columns = planner.declared_columns() if mapped is None else mapped
    schema = planner.schema(columns, txn.stamp.time, spec.name in txn.reloading)
    for change in () if spec.target else schema.changes:
        txn.warehouse.alter(change)
        txn.ddl.append(str(change))
    table = txn.open(planner, columns, schema)
    if planner.exists and planner.old:
        _migrate_rows(txn, table, planner.old)
    elif planner.exists:
        adopt(table)
    if not spec.target and (table.created or not planner.old):
        txn.indexes += _lookups(table)
    return table


def _migrate_rows(txn: LoadTransaction, table: Table, old: StoredLayout) -> None:
    if table.schema.changes and txn.journal(table.name).exists:
        txn.journal(table.name).follow_table()
    if table.layout.versioned and not old.versioned:
        start_versions(table)
        table.undo_floor = txn.stamp.load_id - 1
    if table.has_surrogate and not old.surrogate:
        adopt_keys(table)
    if (set(table.layout.tracked) - set(old.tracked)) & set(old.types):
        rebuild_history(txn, table)
        table.undo_floor = txn.stamp.load_id if txn.journal(table.name).exists else txn.stamp.load_id - 1


def _lookups(table: Table) -> list[CreateIndex]:
    """Lists the columns by which loads will look rows up."""
    lookups = [table.layout.key] if table.spec.load == "merge" else []
    lookups += [[KEY]] if table.has_surrogate else []
    lookups += [[field] for field, column in table.columns.items() if column.as_of]
    return [CreateIndex(table.name, tuple(table.schema.names[f] for f in fields)) for fields in lookups]
