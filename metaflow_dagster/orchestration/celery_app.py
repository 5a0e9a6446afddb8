# mypy: allow-untyped-calls, disable-error-code="import-untyped"
"""The Celery settings that runs and workers share."""

from dagster._core.execution.retries import RetryMode
from dagster_celery.executor import CeleryExecutor

from metaflow_dagster.metadata.settings import Settings

_CELERY = {
    "task_track_started": True,  # so that a run knows which worker has its step
    "worker_disable_prefetch": True,  # a worker that dies takes no step with it but those it has started
    "worker_max_tasks_per_child": 1,  # every step reads the seeds afresh, and gives its memory back
    "broker_connection_retry_on_startup": True,
    "broker_transport_options": {"visibility_timeout": 60, "max_retries": 3},
}


def celery_executor(settings: Settings) -> CeleryExecutor:
    """Redis is the broker, and also keeps each step's events until the run has fetched them."""
    return CeleryExecutor(RetryMode.ENABLED, broker=settings.broker, backend=settings.broker, config_source=_CELERY)
