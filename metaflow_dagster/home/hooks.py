"""Runs the commands that settings.toml names for before and after a run, and for its failure."""

import json
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import asdict
from datetime import datetime
from typing import TYPE_CHECKING

from metaflow_dagster.errors import Unavailable
from metaflow_dagster.metadata.settings import Settings

if TYPE_CHECKING:
    from metaflow_dagster.loading.results import RunResult


class Hooks:
    """Calls the hooks. Each runs in the home, with JSON on its standard input. One that fails raises `Unavailable`."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def before(self, tables: Sequence[str]) -> None:
        self._call("before", {"tables": list(tables)})

    def after(self, result: "RunResult") -> None:
        """Calls `on_failure` if the run was not ok, and then `after`."""
        if not self._settings.hooks:
            return
        tables = [{"ok": table.ok, **asdict(table)} for table in result.tables]
        for load in (load for table in tables for load in table["loads"]):
            del load["examples"]  # rows of data have no place in an alert
        self._end({"ok": result.ok, "tables": tables, "batches": result.batches, "seconds": result.seconds})

    def failed(self, message: str) -> None:
        """Does the same as `after` for a run that ended in an error, and so has no result."""
        self._end({"ok": False, "error": message, "tables": []})

    def _end(self, report: dict[str, object]) -> None:
        try:
            if not report["ok"]:
                self._call("on_failure", report)
        finally:
            self._call("after", report)

    def _call(self, hook: str, report: dict[str, object]) -> None:
        """Runs one hook, if it is set. Its command line may hold a secret, so no message repeats it."""
        if not (command := self._settings.hooks.get(hook)):
            return
        text = json.dumps({"hook": hook, "home": str(self._settings.home), **report}, default=datetime.isoformat)
        try:
            done = subprocess.run(
                command, input=text.encode(), cwd=self._settings.home, stdout=subprocess.PIPE, check=False
            )
        except OSError as error:
            raise Unavailable(
                f"The `{hook}` hook did not start: {error.strerror}. Check it in settings.toml."
            ) from None
        print(done.stdout.decode(errors="replace"), end="", file=sys.stderr)
        if done.returncode:
            raise Unavailable(f"The `{hook}` hook ended with exit code {done.returncode}. Check it in settings.toml.")
