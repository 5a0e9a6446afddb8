# mypy: allow-untyped-calls, disable-error-code="import-untyped"
"""Dagster's Celery executor and its workers, set up from settings.toml."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from threading import Thread
from typing import Any

import dagster as dg
import dagster_celery
from celery import Celery, signals, states
from dagster_celery.executor import CeleryExecutor
from dagster_celery.make_app import make_app
from dagster_celery.tasks import create_task
from kombu.exceptions import OperationalError
from redis import RedisError

from metaflow_dagster.errors import Unavailable, UsageError
from metaflow_dagster.metadata.secrets import redact
from metaflow_dagster.metadata.settings import Settings
from metaflow_dagster.orchestration.names import DagsterNames

_LOST_SECONDS = 20
_POLL_SECONDS = 3
_MOST_WORKERS_LOST = 3  # by one step, which may be what kills them
_CELERY = {
    "task_track_started": True,  # so that a run knows which worker has its step
    "worker_disable_prefetch": True,  # a worker that dies takes no step with it but those it has started
    "worker_max_tasks_per_child": 1,  # every step reads the seeds afresh, and gives its memory back
    "broker_connection_retry_on_startup": True,
    "broker_transport_options": {"visibility_timeout": 60, "max_retries": 3},
}


def celery_executor(settings: Settings, names: DagsterNames) -> dg.ExecutorDefinition:
    """Wraps dagster-celery's executor. It takes no run configuration, so the broker's address is never in one."""

    @dg.executor(name=names.namespaced("celery"), requirements=dg.multiple_process_executor_requirements())
    def executor(context: dg.InitExecutorContext) -> dg.Executor:
        if "postgres" not in context.instance.info_str().lower():
            raise UsageError(
                "Celery workers need a Dagster instance on PostgreSQL, and this one is not. Start Dagster with "
                "`mfd ui`, or with `python -m metaflow_dagster.orchestration dagster ...`."
            )
        _require_broker(settings)
        _start_watching_steps(settings.broker)
        config = {**_app_arguments(settings.broker), "retries": {"enabled": {}}}
        create = dagster_celery.celery_executor.executor_creation_fn
        assert create
        return create(dg.InitExecutorContext(context.job, context.executor_def, config, context.instance))

    return executor


def run_worker(settings: Settings, arguments: Sequence[str]) -> None:
    app = _app(settings.broker)
    create_task(app)
    app.worker_main(["worker", *arguments])


def _app_arguments(broker: str | None) -> dict[str, Any]:
    """Configures Celery. Redis is the broker, and also keeps each step's events until the run has fetched them."""
    return {"broker": broker, "backend": broker, "config_source": _CELERY}


def _app(broker: str | None) -> Celery:
    return make_app(CeleryExecutor.for_cli(**_app_arguments(broker)).app_args())


def _require_broker(settings: Settings) -> None:
    try:
        with _app(settings.broker).connection() as connection:
            connection.ensure_connection(max_retries=1)
    except (OperationalError, RedisError) as error:
        raise Unavailable(f"The broker in settings.toml failed: {redact(str(error), settings)}") from None


@dataclass
class _Step:
    """A Celery task that this process has sent."""

    task: str
    arguments: dict[str, Any]
    last_seen: float = field(default_factory=time.monotonic)
    workers_lost: int = 0


@cache
def _start_watching_steps(broker: str | None) -> None:
    """Starts a thread that sends a step again if its worker is lost. The executor alone would wait for ever."""
    app, steps = _app(broker), dict[str, _Step]()

    def note(headers: dict[str, Any], body: Sequence[Any], **_: object) -> None:
        steps.setdefault(headers["id"], _Step(headers["task"], body[1]))

    def watch() -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            with suppress(OperationalError, RedisError):  # the run itself reports a broker that is down
                _resend_lost_steps(app, steps)

    signals.after_task_publish.connect(note, weak=False)
    Thread(target=watch, daemon=True).start()


def _resend_lost_steps(app: Celery, steps: dict[str, _Step]) -> None:
    """Sends again each started step that its worker no longer reports.

    A worker that was only slow does no harm: the tables' locks and the ledger make a second load a no-op.
    """
    for task_id, step in list(steps.items()):
        meta = app.backend.get_task_meta(task_id, cache=False)
        if meta["status"] in states.READY_STATES:
            del steps[task_id]
        elif meta["status"] != states.STARTED or _has_task(app, meta["result"]["hostname"], task_id):
            step.last_seen = time.monotonic()
        elif time.monotonic() - step.last_seen > _LOST_SECONDS:
            step.workers_lost += 1
            if step.workers_lost == _MOST_WORKERS_LOST:
                app.backend.mark_as_failure(task_id, RuntimeError(f"{step.workers_lost} workers died on this step."))
            else:
                app.backend.store_result(task_id, None, states.PENDING)
                app.send_task(step.task, kwargs=step.arguments, task_id=task_id)


def _has_task(app: Celery, worker: str, task_id: str) -> bool:
    replies = app.control.inspect([worker], timeout=_POLL_SECONDS).query_task(task_id) or {}
    return task_id in replies.get(worker, {})
