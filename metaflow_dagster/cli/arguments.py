"""The arguments that several commands take."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import click

from metaflow_dagster.cli.invocation import Invocation
from metaflow_dagster.errors import MetaflowError, UsageError

PATH = click.Path(path_type=Path)
_SELECT = "Table names, globs, project:NAME or stage:N. A + in front adds what they need, and behind, what needs them."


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
