"""Generates docs/commands.md: `python -m metaflow_dagster.cli.manual > docs/commands.md`."""

import inspect
from collections.abc import Iterable, Iterator

import click

from metaflow_dagster.cli import terminal
from metaflow_dagster.cli.app import SHARED_OPTIONS, mfd

_WORDS = """\
[The ideas](concepts.md) explains delivery, ledger, member, version and hold.
[Order and selection](seeds.md#order-and-selection) has every form of `SELECT`.
"""
_OUTPUT = """\
`--install-completion` adds a script to the profile of bash, zsh (which needs `compinit` first), fish or PowerShell.
Only bash has been tried.

## Output

Reports go to stdout; progress and errors go to stderr. Piped output has no colour and is not wrapped.
Control characters in data are shown as escapes, such as `\\x1b`. Times are UTC.

With `--json`, stdout is one JSON value, and no list in it is cut short. An error is then
`{"ok": false, "error": {"kind", "message", "exit_code", "problems"}}`, where `problems` lists each problem in the
seeds as `place` and `message`. `ui` has no `--json`.
"""


def manual() -> str:
    parts = ["# Commands", *_help(mfd.help), _WORDS, "## Options", *_parameters(mfd.params)]
    parts += [f"{', '.join(f'`--{name}`' for name in SHARED_OPTIONS)} may come before or after the command.", _OUTPUT]
    for name, command in mfd.commands.items():
        own = [parameter for parameter in command.params if parameter.name not in SHARED_OPTIONS]
        usage = " ".join(["mfd", name, *map(_usage, own)])
        parts += [f"## {name}", f"`{usage}`", *_help(command.help), *_parameters(own)]
    return "\n\n".join(part.strip("\n") for part in parts) + "\n"


def _help(text: str | None) -> list[str]:
    """Splits a command's help into its prose and a code block of its examples."""
    prose, _, examples = inspect.cleandoc(text or "").partition("\b\nExamples:\n")
    return [prose, "```sh\n" + "\n".join(line.strip() for line in examples.splitlines()) + "\n```"]


def _parameters(parameters: Iterable[click.Parameter]) -> Iterator[str]:
    if rows := [f"| `{_name(parameter)}` | {parameter.help}{_default(parameter)} |" for parameter in parameters]:
        yield "\n".join(["| Argument | Meaning |", "|---|---|", *rows])


def _name(parameter: click.Parameter) -> str:
    if isinstance(parameter, click.Argument):
        return f"{parameter.human_readable_name}{'' if parameter.nargs == 1 else '...'}"
    return f"{parameter.opts[0]} {parameter.metavar or ''}".strip()


def _usage(parameter: click.Parameter) -> str:
    return _name(parameter) if parameter.required else f"[{_name(parameter)}]"


def _default(parameter: click.Parameter) -> str:
    default = parameter.to_info_dict()["default"]
    return f" Default: {default}." if default else ""


if __name__ == "__main__":
    terminal.write(manual())
