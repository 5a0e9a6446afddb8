"""The `load` job for Celery, with a step for each group of tables so that several workers can share a run.

    start --> one step for each group, after the groups that it needs --> finish

`start` selects the tables and calls the `before` hook; groups that have none of them are skipped. A held table fails
no step but `finish`, which first calls the other hooks.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import dagster as dg
from pydantic import TypeAdapter
from redis import Redis

from metaflow_dagster.errors import MetaflowError
from metaflow_dagster.home import scheduling
from metaflow_dagster.home.runs import call_closing_hooks, calling_failure_hooks, with_failures
from metaflow_dagster.home.scheduling import Group
from metaflow_dagster.loading.results import RunResult, TableResult
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.settings import read_settings
from metaflow_dagster.orchestration.jobs import LOAD_CONFIG, LOAD_DESCRIPTION, home_of
from metaflow_dagster.orchestration.names import DagsterNames, identifier
from metaflow_dagster.orchestration.runs import OpRun, op_run

_EXPIRY_SECONDS = 7 * 24 * 3600  # for so long, a failed run can be re-executed from its failure


@dataclass(frozen=True)
class StepOutput:
    """What one step hands to the next: the tables to load, or how their load went."""

    tables: list[str]
    params: dict[str, str]
    started: float
    search_failures: dict[str, str] = field(default_factory=dict)
    result: RunResult | None = None


class _BrokerIOManager(dg.IOManager):
    """Passes each `StepOutput` on through Redis, since the workers may share no disk."""

    def __init__(self, home: Path) -> None:
        self._redis, self._json = Redis.from_url(read_settings(home).broker or ""), TypeAdapter(StepOutput)

    def handle_output(self, context: dg.OutputContext, obj: StepOutput) -> None:
        self._redis.set("/".join(["mfd", *context.get_identifier()]), self._json.dump_json(obj), ex=_EXPIRY_SECONDS)

    def load_input(self, context: dg.InputContext) -> StepOutput:
        stored = self._redis.get("/".join(["mfd", *context.get_identifier()]))
        if not isinstance(stored, bytes):
            raise dg.Failure("The broker no longer has the earlier steps' results. Re-execute all steps.")
        return self._json.validate_json(stored)


def resources(home: Path, names: DagsterNames) -> dict[str, object]:
    return {names.namespaced("steps"): dg.IOManagerDefinition(lambda _: _BrokerIOManager(home))}


def load_job(catalog: Catalog, executor: dg.ExecutorDefinition, names: DagsterNames) -> dg.JobDefinition:
    groups = scheduling.groups(catalog)
    start = _start_op(list(groups), names)

    @dg.job(
        name=names.prefixed("load"),
        description=LOAD_DESCRIPTION,
        executor_def=executor,
        run_tags={names.job_tag: "load"},
        config=dg.ConfigMapping(lambda given: {"ops": {start.name: {"config": given}}}, LOAD_CONFIG),
    )
    def job() -> None:
        whole, *parts = start() if groups else [start()]
        done: dict[Group, object] = {}
        for (group, earlier), part in zip(groups.items(), parts, strict=True):
            # A step is skipped if all in `after` were, so `whole` is always among them.
            done[group] = _group_op(group, names)(part, after=[whole, *(done[other] for other in earlier)])
        _finish_op(names)([whole, *done.values()])

    return job


def _start_op(groups: list[Group], names: DagsterNames) -> dg.OpDefinition:
    outputs = {"all": dg.Out(StepOutput, io_manager_key=names.namespaced("steps"))}
    outputs |= {
        identifier(group[0]): dg.Out(StepOutput, is_required=False, io_manager_key=names.namespaced("steps"))
        for group in groups
    }

    @dg.op(
        name=names.namespaced("load"),
        config_schema=LOAD_CONFIG,
        out=outputs,
        required_resource_keys={names.namespaced("repository")},
    )
    def start(context: dg.OpExecutionContext) -> Iterator[dg.Output[StepOutput]]:
        """Selects the tables, and calls the `before` hook."""
        with op_run(context, home_of(context, names), names) as run:
            _, tables, search_failures = run.select(context.op_config["select"])
            with calling_failure_hooks(hooks := run.home.hooks()):
                hooks.before(tables)
        whole = StepOutput(tables, context.op_config["params"], time.time(), search_failures)
        yield dg.Output(whole, "all")
        for group in groups:
            if selected := [name for name in tables if name in group]:
                yield dg.Output(StepOutput(selected, whole.params, whole.started), identifier(group[0]))

    return start


def _group_op(group: Group, names: DagsterNames) -> dg.OpDefinition:
    @dg.op(
        name=names.namespaced(f"load_{identifier(group[0])}"),
        description=f"Loads {', '.join(group)}.",
        ins={"work": dg.In(StepOutput), "after": dg.In(dg.Nothing)},
        out=dg.Out(StepOutput, io_manager_key=names.namespaced("steps")),
        required_resource_keys={names.namespaced("repository")},
    )
    def load_group(context: dg.OpExecutionContext, work: StepOutput) -> StepOutput:
        with op_run(context, home_of(context, names), names) as run, calling_failure_hooks(run.home.hooks()):
            return replace(work, result=_load(run, work.tables, work.params))

    return load_group


def _finish_op(names: DagsterNames) -> dg.OpDefinition:
    @dg.op(
        name=names.namespaced("finish"), out=dg.Out(dg.Nothing), required_resource_keys={names.namespaced("repository")}
    )
    def finish(context: dg.OpExecutionContext, steps: list[StepOutput]) -> None:
        """Loads the tables that had no step, such as new ones of a `schema.*` row, and calls the closing hooks."""
        (whole,) = (step for step in steps if not step.result)
        results = [step.result for step in steps if step.result]
        with op_run(context, home_of(context, names), names) as run:
            with calling_failure_hooks(hooks := run.home.hooks()):
                done = {table.table for result in results for table in result.tables}
                if left := [name for name in whole.tables if name not in done]:
                    results.append(_load(run, left, whole.params))
                catalog = run.home.catalog()
                run.report(catalog, scheduling.tables_touched(catalog, whole.tables))
            tables = tuple(table for result in results for table in result.tables)
            result = RunResult(tables, max((each.batches for each in results), default=0), time.time() - whole.started)
            run.finish(catalog, call_closing_hooks(hooks, with_failures(result, whole.search_failures)))

    return finish


def _load(run: OpRun, tables: list[str], params: dict[str, str]) -> RunResult:
    """Loads and reports the tables. The result has no rows of data, which have no place in the broker."""
    catalog = run.home.catalog()
    try:
        result = run.load(catalog, tables, params)
    except MetaflowError as error:
        return RunResult(tuple(TableResult(name, failure=str(error)) for name in tables), 0, 0)
    run.report(catalog, tables, result)
    brief = (replace(table, loads=tuple(replace(each, examples=()) for each in table.loads)) for table in result.tables)
    return replace(result, tables=tuple(brief))
