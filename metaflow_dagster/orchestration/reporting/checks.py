"""A table's asset checks, and their results as the ledger has them.

Every table has the check `deliveries`, which lists all that needs a person's attention and what to do about it. Each
row of checks.csv is a further check, which shows the result of its last run.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote, urlencode

import dagster as dg
import yaml

from metaflow_dagster.conform.drift import Drift
from metaflow_dagster.errors import command
from metaflow_dagster.home import markdown
from metaflow_dagster.home.overview import Overview
from metaflow_dagster.ledger.records import Hold, drift_of
from metaflow_dagster.loading.checks import last_results
from metaflow_dagster.loading.results import CheckResult
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.check_rows import CheckSpec
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.orchestration import dagster_internals
from metaflow_dagster.orchestration.names import DagsterNames, identifier
from metaflow_dagster.sources import misfits

DELIVERIES_CHECK = "deliveries"
_MOST_FINDINGS = 20

_DRIFT_ADVICE = {
    "added": "It is loaded.",
    "missing": "If the table maps it, new rows have NULL there. Ask the source whether it is gone for good.",
    "renamed": "The seeds find it under its new name, or do not map it.",
    "moved": "Columns that are mapped by name load as before. Check any that columns.csv maps by position.",
    "retyped": "Its values are converted to the table's type, and one that does not fit makes a bad row.",
}


@dataclass(frozen=True)
class Finding:
    """One thing that makes a check fail or warn."""

    headline: str
    detail: str  # what happened, and what to do
    is_error: bool = False
    links: Mapping[str, str] = field(default_factory=dict)  # to the jobs that would settle it, by label


def check_specs(table: TableSpec, catalog: Catalog, names: DagsterNames) -> list[dg.AssetCheckSpec]:
    """Declares the table's checks: `deliveries`, and those of checks.csv."""
    description = (
        "Fails for a table that is held, failed or stale. Warns of one that waits or needs a reload, "
        "and of drift, rejected rows and files that do not fit its path."
    )
    deliveries = dg.AssetCheckSpec(DELIVERIES_CHECK, asset=names.table_key(table.name), description=description)
    return [deliveries, *_seed_check_specs(table.name, catalog, names)]


def evaluations(table: Overview, names: DagsterNames) -> list[dg.AssetCheckEvaluation]:
    """Gives the result of each of `check_specs`."""
    findings = [
        *_status_findings(table, names),
        *_file_findings(table),
        *_column_findings(table),
        *_recent_load_findings(table),
    ]
    return [
        evaluation(names.table_key(table.spec.name), DELIVERIES_CHECK, findings),
        *_seed_check_evaluations(table, names),
    ]


def evaluation(asset: dg.AssetKey, check: str, findings: list[Finding]) -> dg.AssetCheckEvaluation:
    """Builds a check's result, which passes if there are no findings.

    Each finding is an entry of the metadata: plain text since it may quote data, and on one line since the UI shows no
    line breaks.
    """
    shown = findings[:_MOST_FINDINGS]
    metadata: dict[str, Any] = {finding.headline: " · ".join(finding.detail.splitlines()) for finding in shown}
    if len(shown) < len(findings):
        metadata["More"] = f"{len(findings) - len(shown):,} findings are not shown. Each partition has its own."
    metadata |= {label: dg.MetadataValue.url(address) for each in shown for label, address in each.links.items()}
    return dg.AssetCheckEvaluation(
        asset_key=asset,
        check_name=check,
        passed=not findings,
        severity=dg.AssetCheckSeverity.ERROR if any(each.is_error for each in findings) else dg.AssetCheckSeverity.WARN,
        description=_summary(findings),
        metadata=metadata,
    )


def is_shown(
    new: dg.AssetCheckEvaluation, instance: dg.DagsterInstance, materialized: dg.EventLogEntry | None = None
) -> bool:
    """Whether the UI already shows this result."""
    old = dagster_internals.last_evaluation(instance, dg.AssetCheckKey(new.asset_key, new.check_name), materialized)
    return old is not None and (old.passed, old.description, old.metadata) == (
        new.passed,
        new.description,
        new.metadata,
    )


def jobs_for_hold(hold: Hold) -> tuple[str, ...]:
    """Lists the jobs that can clear a hold. Each is a command too."""
    if hold.is_of_table:
        return ()
    return ("accept", "skip") if hold.guard else ("skip",)


def _summary(findings: list[Finding]) -> str:
    """Joins the headlines. The UI reads it as Markdown, so one with a source's odd table name is quoted as code."""
    summary = ". ".join(dict.fromkeys(finding.headline.partition(": ")[0] for finding in findings)) or "All is well"
    return summary if re.fullmatch(r"[\w .]+", summary) else markdown.code(summary)


