"""Puts the commands together and runs one."""

import sys
from collections.abc import Callable, Sequence

import click

from metaflow_dagster.cli import completion, failures, terminal
from metaflow_dagster.cli.arguments import PATH
from metaflow_dagster.cli.commands import exporting, inspecting, loading, repairing, starting
from metaflow_dagster.cli.invocation import Invocation

SHARED_OPTIONS = ("home", "json", "debug")
_SETTINGS = {"help_option_names": ["--help", "-h"], "max_content_width": 110, "show_default": True}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        """In the order of use, where click would sort them."""
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except (KeyboardInterrupt, EOFError) as error:  # click would take either for an abandoned prompt
            ctx.exit(failures.explain(error, ctx.obj))


def _shared(name: str, attribute: str, help: str, metavar: str | None = None) -> click.Option:
    """An option that sets an attribute of the `Invocation`: a path if it has a `metavar`, or else a flag."""

    def remember(context: click.Context, option: click.Parameter, value: object) -> None:
        if value:
            setattr(context.ensure_object(Invocation), attribute, value)

    kind = PATH if metavar else None
    return click.Option(
        [name], help=help, metavar=metavar, type=kind, is_flag=not metavar, callback=remember, expose_value=False
    )


def _action(name: str, act: Callable[[], None], help: str) -> click.Option:
    """A flag that does its work in place of a command."""

    def run(context: click.Context, option: click.Parameter, asked: bool) -> None:
        if asked and not context.resilient_parsing:
            act()
            context.exit()

    return click.Option([name], help=help, is_flag=True, is_eager=True, callback=run, expose_value=False)


def _show_version() -> None:
    from importlib.metadata import version

    terminal.say(f"mfd {version('metaflow_dagster')}")


_OPTIONS: list[click.Parameter] = [
    _shared("--home", "path", "The home folder. Default: MFD_HOME, or the current folder.", "DIR"),
    _shared("--json", "json", "Print the result, or the error, as JSON."),
    _shared("--debug", "debug", "Print the traceback of an error."),
    _action("--version", _show_version, "Print the version."),
    _action("--install-completion", completion.install, "Install completion for the current shell."),
    _action("--show-completion", completion.show, "Print the completion script for the current shell."),
]


@click.group(cls=_Commands, params=_OPTIONS, context_settings=_SETTINGS)
def mfd() -> None:
    """Loads files and database tables into a warehouse, as the CSV files in metadata_seeds/ describe.

    Exit 0: done. 1: something is held or failed. 2: bad usage or metadata. 130: interrupted.

    \b
    Examples:
      mfd init shop
      mfd run --home shop
      mfd run --help
    """


for module in (starting, loading, inspecting, exporting, repairing):
    for command in module.commands.commands.values():
        command.params.extend(option for option in _OPTIONS if option.name in SHARED_OPTIONS)
        mfd.add_command(command)


def invoke(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    invocation = Invocation(json="--json" in words)  # a usage error may come before the option is parsed
    terminal.tolerate_any_text()
    try:
        return int(mfd.main(words, prog_name="mfd", standalone_mode=False, obj=invocation) or 0)
    except BaseException as error:  # a panic in Polars is not an Exception
        if isinstance(error, SystemExit):
            raise
        return failures.explain(error, invocation)
