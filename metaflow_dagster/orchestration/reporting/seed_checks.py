"""An asset check for each row of checks.csv. It shows what the ledger has recorded of the check's last run."""

import dagster as dg

from metaflow_dagster.errors import command
from metaflow_dagster.home import markdown
from metaflow_dagster.home.overview import Overview
from metaflow_dagster.loading.checks import last_results
from metaflow_dagster.loading.results import CheckResult
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.check_rows import CheckSpec
from metaflow_dagster.orchestration.names import Names, identifier
from metaflow_dagster.orchestration.reporting.checks import NAME, Finding, evaluation


def check_specs(table: str, catalog: Catalog, names: Names) -> list[dg.AssetCheckSpec]:
    return [
        dg.AssetCheckSpec(
            _name(check), asset=names.table_key(table), description=check.description or markdown.code(check.sql)
        )
        for check in catalog.checks(table)
    ]


def evaluations(table: Overview, names: Names) -> list[dg.AssetCheckEvaluation]:
    """Gives each check's result, or none at all before the table's first delivery."""
    name, checks = table.spec.name, table.loader.catalog.checks(table.spec.name)
    results = {result.check: result for result in last_results(table.loader.ledger, name, checks)}
    return [
        evaluation(names.table_key(name), _name(check), _findings(results.get(check.name)))
        for check in checks
        if check.name in results or table.history.settled
    ]


def _name(check: CheckSpec) -> str:
    """A check that is named like the one that every table has gets a suffix, as an odd name does."""
    return identifier(f"{NAME} " if check.name == NAME else check.name)


def _findings(result: CheckResult | None) -> list[Finding]:
    if result is None:
        return [Finding("Not run yet", "It runs with the table's next load. To run it now, execute the check.")]
    if result.outcome == "passed":
        return []
    headline = {"failed": "Failed", "accepted": "Failed but accepted"}.get(result.outcome, "Cannot be run")
    remedy = command("check", result.table)
    details = f"If it holds a delivery, the check `{NAME}` has the details. If not, `{remedy}` shows them."
    return [Finding(headline, f"The check's last result: {result.summary} {details}", is_error=not result.ok)]
