"""Writes Markdown for Dagster and the data dictionary. Text from data is escaped, so it never becomes markup."""

import re
from collections.abc import Iterable, Sequence

# Every ASCII mark, but for those that mean nothing where they stand: ending a word, or joining two with `_`.
_PUNCTUATION = re.compile(r"(?!(?<=[A-Za-z])[.,;](?: |$)|(?<=[A-Za-z0-9])_[A-Za-z0-9])[!-/:-@\[-`{-~]")
_LONGEST_CELL = 200


def text(value: object) -> str:
    """Escapes the marks of every link, image, tag and emphasis."""
    return _PUNCTUATION.sub(r"\\\g<0>", " ".join(str(value).splitlines()))


def code(value: object) -> str:
    """Writes an inline code span. Unlike in escaped text, a URL in it does not become a link."""
    line = " ".join(str(value).splitlines())
    fence = _fence(line, 1)
    return f"{fence} {line} {fence}" if line.strip() else ""


def block(lines: str, language: str = "") -> str:
    fence = _fence(lines, 3)
    return f"{fence}{language}\n{lines}\n{fence}"


def cell(value: object) -> str:
    """Writes a value from the data as a table cell, cut short if it is long."""
    if value is None:
        return "*NULL*"
    shown = str(value)
    shown = shown if len(shown) <= _LONGEST_CELL else shown[:_LONGEST_CELL] + "…"
    # A bar ends a cell even inside a code span, and whether it can be escaped depends on what stands before it.
    return r"\|".join(code(part) for part in shown.split("|"))


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Writes a table. The header and the cells must be Markdown already."""
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _fence(content: str, shortest: int) -> str:
    """Returns a run of backticks that is longer than any in `content`."""
    return "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", content))])
