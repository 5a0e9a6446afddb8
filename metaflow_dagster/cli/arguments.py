"""The arguments that several commands take."""

from contextlib import suppress
from typing import Annotated

import typer

from metaflow_dagster.cli.invocation import invocation
from metaflow_dagster.errors import MetaflowError, UsageError

_SELECT = "Table names, globs, project:NAME or stage:N. A + in front adds what they need, and behind, what needs them."


def _table_names(context: typer.Context, incomplete: str) -> list[str]:
    with suppress(MetaflowError):
        return [name for name in invocation(context).home.catalog().tables if name.startswith(incomplete)]
    return []


Table = Annotated[str, typer.Argument(metavar="TABLE", help="As schema.name.", autocompletion=_table_names)]
AnyTable = Annotated[
    str | None, typer.Argument(metavar="TABLE", help="As schema.name. Default: all.", autocompletion=_table_names)
]
Select = Annotated[list[str], typer.Argument(metavar="SELECT", help=_SELECT, autocompletion=_table_names)]
AnySelect = Annotated[
    list[str] | None, typer.Argument(metavar="SELECT", help=f"{_SELECT} Default: all.", autocompletion=_table_names)
]
Params = Annotated[
    list[str] | None,
    typer.Option("--param", metavar="NAME=VALUE", help="A value for a {parameter} in the paths. May be repeated."),
]


def parameters(pairs: list[str] | None) -> dict[str, str]:
    values: dict[str, str] = {}
    for pair in pairs or ():
        name, _, value = pair.partition("=")
        if not name or not value:
            raise UsageError(f"--param '{pair}' is not NAME=VALUE. Write it like --param division=north.")
        if values.setdefault(name, value) != value:
            raise UsageError(f"--param gives '{name}' two values. Run the command once for each.")
    return values
