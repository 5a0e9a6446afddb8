"""Generates docs/commands.md: `python -m metaflow_dagster.cli.manual > docs/commands.md`."""

import inspect
from collections.abc import Iterable, Iterator
from typing import Any

from metaflow_dagster.cli import terminal
from metaflow_dagster.cli.app import SHARED_OPTIONS, build

_OUTPUT = """\
## Output

Reports go to stdout; progress and errors go to stderr. Piped output has no colour and is not wrapped.
Control characters in data are spelt out, as in `\\x1b`. Times are UTC.

With `--json`, stdout is one JSON value, and nothing in it is summarised. An error is then
`{"ok": false, "error": {"kind", "message", "exit_code", "problems"}}`, where `problems` lists each fault in the
metadata as `place` and `message`. `ui` has no `--json`.
"""


def manual() -> str:
    group = build()
    parts = ["# Commands", *_help(group.help), "## Options", *_parameters(group.params)]
    parts += [f"{', '.join(f'`--{name}`' for name in SHARED_OPTIONS)} may come before or after the command.", _OUTPUT]
    for name, command in group.commands.items():
        own = [parameter for parameter in command.params if parameter.name not in SHARED_OPTIONS]
        usage = " ".join(["mfd", name, *map(_usage, own)])
        parts += [f"## {name}", f"`{usage}`", *_help(command.help), *_parameters(own)]
    return "\n\n".join(part.strip("\n") for part in parts) + "\n"


def _help(text: str | None) -> list[str]:
    prose, _, examples = inspect.cleandoc(text or "").partition("\b\nExamples:\n")
    return [prose, "```sh\n" + "\n".join(line.strip() for line in examples.splitlines()) + "\n```"]


def _parameters(parameters: Iterable[Any]) -> Iterator[str]:
    if rows := [f"| `{_name(parameter)}` | {parameter.help}{_default(parameter)} |" for parameter in parameters]:
        yield "\n".join(["| Argument | Meaning |", "|---|---|", *rows])


def _name(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        return f"{parameter.metavar}{'' if parameter.nargs == 1 else '...'}"
    return f"{parameter.opts[0]} {parameter.metavar or ''}".strip()


def _usage(parameter: Any) -> str:
    return _name(parameter) if parameter.required else f"[{_name(parameter)}]"


def _default(parameter: Any) -> str:
    return f" Default: {parameter.default}." if parameter.default else ""


if __name__ == "__main__":
    terminal.write(manual())
