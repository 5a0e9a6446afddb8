"""Turns whatever ended a command into a message and an exit code."""

import traceback
from collections.abc import Iterator
from contextlib import suppress

import click

from metaflow_dagster.cli import INTERRUPTED, terminal
from metaflow_dagster.cli.invocation import Invocation
from metaflow_dagster.cli.json_text import to_json
from metaflow_dagster.errors import MetadataError, MetaflowError


def explain(error: BaseException, invocation: Invocation) -> int:
    kind, message, code = _describe(error, invocation)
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


def _describe(error: BaseException, invocation: Invocation) -> tuple[str, str, int]:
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
    while error is not None:
        yield error
        error = error.__context__


def _without_secrets(text: str, invocation: Invocation) -> str:
    """Our own errors hold no secret, but a library's may."""
    from metaflow_dagster.metadata.secrets import redact
    from metaflow_dagster.metadata.settings import read_settings

    with suppress(MetaflowError, OSError):  # settings that cannot be read have reached no library
        return redact(text, read_settings(invocation.home.path))
    return text
