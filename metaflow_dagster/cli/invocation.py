"""What the commands share: the `Invocation` that each is passed, and the common arguments and options."""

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
_SELECT = "Table names, globs, project:NAME or stage:N. +NAME adds the tables upstream, and NAME+ those downstream."


@dataclass
class Invocation:
    """One call of `mfd`: the values of `--home`, `--json` and `--debug`."""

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


def _complete_table_name(context: click.Context, argument: click.Parameter, incomplete: str) -> list[str]:
    with suppress(MetaflowError):
        return [name for name in context.ensure_object(Invocation).home.catalog().tables if name.startswith(incomplete)]
    return []


def _parse_params(context: click.Context, option: click.Parameter, pairs: Sequence[str]) -> dict[str, str]:
    values: dict[str, str] = {}
    for pair in pairs:
        name, _, value = pair.partition("=")
        if not name or not value:
            raise UsageError(f"--param '{pair}' is not NAME=VALUE. Write it like --param division=north.")
        if values.setdefault(name, value) != value:
            raise UsageError(f"--param gives '{name}' two values. Run the command once for each.")
    return values


table_argument = click.argument("table", help="The table, as schema.name.", shell_complete=_complete_table_name)
optional_table_argument = click.argument(
    "table", required=False, help="The table, as schema.name. Default: all.", shell_complete=_complete_table_name
)
select_argument = click.argument("select", nargs=-1, required=True, help=_SELECT, shell_complete=_complete_table_name)
optional_select_argument = click.argument(
    "select", nargs=-1, help=f"{_SELECT} Default: all.", shell_complete=_complete_table_name
)
param_option = click.option(
    "--param",
    "params",
    multiple=True,
    metavar="NAME=VALUE",
    callback=_parse_params,
    help="A value for a {parameter} in a dataset's path or query. May be repeated.",
)
