"""Takes one dated delivery out of a table's history, however many have loaded since."""

from metaflow_dagster.errors import Refused, UsageError, command, suggestion
from metaflow_dagster.ledger.ledger import Ledger
from metaflow_dagster.ledger.records import Load
from metaflow_dagster.loading.load import writer_for
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.repairs.undo import undo
from metaflow_dagster.sources.origins import origin_files
from metaflow_dagster.tables.migration import migrate, migrate_relatives
from metaflow_dagster.tables.transaction import LoadTransaction


def undo_delivery(catalog: Catalog, ledger: Ledger, spec: TableSpec, name: str) -> Load:
    """Leaves the table as if the delivery had never come, and gives its record. The caller holds the locks."""
    if spec.target:
        raise Refused(f"{spec.name} is written to files, which cannot be undone. Mend the input, or use `mfd reload`.")
    history = ledger.history(spec.name)
    load = _find(ledger, spec, name)
    loads = history.with_corrected(load)
    takers = _takers(catalog, ledger, spec, load)
    for dependent, taken in takers:
        if taken.date == load.date and not catalog.table(dependent).target:
            remedy = command("undo", dependent, "--delivery", taken.delivery)
            raise Refused(f"{dependent} has taken that delivery of {spec.name}. Undo it there first: `{remedy}`.")
    if load is history.last and load.id > history.undo_floor and len(loads) == 1 and not takers:
        return undo(catalog, ledger, spec)
    with ledger.transaction():
        txn = LoadTransaction(catalog, ledger, spec.name)
        migrate_relatives(txn, spec, source=False)
        table = migrate(txn, spec)
        record = txn.event(spec.name, "altered")
        if tally := writer_for(spec).take_out(txn, table, load):
            record.changed, record.undo_floor = tally.changed, record.id
            table.blobs.forget_undo(record.id)
        ledger.clear_quarantine(spec.name, [each.id for each in loads])
        txn.finish(record)
        for each in loads:
            each.outcome = "undone"
        ledger.amend(spec.name, loads)
    return load


def _find(ledger: Ledger, spec: TableSpec, name: str) -> Load:
    """Finds a load by its delivery's name, or by the path of a file that it came from."""
    standing = ledger.history(spec.name).standing
    found = [load for load in standing if name == load.delivery or name in load.files]
    found = found or [load for load in standing if name in _files_of_its_date(ledger, load)]
    if not found:
        names = [each for load in standing for each in (load.delivery, *_files_of_its_date(ledger, load))]
        hint = suggestion(name, names) or (f" Its last is '{standing[-1].delivery}'." if standing else "")
        raise UsageError(f"{spec.name} has no loaded delivery '{name}'.{hint}")
    if not found[-1].dated:
        raise Refused(
            f"{name} has no date, so it cannot be taken out from among the others. "
            f"`{command('undo', spec.name)}` takes back the last load."
        )
    return found[-1]


def _files_of_its_date(ledger: Ledger, load: Load) -> list[str]:
    """Lists the files behind a load. Those that a join only carried over from an earlier date do not count."""
    taken = (ledger.history(name).by_id.get(number) for name, number in load.upstream.items() if " -> " not in name)
    return [path for each in taken if each and each.date == load.date for path in origin_files(ledger, each)]


def _takers(catalog: Catalog, ledger: Ledger, spec: TableSpec, load: Load) -> list[tuple[str, Load]]:
    """Lists the loads of dependents that took this load, each with its table."""
    later = ((name, each) for name in catalog.dependents(spec.name) for each in ledger.history(name).standing)
    return [(name, each) for name, each in later if each.upstream.get(spec.name) == load.id]
