"""Sets up a home's Dagster instance, under .mfd, and the environment in which its processes find it."""

import os
import sys
from collections.abc import Sequence
from importlib.metadata import entry_points
from pathlib import Path
from typing import NoReturn

import yaml

from metaflow_dagster.errors import Unavailable
from metaflow_dagster.metadata.settings import Settings

STORAGE_VARIABLE = "MFD_DAGSTER_STORAGE"
_HEADING = "# Written from settings.toml at every start. For an instance of your own, set DAGSTER_HOME.\n"


def prepare_instance(settings: Settings) -> dict[str, str]:
    """Writes dagster.yaml unless DAGSTER_HOME names the user's own, and gives the variables to set."""
    folder = settings.home / ".mfd" / "dagster"
    variables = {"MFD_HOME": str(settings.home), "DAGSTER_HOME": os.environ.get("DAGSTER_HOME") or str(folder)}
    if Path(variables["DAGSTER_HOME"]) == folder:
        _write(folder / "dagster.yaml", _HEADING + yaml.safe_dump(_config(settings)))
    if settings.dagster_storage:  # dagster-postgres works with no other driver
        variables[STORAGE_VARIABLE] = "postgresql+psycopg2://" + settings.dagster_storage.partition("://")[2]
    return variables


def run_program(name: str, arguments: Sequence[str]) -> NoReturn:
    """Runs one of Dagster's commands, such as `dagster-daemon`, in this process. It ends by raising `SystemExit`."""
    sys.argv = [name, *arguments]
    sys.exit(entry_points(group="console_scripts")[name].load()())


def _config(settings: Settings) -> dict[str, object]:
    config: dict[str, object] = {
        "telemetry": {"enabled": False},
        "python_logs": {"python_log_level": "INFO"},  # on the console; the UI still has every event
        "nux": {"enabled": False},
        "run_monitoring": {"enabled": True, "start_timeout_seconds": 300},
        "retention": {"sensor": {"purge_after_days": {"skipped": 1, "failure": 30, "success": -1}}},
    }
    if not settings.engine.is_server:  # a backfill's other runs would only wait for DuckDB's lock
        limits = [{"key": tag, "limit": 1} for tag in ("dagster/backfill", "dagster/schedule_name")]
        config["concurrency"] = {"runs": {"tag_concurrency_limits": limits}}
    if settings.dagster_storage:
        config["storage"] = {"postgres": {"postgres_url": {"env": STORAGE_VARIABLE}}}
    return config


def _write(path: Path, text: str) -> None:
    """Replaces the file atomically, since several processes may start at once and none may read half of it."""
    try:
        if not path.exists() or path.read_text(encoding="utf-8") != text:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = path.with_name(f".{path.name}.{os.getpid()}")
            draft.write_text(text, encoding="utf-8")
            draft.replace(path)
    except OSError as error:
        raise Unavailable(f"{path}: {error.strerror}. Make the folder writable, or set DAGSTER_HOME.") from None
