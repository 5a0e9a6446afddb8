# mypy: allow-untyped-calls, disable-error-code="import-untyped"
"""Dagster's Celery executor, with a watch for lost workers: by itself it waits for their steps for ever."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import dagster as dg
from billiard.exceptions import WorkerLostError
from celery import Celery, signals, states
from dagster._core.execution.context.system import PlanOrchestrationContext
from dagster._core.execution.plan.plan import ExecutionPlan
from dagster._core.execution.retries import RetryMode
from dagster_celery.make_app import make_app
from kombu.exceptions import OperationalError
from redis import RedisError

from metaflow_dagster.errors import Unavailable, UsageError
from metaflow_dagster.metadata.secrets import redact
from metaflow_dagster.metadata.settings import Settings
from metaflow_dagster.orchestration.celery_app import celery_executor

LOST_SECONDS = 20
_ASK_SECONDS = 3


class WatchedCeleryExecutor(dg.Executor):
    def __init__(self, settings: Settings, instance: dg.DagsterInstance) -> None:
        if "postgres" not in instance.info_str().lower():
            raise UsageError(
                "Celery workers need a Dagster instance on PostgreSQL, and this one is not. Start Dagster with "
                "`mfd ui`, or with `python -m metaflow_dagster.orchestration dagster ...`."
            )
        self._settings = settings
        self._celery = celery_executor(settings)
        self.app_args = self._celery.app_args

    @property
    def retries(self) -> RetryMode:
        return RetryMode.ENABLED

    def execute(
        self, plan_context: PlanOrchestrationContext, execution_plan: ExecutionPlan
    ) -> Iterator[dg.DagsterEvent]:
        app = make_app(self.app_args())
        try:
            if not app.control.ping(timeout=_ASK_SECONDS, limit=1):
                plan_context.log.warning("No Celery worker answers. The steps wait until one is started.")
            with _watching(app):
                yield from self._celery.execute(plan_context, execution_plan)
        except (OperationalError, RedisError) as error:
            raise Unavailable(f"The broker in settings.toml failed: {redact(str(error), self._settings)}") from None


@contextmanager
def _watching(app: Celery) -> Iterator[None]:
    alive: dict[str, float] = {}  # task to when it was last known not to be lost
    stop = threading.Event()

    def note(headers: dict[str, Any], **_: object) -> None:
        alive[headers["id"]] = time.monotonic()

    def watch() -> None:
        while not stop.wait(_ASK_SECONDS):
            with suppress(OperationalError, RedisError):  # the run itself reports a broker that is down
                _fail_lost_tasks(app, alive)

    signals.after_task_publish.connect(note)
    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        stop.set()
        signals.after_task_publish.disconnect(note)


def _fail_lost_tasks(app: Celery, alive: dict[str, float]) -> None:
    """A worker that was only slow does no harm: the table's lock and its ledger make a second load a no-op."""
    for task in list(alive):
        meta = app.backend.get_task_meta(task, cache=False)
        if meta["status"] in states.READY_STATES:
            del alive[task]
        elif meta["status"] != states.STARTED or _has_task(app, meta["result"]["hostname"], task):
            alive[task] = time.monotonic()
        elif time.monotonic() - alive[task] > LOST_SECONDS:
            reason = f"The worker {meta['result']['hostname']} has not answered for {LOST_SECONDS} s."
            app.backend.mark_as_failure(task, WorkerLostError(reason))


def _has_task(app: Celery, worker: str, task: str) -> bool:
    replies = app.control.inspect([worker], timeout=_ASK_SECONDS).query_task(task) or {}
    return task in replies.get(worker, {})
