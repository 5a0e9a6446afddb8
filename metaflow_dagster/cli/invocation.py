"""One call of `mfd`: the options that all commands share, and what follows from them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import click

from metaflow_dagster.cli import progress, terminal
from metaflow_dagster.cli.json_text import to_json

if TYPE_CHECKING:
    from metaflow_dagster.home import Home

Result = TypeVar("Result")


@dataclass
class Invocation:
    path: Path | None = None
    json: bool = False
    debug: bool = False

    @cached_property
    def home(self) -> "Home":
        from metaflow_dagster.home import Home

        return Home(self.path, progress.Log())

    def report(self, result: Result, show: Callable[[Result], None]) -> None:
        """Prints the result as JSON or as text, and exits 1 if it says that it is not `ok`."""
        if self.json:
            terminal.write(to_json(result) + "\n")
        else:
            show(result)
        if not getattr(result, "ok", True):
            raise click.exceptions.Exit(1)
