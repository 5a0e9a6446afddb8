"""The executor of table steps: where they run, and what happens once around them."""

from collections.abc import Iterator
from pathlib import Path

import dagster as dg
from dagster._core.execution.context.system import PlanOrchestrationContext
from dagster._core.execution.plan.plan import ExecutionPlan
from dagster._core.execution.retries import RetryMode
from dagster._core.executor.in_process import InProcessExecutor
from dagster._core.executor.multiprocess import MultiprocessExecutor

from metaflow_dagster.home import Home
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.settings import Settings
from metaflow_dagster.orchestration.batches import Batches, problems
from metaflow_dagster.orchestration.lifecycle import conducting
from metaflow_dagster.orchestration.names import Names
from metaflow_dagster.orchestration.runs import Run

_RETRIES = RetryMode.ENABLED


def table_executor(home: Path, catalog: Catalog, names: Names) -> dg.ExecutorDefinition:
    """It has no configuration, so that the broker's address cannot land in a run's."""

    @dg.executor(name=names.own("executor"))
    def executor(context: dg.InitExecutorContext) -> dg.Executor:
        return _Conductor(_place_for_steps(catalog.settings, context), Home(home), catalog, names)

    return executor


def _place_for_steps(settings: Settings, context: dg.InitExecutorContext) -> dg.Executor:
    if settings.executor == "celery":
        from metaflow_dagster.orchestration.celery_steps import WatchedCeleryExecutor

        return WatchedCeleryExecutor(settings, context.instance)
    if not settings.on_postgresql or settings.parallel == 1 or len(context.job.get_definition().nodes) == 1:
        return InProcessExecutor(_RETRIES)
    return MultiprocessExecutor(_RETRIES, max_concurrent=settings.parallel)


class _Conductor(dg.Executor):
    """Runs the steps, then as many more batches as their tables need, with the hooks around it all."""

    def __init__(self, steps: dg.Executor, home: Home, catalog: Catalog, names: Names) -> None:
        self._steps, self._home, self._catalog, self._names = steps, home, catalog, names

    @property
    def retries(self) -> RetryMode:
        return self._steps.retries

    def __getattr__(self, name: str) -> object:
        """Celery's loop asks the run's executor for its settings."""
        return getattr(self._steps, name)

    def execute(
        self, plan_context: PlanOrchestrationContext, execution_plan: ExecutionPlan
    ) -> Iterator[dg.DagsterEvent]:
        run = Run(plan_context.instance, plan_context.dagster_run, self._names)
        planned = set(execution_plan.step_keys_to_execute)
        tables = [name for name in self._catalog.tables if self._names.step(name) in planned]
        events = self._steps.execute(plan_context, execution_plan)
        yield from events if run.is_led or not tables else self._lead(run, plan_context, tables, events)

    def _lead(
        self, run: Run, context: PlanOrchestrationContext, tables: list[str], events: Iterator[dg.DagsterEvent]
    ) -> Iterator[dg.DagsterEvent]:
        batches = Batches(run, self._catalog, tables, run.params, run.read_after)
        with conducting(run, self._home, tables, batches.result):
            yield from events
            first = run.results()
            batches.finish(batches.take_in(tables, first))
        context.log.info(batches.summary())
        if warning := batches.warning():
            context.log.warning(warning)
        if all(result.ok for result in first) and not batches.result().ok:
            raise dg.Failure(problems(batches.result()))