def _status_findings(table: Overview, names: DagsterNames) -> Iterator[Finding]:
    status, links = table.status, _link_to_reload(table, names)
    if status.state == "held" and status.hold and not status.hold.is_of_table:
        advice = "Once the delivery or the seeds are mended, it is tried again."
        if status.remedy not in status.reason and status.remedy != command("run", status.table):
            advice += f"\nNext: `{status.remedy}`"
        links |= {f"To {job} it": _launchpad(job, {"table": status.table}, names) for job in jobs_for_hold(status.hold)}
        yield Finding("Held", f"{status.reason}\n{advice}", True, links)
    elif status.state == "waiting":
        yield Finding(f"Waits for {status.waits_for}", "That table is held or failed. This one goes on once it does.")
    elif status.state in ("held", "failed", "stale", "needs reload"):
        advice = f"\nNext: `{status.remedy}`" if status.remedy else ""
        yield Finding(status.state.capitalize(), status.reason + advice, status.state != "needs reload", links)


def _file_findings(table: Overview) -> Iterator[Finding]:
    if table.status.misfits:
        yield Finding("A file does not fit the path", misfits.explain(table.spec.name, table.status.misfits))


def _column_findings(table: Overview) -> Iterator[Finding]:
    for column in table.left_out if table.spec.on_drift != "ignore" else ():
        yield Finding(
            f"Column left out: {column}",
            f"The source has a new column '{column}', and {table.spec.name} is loaded without it. To load it, add it "
            "to columns.csv, or set on_drift to 'add' in tables.csv. To go on without it, set on_drift to 'ignore'.",
        )


def _recent_load_findings(table: Overview) -> Iterator[Finding]:
    for label, load in reversed(table.recent.items()):
        if rejected := load.counts.rejected:
            yield Finding(
                f"Rows rejected: {label}",
                f"{rejected:,} of its {load.counts.read:,} rows went to quarantine, and the others are loaded. "
                f"`{command('rejects', table.spec.name)}` says why. Mend them at the source, and deliver them again.",
            )
        if drift := [change for change in drift_of(load.drift) if _is_worth_reporting(change, table)]:
            told = (f"The {change}. {_DRIFT_ADVICE[change.kind]}" for change in drift[:_MOST_FINDINGS])
            yield Finding(f"Columns changed: {label}", " ".join(told))


def _is_worth_reporting(change: Drift, table: Overview) -> bool:
    """Whether drift needs a finding. A column that is left out has its own, and one that came and went needs none."""
    last = table.history.last
    in_source = {name for name, *_ in (last and last.schema) or ()}
    return change.column not in table.left_out and (change.kind != "added" or change.column in in_source)


def _link_to_reload(table: Overview, names: DagsterNames) -> dict[str, str]:
    """Gives the link that does what the status advises, if that is a reload. It may be another table's."""
    remedy = table.status.remedy
    for name in table.loader.catalog.tables if remedy.startswith(command("reload")) else ():
        if found := re.fullmatch(rf"{re.escape(command('reload', name))}(?: --from (\S+))?", remedy):
            config = {"select": [name], **({"from": found[1]} if found[1] else {})}
            return {f"To reload {'it' if name == table.spec.name else name}": _launchpad("reload", config, names)}
    return {}


def _launchpad(job: str, config: Mapping[str, object], names: DagsterNames) -> str:
    """Gives the address of the job's launchpad, filled in."""
    query = urlencode({"config": yaml.safe_dump(config).strip()}, quote_via=quote)
    return f"/guess/{names.prefixed(job)}/playground/setup?{query}"


def _seed_check_specs(table: str, catalog: Catalog, names: DagsterNames) -> list[dg.AssetCheckSpec]:
    return [
        dg.AssetCheckSpec(
            _seed_check_name(check),
            asset=names.table_key(table),
            description=check.description or markdown.code(check.sql),
        )
        for check in catalog.checks(table)
    ]


def _seed_check_evaluations(table: Overview, names: DagsterNames) -> list[dg.AssetCheckEvaluation]:
    """Gives the result of each check of checks.csv, or none at all before the table's first delivery."""
    name, checks = table.spec.name, table.loader.catalog.checks(table.spec.name)
    results = {result.check: result for result in last_results(table.loader.ledger, name, checks)}
    return [
        evaluation(names.table_key(name), _seed_check_name(check), _seed_check_findings(results.get(check.name)))
        for check in checks
        if check.name in results or table.history.settled
    ]


def _seed_check_name(check: CheckSpec) -> str:
    """Names a check of checks.csv in Dagster. One that is called `deliveries` gets a suffix, as an odd name does."""
    return identifier(f"{DELIVERIES_CHECK} " if check.name == DELIVERIES_CHECK else check.name)


def _seed_check_findings(result: CheckResult | None) -> list[Finding]:
    if result is None:
        return [Finding("Not run yet", "It runs with the table's next load. To run it now, execute the check.")]
    if result.outcome == "passed":
        return []
    headline = {"failed": "Failed", "accepted": "Failed but accepted"}.get(result.outcome, "Cannot be run")
    remedy = command("check", result.table)
    details = f"If it holds a delivery, the check `{DELIVERIES_CHECK}` has the details. If not, `{remedy}` shows them."
    return [Finding(headline, f"The check's last result: {result.summary} {details}", is_error=not result.ok)]
