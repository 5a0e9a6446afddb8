"""Starts one part of a deployment with the home's instance and secrets, which no file then has to hold.

python -m metaflow_dagster.orchestration {dagster | daemon | webserver | worker} [ARGUMENTS]...
"""

import os
import sys

from metaflow_dagster.errors import MetaflowError, UsageError
from metaflow_dagster.home import Home
from metaflow_dagster.metadata.settings import Settings, read_settings
from metaflow_dagster.orchestration.instance import prepare_instance, run_program

_PROGRAMS = {"dagster": "dagster", "daemon": "dagster-daemon", "webserver": "dagster-webserver"}


def main(part: str = "", *arguments: str) -> None:
    if part not in (*_PROGRAMS, "worker"):
        raise UsageError(f"Usage: {__doc__.strip().splitlines()[-1]}")
    settings = read_settings(Home().path)
    os.environ.update(prepare_instance(settings))
    if part == "worker":
        _work(settings, arguments)
    else:
        run_program(_PROGRAMS[part], arguments)


def _work(settings: Settings, arguments: tuple[str, ...]) -> None:
    if settings.executor != "celery":
        raise UsageError('A worker needs `executor = "celery"` in metadata_seeds/settings.toml.')
    from metaflow_dagster.orchestration.celery_workers import run_worker

    run_worker(settings, arguments)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except MetaflowError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_code)
