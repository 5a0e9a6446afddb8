"""All printing. Text from data is never read as markup, and its control characters are shown as escapes."""

import io
import re
import shutil
import sys
from collections.abc import Collection, Sequence

import click

# Control characters but tab and line feed, and the marks that reorder text.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def tolerate_any_text() -> None:
    """Keeps a character that the console's encoding lacks from ending the command."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def printable(text: str) -> str:
    """Replaces control characters, other than tabs and line feeds, with escapes."""
    return _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def one_line(text: str) -> str:
    """Like `printable`, but it escapes tabs and line feeds too."""
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def say(text: str = "", colour: str | None = None, indent: int = 0, err: bool = False) -> None:
    """Prints text for a person."""
    lines = "\n".join(" " * indent + line for line in printable(text).split("\n"))
    click.secho(lines, fg=colour, err=err)


def write(text: str) -> None:
    """Prints text for a program: exactly as it is, in UTF-8. Only on a terminal are control characters escaped."""
    if sys.stdout.isatty():
        click.echo(printable(text), nl=False)
    else:
        click.echo(text.encode(errors="backslashreplace"), nl=False)


def width() -> int | None:
    """The terminal's width, or None if the output is piped."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else None


def table(header: Sequence[str], rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> None:
    """Prints aligned columns; those numbered in `right` are right-aligned. Cells wrap only on a terminal."""
    cells = [[one_line(cell) for cell in row] for row in (header, *rows)]
    (_fitted if sys.stdout.isatty() else _unwrapped)(cells, right)


def _unwrapped(cells: list[list[str]], right: Collection[int]) -> None:
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    layout = "  ".join(f"{{:{'>' if n in right else '<'}{width}}}" for n, width in enumerate(widths))
    click.echo("\n".join(layout.format(*row).rstrip() for row in cells))


def _fitted(cells: list[list[str]], right: Collection[int]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for n, name in enumerate(cells[0]):
        grid.add_column(Text(name), justify="right" if n in right else "left", overflow="fold")
    for row in cells[1:]:
        grid.add_row(*map(Text, row))
    Console().print(grid)
