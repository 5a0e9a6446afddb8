"""The one check of every table: drift, rejected rows and staleness."""

from collections.abc import Iterator
from shlex import quote
from typing import Any

import dagster as dg
from dagster._core.storage.asset_check_execution_record import COMPLETED_ASSET_CHECK_EXECUTION_RECORD_STATUSES

from metaflow_dagster.ledger.records import Hold
from metaflow_dagster.loading.results import TableResult
from metaflow_dagster.metadata.specs import TableSpec

NAME = "deliveries"
_MOST_FINDINGS = 100
_HEADER = ("finding", "delivery", "column", "detail")

Finding = tuple[str, str, str, str]


def check_spec(key: dg.AssetKey) -> dg.AssetCheckSpec:
    description = (
        "Warns of drift and rejected rows in the latest deliveries. Fails for a held delivery or a stale table."
    )
    return dg.AssetCheckSpec(NAME, asset=key, description=description)


def verdict(
    table: TableSpec, result: TableResult, key: dg.AssetKey, instance: dg.DagsterInstance
) -> dg.AssetCheckResult:
    """A step that had nothing to load repeats the warnings about the last deliveries, which still stand."""
    if not (result.loads or result.hold or result.stale):
        storage, check = instance.event_log_storage, dg.AssetCheckKey(key, NAME)
        history = storage.get_asset_check_execution_history(
            check, 1, status=COMPLETED_ASSET_CHECK_EXECUTION_RECORD_STATUSES
        )
        last = history[0].evaluation if history else None
        if (
            isinstance(last, dg.AssetCheckEvaluation)
            and not last.passed
            and last.severity == dg.AssetCheckSeverity.WARN
        ):
            return dg.AssetCheckResult(
                passed=False, severity=last.severity, description=last.description, metadata=last.metadata
            )
    return check_result(table, result)


def check_result(table: TableSpec, result: TableResult) -> dg.AssetCheckResult:
    findings = list(_findings(table, result))
    metadata: dict[str, Any] = {"findings": _table(findings)} if findings else {}
    return dg.AssetCheckResult(
        passed=not findings,
        severity=dg.AssetCheckSeverity.ERROR if result.hold or result.stale else dg.AssetCheckSeverity.WARN,
        description=", ".join(dict.fromkeys(finding[0] for finding in findings)).capitalize() or None,
        metadata=metadata | (hold_metadata(result.hold) if result.hold else {}),
    )


def remedy(hold: Hold) -> str:
    if hold.is_of_table:
        return "Fix the cause, and it is tried again."
    accept = f"`mfd accept {quote(hold.table)}` loads it as it is, and " if hold.guard else ""
    return (
        f"Fix the delivery or the seeds, and it is tried again. "
        f"Or else {accept}`mfd skip {quote(hold.table)}` passes it over."
    )


def hold_metadata(hold: Hold) -> dict[str, Any]:
    return {"held delivery": hold.delivery, "reason": hold.reason, "remedy": remedy(hold)}


def _findings(table: TableSpec, result: TableResult) -> Iterator[Finding]:
    if hold := result.hold:
        yield "held", hold.delivery, "", "nothing of it was written"
        yield from ((f"column {drift.kind}", hold.delivery, drift.column, drift.detail) for drift in hold.drift)
    if result.stale:
        yield "stale", "", "", f"no delivery within {table.max_age}"
    for load in result.loads:
        yield from ((f"column {drift.kind}", load.delivery, drift.column, drift.detail) for drift in load.drift)
        if load.counts.rejected:
            yield "rows rejected", load.delivery, "", f"{load.counts.rejected:,}; see mfd rejects {quote(table.name)}"


def _table(findings: list[Finding]) -> dg.TableMetadataValue:
    more = len(findings) - _MOST_FINDINGS
    shown = [*findings[:_MOST_FINDINGS], ("more", "", "", f"{more:,}; see mfd history")] if more > 0 else findings
    return dg.MetadataValue.table(
        [dg.TableRecord(dict(zip(_HEADER, finding, strict=True))) for finding in shown],
        dg.TableSchema([dg.TableColumn(name) for name in _HEADER]),
    )
