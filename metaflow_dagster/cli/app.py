"""Builds the `mfd` command group, runs one command, and turns any error into a message and an exit code."""

import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

import click

from metaflow_dagster.cli import INTERRUPTED, completion, terminal
from metaflow_dagster.cli.commands import inspecting, loading, repairing, starting
from metaflow_dagster.cli.invocation import PATH, Invocation
from metaflow_dagster.cli.json_text import to_json
from metaflow_dagster.errors import MetadataError, MetaflowError

SHARED_OPTIONS = ("home", "json", "debug")
_SETTINGS = {"help_option_names": ["--help", "-h"], "max_content_width": 110, "show_default": True}


class _Commands(click.Group):
    """The `mfd` group."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        """Lists the commands in the order of use, where click would sort them."""
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except (KeyboardInterrupt, EOFError) as error:  # click would take either for an abandoned prompt
            ctx.exit(report_error(error, ctx.obj))


def _shared_option(name: str, attribute: str, help: str, metavar: str | None = None) -> click.Option:
    """Makes an option that sets an attribute of the `Invocation`: a path if it has a `metavar`, or else a flag."""

    def remember(context: click.Context, option: click.Parameter, value: object) -> None:
        if value:
            setattr(context.ensure_object(Invocation), attribute, value)

    kind = PATH if metavar else None
    return click.Option(
        [name], help=help, metavar=metavar, type=kind, is_flag=not metavar, callback=remember, expose_value=False
    )


def _action_option(name: str, act: Callable[[], None], help: str) -> click.Option:
    """Makes a flag, such as `--version`, that does its work instead of a command."""

    def run(context: click.Context, option: click.Parameter, asked: bool) -> None:
        if asked and not context.resilient_parsing:
            act()
            context.exit()

    return click.Option([name], help=help, is_flag=True, is_eager=True, callback=run, expose_value=False)


def _show_version() -> None:
    from importlib.metadata import version

    terminal.say(f"mfd {version('metaflow_dagster')}")


_OPTIONS: list[click.Parameter] = [
    _shared_option("--home", "path", "The home folder. Default: MFD_HOME, or the current folder.", "DIR"),
    _shared_option("--json", "json", "Print the result, or the error, as JSON."),
    _shared_option("--debug", "debug", "Print the traceback of an error."),
    _action_option("--version", _show_version, "Print the version."),
    _action_option("--install-completion", completion.install, "Install completion for the current shell."),
    _action_option("--show-completion", completion.show, "Print the completion script for the current shell."),
]


@click.group(cls=_Commands, params=_OPTIONS, context_settings=_SETTINGS)
def mfd() -> None:
    """Loads files and database tables into a warehouse, as the CSV files in metadata_seeds/ describe.

    The exit code is 0 on success, 1 if something is held or failed, 2 for bad usage or invalid seeds, and 130 if the
    command was interrupted.

    \b
    Examples:
      mfd init shop
      mfd run --home shop
      mfd run --help
    """


for module in (starting, loading, inspecting, repairing):
    for command in module.commands.commands.values():
        command.params.extend(option for option in _OPTIONS if option.name in SHARED_OPTIONS)
        mfd.add_command(command)


def invoke(arguments: Sequence[str] | None = None) -> int:
    """Runs one command, and returns its exit code."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    invocation = Invocation(json="--json" in words)  # a usage error may come before the option is parsed
    terminal.tolerate_any_text()
    try:
        return int(mfd.main(words, prog_name="mfd", standalone_mode=False, obj=invocation) or 0)
    except BaseException as error:  # a panic in Polars is not an Exception
        if isinstance(error, SystemExit):
            raise
        return report_error(error, invocation)


def report_error(error: BaseException, invocation: Invocation) -> int:
    """Prints an error as text or JSON, and returns the exit code."""
    kind, message, code = _describe_error(error, invocation)
    if invocation.debug and error.__traceback__:
        terminal.say(_without_secrets("".join(traceback.format_exception(error)), invocation), err=True)
    if invocation.json:
        problems = error.problems if isinstance(error, MetadataError) else ()
        details = {"kind": kind, "message": message, "exit_code": code, "problems": problems}
        terminal.write(to_json({"ok": False, "error": details}) + "\n")
    elif isinstance(error, click.ClickException):
        error.show()
    else:
        terminal.say(message, "red", err=True)
    return code


def _describe_error(error: BaseException, invocation: Invocation) -> tuple[str, str, int]:
    """Returns the error's kind, message and exit code."""
    if any(isinstance(cause, KeyboardInterrupt) for cause in _chain(error)):
        message = "Interrupted. What had been committed stays and nothing is half written: run the command again."
        return "Interrupted", message, INTERRUPTED
    if isinstance(error, click.ClickException):
        return "UsageError", error.format_message(), error.exit_code
    if isinstance(error, MetaflowError):
        return type(error).__name__, "\n".join([str(error), *getattr(error, "__notes__", ())]), error.exit_code
    text = _without_secrets(str(error), invocation)
    if isinstance(error, OSError):
        return "Unavailable", text, 1
    hint = "" if invocation.debug else "\nRepeat the command with --debug to see where."
    return "Unexpected", f"Unexpected {type(error).__name__}: {text}{hint}", 1


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yields the error, and each that it was raised while handling."""
    while error is not None:
        yield error
        error = error.__context__


def _without_secrets(text: str, invocation: Invocation) -> str:
    """Masks the settings' secrets in a library's message. Our own errors hold none."""
    from metaflow_dagster.metadata.secrets import redact
    from metaflow_dagster.metadata.settings import read_settings

    with suppress(MetaflowError, OSError):  # settings that cannot be read have reached no library
        return redact(text, read_settings(invocation.home.path))
    return text
