"""`mfd check`: runs checks.csv on what is stored."""

from collections.abc import Sequence
from dataclasses import replace

from metaflow_dagster.loading.checks import TableChecks, as_recorded
from metaflow_dagster.loading.loader import Loader
from metaflow_dagster.loading.results import Checked, CheckResult
from metaflow_dagster.metadata.specs import TableSpec


def check(loader: Loader, tables: Sequence[TableSpec], record: bool) -> Checked:
    results: list[CheckResult] = []
    for spec in (spec for spec in tables if loader.catalog.checks(spec.name)):
        checks = TableChecks(spec, loader.sources)
        results += _check_and_record(loader, checks) if record and loader.ledger.exists else checks.of_stored_rows()
    return Checked(tuple(results))


def _check_and_record(loader: Loader, checks: TableChecks) -> list[CheckResult]:
    """Runs a table's checks, and records the results in the ledger.

    It holds the table's lock, so that the results cannot be recorded after those of a later load.
    """
    name = checks.spec.name
    with loader.locked([name]):
        results = checks.of_stored_rows()
        if loader.ledger.history(name).last:
            with loader.ledger.transaction():
                txn = loader.transaction_for(checks.spec)
                kept = as_recorded(checks.with_earlier_accepts(results))
                txn.finish(replace(txn.event(name, "altered"), checks=kept))
    return results
