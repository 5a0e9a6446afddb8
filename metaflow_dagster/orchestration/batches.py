"""Runs batches, each a run of the partitioned job, until nothing is left that can load."""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import dagster as dg
from dagster._core.storage.tags import PARTITION_NAME_TAG

from metaflow_dagster.loading.results import RunResult, TableResult
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.relatives import followers, reach
from metaflow_dagster.orchestration.checks import remedy
from metaflow_dagster.orchestration.materializations import summary
from metaflow_dagster.orchestration.partitions import open_key
from metaflow_dagster.orchestration.runs import Run, combined, request_tags

JOB = "load_batch"
_MOST_IDLE_CRASHES = 2
NEVER_RAN = "Its step did not finish. The log of its batch says why."


def blocked(catalog: Catalog, results: Iterable[TableResult]) -> dict[str, str]:
    """The tables that wait for a held or failed one, and for which. An earlier stage orders, and blocks nothing."""
    causes = {result.table: result.waits_for or result.table for result in results if not result.ok}
    for name in catalog.tables:
        if cause := next((causes[source] for source in catalog.upstream(name) if source in causes), None):
            causes.setdefault(name, cause)
    return causes


def outcome(catalog: Catalog, tables: Sequence[str], results: Iterable[TableResult]) -> tuple[TableResult, ...]:
    """A result for each of `tables`, also for those whose steps Dagster skipped."""
    latest = combined(results)
    causes = blocked(catalog, latest.values())
    return tuple(
        latest.get(name) or TableResult(name, waits_for=causes.get(name), failure=None if name in causes else NEVER_RAN)
        for name in tables
    )


def problems(result: RunResult) -> str:
    return "\n".join(
        f"{table.table} is held: {table.hold.reason}\n{remedy(table.hold)}"
        if table.hold
        else f"{table.table} failed: {table.failure}"
        if table.failure
        else f"{table.table} waits for {table.waits_for}."
        for table in result.tables
        if not table.ok
    )


@dataclass
class Batches:
    """The batches of one leading run. A step that fails stops its dependents, and the next batch takes the rest."""

    leader: Run
    catalog: Catalog
    tables: Sequence[str]
    params: Mapping[str, str]
    read_after: datetime | None
    unsearched: Mapping[str, str] = field(default_factory=dict)  # by wildcard, why its tables are not known
    _results: list[TableResult] = field(default_factory=list)
    _count: int = 0
    _idle: int = 0
    _started: float = field(default_factory=time.monotonic)

    def finish(self, todo: Sequence[str]) -> None:
        while todo:
            todo = self.take_in(todo, self.leader.results(self._execute(todo)))

    def take_in(self, tried: Sequence[str], results: Sequence[TableResult]) -> list[str]:
        """Notes one batch's results, and gives the tables for the next."""
        self._count += 1
        self._results += results
        latest = combined(self._results)
        stopped = blocked(self.catalog, latest.values())
        missed = set(tried) - {result.table for result in results} - set(stopped)
        loaded = any(result.loads for result in results)
        self._idle = 0 if loaded or any(not result.ok for result in results) else self._idle + 1
        if self._idle > _MOST_IDLE_CRASHES or not (loaded or missed):
            self._results += [TableResult(name, failure=NEVER_RAN) for name in missed]
            return []
        pending = {name for name, result in latest.items() if result.pending}
        wanted = set(reach(pending | missed, lambda name: followers(self.catalog, name)))
        return [name for name in self.tables if name in wanted and name not in stopped]

    def result(self) -> RunResult:
        tables = outcome(self.catalog, self.tables, self._results)
        tables += tuple(TableResult(name, failure=reason) for name, reason in self.unsearched.items())
        return RunResult(tables, self._count, time.monotonic() - self._started)

    def summary(self) -> str:
        lines = [summary(table) for table in self.result().tables if table.loads or not table.ok]
        return "\n".join(lines) or "Nothing to load."

    def warning(self) -> str | None:
        pending = [f"{table.table} ({table.pending:,})" for table in self.result().tables if table.pending]
        reason = "They wait for a table that is held or was not selected."
        return f"Deliveries are still pending: {', '.join(pending)}. {reason}" if pending else None

    def _execute(self, tables: Sequence[str]) -> str:
        names, instance = self.leader.names, self.leader.instance
        key = open_key(instance, names)
        tags = self.leader.batch_tags() | request_tags(names, self.read_after, self.params)
        # Built anew, since a harvest may have found tables that the leader's definitions lack.
        arguments: Any = str(self.catalog.settings.home), names.prefix, list(tables), key
        job = dg.build_reconstructable_job("metaflow_dagster.orchestration.build", "batch_job", arguments)
        done = dg.execute_job(job, instance, tags=tags | {PARTITION_NAME_TAG: key}, raise_on_error=False)
        return self._unless_interrupted(done.run_id)

    def _unless_interrupted(self, run_id: str) -> str:
        """A batch takes the interrupt that was meant for its leader, as they share a process."""
        batch = self.leader.instance.get_run_by_id(run_id)
        if batch and (
            batch.status == dg.DagsterRunStatus.CANCELED
            or batch.tags.get("dagster/failure_reason") == "UNEXPECTED_TERMINATION"
        ):
            raise dg.DagsterExecutionInterruptedError
        return run_id
