"""One call of `mfd`: the options that all commands share, and what follows from them."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import click

from metaflow_dagster.cli import progress, terminal
from metaflow_dagster.cli.json_text import to_json
from metaflow_dagster.errors import MetaflowError, UsageError

if TYPE_CHECKING:
    from metaflow_dagster.home import Home

Result = TypeVar("Result")

PATH = click.Path(path_type=Path)
_SELECT = "Table names, globs, project:NAME or stage:N. A + in front adds what they need, and behind, what needs them."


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


def _table_names(context: click.Context, argument: click.Parameter, incomplete: str) -> list[str]:
    with suppress(MetaflowError):
        return [name for name in context.ensure_object(Invocation).home.catalog().tables if name.startswith(incomplete)]
    return []


def _parameters(context: click.Context, option: click.Parameter, pairs: Sequence[str]) -> dict[str, str]:
    values: dict[str, str] = {}
    for pair in pairs:
        name, _, value = pair.partition("=")
        if not name or not value:
            raise UsageError(f"--param '{pair}' is not NAME=VALUE. Write it like --param division=north.")
        if values.setdefault(name, value) != value:
            raise UsageError(f"--param gives '{name}' two values. Run the command once for each.")
    return values


one_table = click.argument("table", help="As schema.name.", shell_complete=_table_names)
any_table = click.argument("table", required=False, help="As schema.name. Default: all.", shell_complete=_table_names)
some_select = click.argument("select", nargs=-1, required=True, help=_SELECT, shell_complete=_table_names)
any_select = click.argument("select", nargs=-1, help=f"{_SELECT} Default: all.", shell_complete=_table_names)
with_params = click.option(
    "--param",
    "params",
    multiple=True,
    metavar="NAME=VALUE",
    callback=_parameters,
    help="A value for a {parameter} in the paths. May be repeated.",
)
