"""Puts the commands together and runs one."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from typer.core import TyperGroup

from metaflow_dagster.cli import INTERRUPTED, failures, terminal
from metaflow_dagster.cli.commands import inspecting, loading, repairing, starting
from metaflow_dagster.cli.invocation import Invocation

SHARED_OPTIONS = ("home", "json", "debug")


def _remember(context: typer.Context, option: typer.CallbackParam, value: object) -> None:
    if value:
        setattr(context.ensure_object(Invocation), {"home": "path"}.get(str(option.name), str(option.name)), value)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        terminal.say(f"mfd {version('metaflow_dagster')}")
        raise typer.Exit


def _shared(name: str, help: str, metavar: str | None = None) -> object:
    return typer.Option(name, help=help, metavar=metavar, callback=_remember, expose_value=False)


def _mfd(
    home: Annotated[
        Path | None, _shared("--home", "The home folder. Default: MFD_HOME, or the current folder.", "DIR")
    ] = None,
    json: Annotated[bool, _shared("--json", "Print the result, or the error, as JSON.")] = False,
    debug: Annotated[bool, _shared("--debug", "Print the traceback of an error.")] = False,
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    """Loads files and database tables into a warehouse, as the CSV files in metadata_seeds/ describe.

    Exit 0: done. 1: something is held or failed. 2: bad usage or metadata. 130: interrupted.

    \b
    Examples:
      mfd init shop
      mfd run --home shop
      mfd run --help
    """


def build() -> TyperGroup:
    """The whole command, with the shared options accepted before and after each subcommand."""
    settings = {"help_option_names": ["--help", "-h"], "max_content_width": 110}
    app = typer.Typer(name="mfd", callback=_mfd, no_args_is_help=True, rich_markup_mode=None, context_settings=settings)
    for module in (starting, loading, inspecting, repairing):
        app.add_typer(module.commands)
    group = typer.main.get_command(app)
    assert isinstance(group, TyperGroup)
    for command in group.commands.values():
        command.params.extend(option for option in group.params if option.name in SHARED_OPTIONS)
    return group


def invoke(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    invocation = Invocation(json="--json" in words)  # a usage error may come before the option is parsed
    terminal.tolerate_any_text()
    try:
        code = build().main(words, prog_name="mfd", standalone_mode=False, obj=invocation)
    except BaseException as error:  # a panic in Polars is not an Exception
        if isinstance(error, SystemExit):
            raise
        return failures.explain(error, invocation)
    return failures.explain(KeyboardInterrupt(), invocation) if code == INTERRUPTED else int(code or 0)
