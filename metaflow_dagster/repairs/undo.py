"""Takes back a table's last load."""

from metaflow_dagster.errors import Refused, command
from metaflow_dagster.ledger.ledger import Ledger
from metaflow_dagster.ledger.records import Load
from metaflow_dagster.loading.load import writer_for
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.tables.migration import migrate, migrate_relatives
from metaflow_dagster.tables.transaction import LoadTransaction


def undo(catalog: Catalog, ledger: Ledger, spec: TableSpec) -> Load:
    """Takes back the table's last load, and gives its record. The caller holds the locks."""
    load = _undoable(catalog, ledger, spec)
    with ledger.transaction():
        txn = LoadTransaction(catalog, ledger, spec.name)
        migrate_relatives(txn, spec, source=False)
        table = migrate(txn, spec)
        writer_for(spec).undo(txn, table, load)
        table.blobs.forget_undone(load.id)
        ledger.clear_quarantine(spec.name, [load.id])
        txn.finish()
        load.outcome = "undone"
        ledger.amend(spec.name, [load])
    return load


def _undoable(catalog: Catalog, ledger: Ledger, spec: TableSpec) -> Load:
    """Gives the table's last load, or refuses with the reason why it cannot be undone."""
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
            raise Refused(f"{name} has taken that load of {spec.name}. Undo it there first: `{command('undo', name)}`.")
    return load
