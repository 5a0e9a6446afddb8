# mypy: allow-untyped-calls, disable-error-code="import-untyped"
"""Starts one part of a deployment with the home's instance and secrets, which no file then has to hold.

python -m metaflow_dagster.orchestration {dagster | daemon | webserver | worker} [ARGUMENTS]...
"""

import os
import runpy
import sys

from metaflow_dagster.errors import MetaflowError, UsageError
from metaflow_dagster.home import Home
from metaflow_dagster.metadata.settings import Settings, read_settings
from metaflow_dagster.orchestration.instance import prepare_instance

_MODULES = {"dagster": "dagster", "daemon": "dagster._daemon", "webserver": "dagster_webserver"}


def main(part: str = "", *arguments: str) -> None:
    if part not in (*_MODULES, "worker"):
        raise UsageError(f"Usage: {__doc__.strip().splitlines()[-1]}")
    settings = read_settings(Home().path)
    os.environ.update(prepare_instance(settings))
    if part == "worker":
        _work(settings, arguments)
    else:
        sys.argv[1:] = arguments
        runpy.run_module(_MODULES[part], run_name="__main__", alter_sys=True)


def _work(settings: Settings, arguments: tuple[str, ...]) -> None:
    if settings.executor != "celery":
        raise UsageError('A worker needs `executor = "celery"` in metadata_seeds/settings.toml.')
    from dagster_celery.make_app import make_app
    from dagster_celery.tasks import create_task

    from metaflow_dagster.orchestration.celery_app import celery_executor

    app = make_app(celery_executor(settings).app_args())
    create_task(app)
    app.worker_main(["worker", *arguments])


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except MetaflowError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_code)
