"""What the steps, the batches and the sensor of one home tell each other about a run, through Dagster's storage."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cache
from typing import Literal

import dagster as dg
from dagster._core.events import EngineEventData
from pydantic import TypeAdapter

from metaflow_dagster.loading.results import TableResult
from metaflow_dagster.orchestration.materializations import summary
from metaflow_dagster.orchestration.names import Names

# begun: a step has called `before`. conducted: a living process answers for the run. reported: the closing hooks have
# been started. released: that process has let go.
State = Literal["begun", "conducted", "reported", "released"]


def now() -> datetime:
    return datetime.now(UTC).replace(tzinfo=None)


def request_tags(names: Names, read_after: datetime | None, params: Mapping[str, str] | None = None) -> dict[str, str]:
    tags = {names.tag("read_databases"): read_after.isoformat() if read_after else "never"}
    return tags | {names.tag("params"): json.dumps(dict(params))} if params else tags


def leading_tags(names: Names) -> dict[str, str]:
    """Marks a run that the sensor follows up: any but the later batches that such a run starts."""
    return {names.tag("run"): "leading"}


@dataclass(frozen=True)
class Run:
    instance: dg.DagsterInstance
    run: dg.DagsterRun
    names: Names

    @property
    def params(self) -> dict[str, str]:
        return dict(json.loads(self._tag("params") or "{}"))

    @property
    def read_after(self) -> datetime | None:
        """Database sources are read unless they have been since this time. A run started by hand reads them."""
        value = self._tag("read_databases")
        return now() if value is None else None if value == "never" else datetime.fromisoformat(value)

    @property
    def is_led(self) -> bool:
        """Whether another run started this one. A re-execution inherits the tag, but stands alone."""
        return self.names.own("led_by") in self.run.tags and self.run.parent_run_id is None

    def batch_tags(self) -> dict[str, str]:
        return {self.names.own("led_by"): self.run.run_id}

    def later_batches(self) -> list[dg.DagsterRun]:
        runs = self.instance.get_runs(dg.RunsFilter(tags=self.batch_tags()), ascending=True)
        return [run for run in runs if run.parent_run_id is None]

    def state(self) -> str | None:
        """Read afresh. The tag names its run, because a re-execution inherits it."""
        stored = self.instance.get_run_by_id(self.run.run_id) or self.run
        state, _, run_id = stored.tags.get(self.names.tag("state"), "").partition(" ")
        return state if run_id == self.run.run_id[:8] else None

    def is_reported(self) -> bool:
        return self.state() in ("reported", "released")

    def set_state(self, state: State) -> None:
        tags = {self.names.tag("state"): f"{state} {self.run.run_id[:8]}", **leading_tags(self.names)}
        self.instance.add_run_tags(self.run.run_id, tags)

    def record(self, result: TableResult, step: str) -> None:
        """Logs a step's result as a sentence, and as data for a process that may be on another host."""
        brief = replace(result, columns={}, loads=tuple(replace(load, examples=()) for load in result.loads))
        data = EngineEventData({self._label: dg.MetadataValue.json(_results().dump_python(brief, mode="json"))})
        self.instance.report_engine_event(summary(result), self.run, data, step_key=step)

    def results(self, run_id: str | None = None) -> list[TableResult]:
        """What the steps of this run, or of one of its later batches, have recorded."""
        entries = self.instance.all_logs(run_id or self.run.run_id, of_type=dg.DagsterEventType.ENGINE_EVENT)
        found = (entry.get_dagster_event().engine_event_data.metadata.get(self._label) for entry in entries)
        return [_results().validate_python(value.value) for value in found if value]

    @property
    def _label(self) -> str:
        return self.names.own("result")

    def _tag(self, name: str) -> str | None:
        return self.run.tags.get(self.names.tag(name))


def combined(results: Iterable[TableResult]) -> dict[str, TableResult]:
    """Each table's last result, with the loads of all its batches."""
    latest: dict[str, TableResult] = {}
    for result in results:
        earlier = latest[result.table].loads if result.table in latest else ()
        latest[result.table] = replace(result, loads=earlier + result.loads)
    return latest


@cache
def _results() -> TypeAdapter[TableResult]:
    return TypeAdapter(TableResult)
