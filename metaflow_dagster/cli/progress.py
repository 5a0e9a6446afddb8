"""Progress on stderr: a live line on a terminal, and an occasional plain one in a log."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from typing import TYPE_CHECKING

from metaflow_dagster.cli import terminal

if TYPE_CHECKING:
    from metaflow_dagster.loading.results import OnProgress, Progress

SECONDS_BETWEEN_LINES = 5.0


@contextmanager
def shown(title: str) -> Iterator["OnProgress"]:
    """Shows progress while the block runs, and yields the callback that updates it.

    Whatever a Python source prints meanwhile goes to stderr too, so that stdout has the report alone.
    """
    with _live(title) if sys.stderr.isatty() else nullcontext(Log()) as show, redirect_stdout(sys.stderr):
        yield show


def _describe(progress: "Progress") -> str:
    text = ": ".join(part for part in (progress.table, progress.text) if part)
    return terminal.one_line(f"{text} ({progress.rows:,} rows)" if progress.rows else text)


class Log:
    """Prints progress as plain lines: each wait at once, and other work only every few seconds."""

    def __init__(self) -> None:
        self._quiet_until = time.monotonic() + SECONDS_BETWEEN_LINES

    def __call__(self, progress: "Progress") -> None:
        if progress.kind == "waiting" or (progress.kind == "working" and time.monotonic() >= self._quiet_until):
            self._quiet_until = time.monotonic() + SECONDS_BETWEEN_LINES
            terminal.say(_describe(progress), err=True)


@contextmanager
def _live(title: str) -> Iterator["OnProgress"]:
    """Shows a spinner with one line of progress, which vanishes at the end."""
    from rich import progress as bars
    from rich.console import Console

    columns = (bars.SpinnerColumn(), bars.TimeElapsedColumn(), bars.TextColumn("{task.description}", markup=False))
    with bars.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as display:
        line = display.add_task(title, total=None)

        def show(progress: "Progress") -> None:
            display.update(line, description=title if progress.kind == "finished" else _describe(progress))

        yield show
