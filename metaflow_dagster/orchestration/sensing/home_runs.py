"""Finds the Dagster runs that concern a home, whoever started them: which tables they load, and how they ended."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import dagster as dg

from metaflow_dagster.errors import UsageError
from metaflow_dagster.home import Home
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.orchestration import dagster_internals
from metaflow_dagster.orchestration.names import DagsterNames
from metaflow_dagster.orchestration.runs import has_died, reads_databases
from metaflow_dagster.orchestration.sensing.cursor import Cursor

_Status = dg.DagsterRunStatus
_FINISHED = [_Status.SUCCESS, _Status.FAILURE, _Status.CANCELED]
_UNFINISHED = [_Status.QUEUED, _Status.NOT_STARTED, _Status.STARTING, _Status.STARTED, _Status.CANCELING]
_OVERLAP_SECONDS = 60  # for hosts whose clocks differ
# After these failures the op has had the time to call the hooks.
_FAILURES_AFTER_HOOKS = ("STEP_FAILURE", "UNEXPECTED_TERMINATION")


@dataclass(frozen=True)
class HomeRun:
    """A Dagster run, and which of the home's tables it works on."""

    run: dg.DagsterRun
    tables: list[str]
    started: datetime  # in UTC, without a zone, as in the ledger
    loads: bool  # false for a repair
    reads_databases: bool

    @property
    def crashed(self) -> bool:
        """Whether it ended without calling its closing hooks."""
        return (
            self.loads
            and self.run.is_failure
            and self.run.tags.get("dagster/failure_reason") not in _FAILURES_AFTER_HOOKS
        )


@dataclass(frozen=True)
class HomeRuns:
    instance: dg.DagsterInstance
    home: Home
    catalog: Catalog
    names: DagsterNames

    def unfinished(self) -> list[HomeRun]:
        """Lists the unfinished runs. One whose process has died is marked as failed, and left out."""
        runs = []
        for each in self._find(dg.RunsFilter(statuses=_UNFINISHED)):
            if has_died(self.home, each.run.run_id):
                dagster_internals.fail_run(self.instance, each.run, "The process of this run is gone.")
            else:
                runs.append(each)
        return runs

    def ended(self, cursor: Cursor, now: float) -> tuple[list[HomeRun], set[str]]:
        """Gives the finished runs that are yet to be followed up, oldest first, and the ids of all recent ones."""
        since = cursor.followed_until - _OVERLAP_SECONDS if cursor.followed_until else now
        recent = self._find(dg.RunsFilter(statuses=_FINISHED, updated_after=datetime.fromtimestamp(since, UTC)))
        return [each for each in recent if each.run.run_id not in cursor.followed], {each.run.run_id for each in recent}

    def _find(self, which: dg.RunsFilter) -> list[HomeRun]:
        runs = []
        for record in self.instance.get_run_records(which, ascending=True):
            run, started = record.dagster_run, record.create_timestamp.astimezone(UTC).replace(tzinfo=None)
            job = run.tags.get(self.names.job_tag)
            if job != "harvest" and (tables := self._selected(run.run_config) if job else self._with_steps(run)):
                runs.append(HomeRun(run, tables, started, job in ("load", None), reads_databases(run, self.names)))
        return runs

    def _with_steps(self, run: dg.DagsterRun) -> list[str]:
        """Lists the tables that a run materializes, or has a `merge_op` for."""
        steps = set(run.step_keys_to_execute or ())
        return [name for name in self.catalog.tables if {self.names.step(name), self.names.op(name)} & steps]

    def _selected(self, config: Mapping[str, Any]) -> list[str]:
        """Lists the tables that the run configuration of one of the home's jobs selects."""
        select = [config["table"]] if "table" in config else config.get("select") or []
        try:
            return [table.name for table in self.catalog.select([self.names.selector(str(each)) for each in select])]
        except UsageError:
            return []
