"""Parses and writes the `source` cell of columns.csv.

`company|firm + region` has two parts, joined by ` + `. The first has two alternatives, separated by `|`.
"""

import re
from collections.abc import Mapping, Sequence

from metaflow_dagster.metadata.placeholders import escape_braces, fill
from metaflow_dagster.metadata.specs import Alternatives, Selector

_END = r"(?=\s*(?:\||\Z)|\s+\+\s)"
_SELECTOR = re.compile(
    rf"""\s*(?: "(?P<quoted>(?:[^"]|"")*)"{_END} | /(?P<pattern>(?:\\.|[^\\])+?)/{_END} | (?P<plain>[^|]*?){_END} )
    (?: \s*(?P<next>\|) | \s+(?P<part>\+)\s | \s*\Z )""",
    re.VERBOSE | re.DOTALL,
)
_NEEDS_QUOTES = re.compile(r"""\A[\s"/#]|\s\Z|\||(?:\A|\s)\+(?:\s|\Z)|[\r\n]""")


def parse_source(text: str, parameters: Mapping[str, str]) -> tuple[Alternatives, ...]:
    """Parses a `source` cell into its parts.

    Parameters are filled in after the cell is split, so a value with `|` or ` + ` stays within one name.
    """
    parts: list[list[Selector]] = [[]]
    for found in _SELECTOR.finditer(text):
        parts[-1].append(_selector(found, parameters))
        if found["part"]:
            parts.append([])
        elif not found["next"]:
            break
    return tuple(map(tuple, parts))


def source_cell(header: str) -> str:
    """Writes the cell that finds the source column of exactly this name, quoted if need be."""
    if _NEEDS_QUOTES.search(header):
        return '"{}"'.format(escape_braces(header).replace('"', '""'))
    return escape_braces(header)


def format_source(source: Sequence[Alternatives]) -> str:
    """The reverse of `parse_source`."""
    return " + ".join("|".join(map(_format_selector, alternatives)) for alternatives in source)


def character_range(name: str) -> range | None:
    """Parses a fixed-width source such as `@1-5` or `@7` into positions counted from 0. None for any other."""
    found = re.fullmatch(r"@([1-9][0-9]{0,7})(?:-([0-9]{1,8}))?", name)
    return (range(int(found[1]) - 1, int(found[2] or found[1])) or None) if found else None


def by_name(name: str) -> Alternatives:
    """Makes the part of a source that finds one column by its name."""
    return (Selector("name", name),)


def _format_selector(selector: Selector) -> str:
    return source_cell(selector.value) if selector.kind == "name" else escape_braces(str(selector))


def _selector(found: re.Match[str], parameters: Mapping[str, str]) -> Selector:
    if found["pattern"]:
        return _pattern(fill(found["pattern"], parameters, re.escape))
    if found["quoted"]:
        return Selector("name", fill(found["quoted"].replace('""', '"'), parameters))
    if not (plain := found["plain"]):
        raise ValueError(f"'{found.string}' has an empty alternative. Remove the spare |, or put the name in quotes.")
    if plain.startswith("/"):
        raise ValueError(f"the pattern '{plain}' does not end with /. End it so, or put a name in double quotes.")
    name = fill(plain, parameters)
    return _position(name) if plain.startswith("#") and name[1:].isdecimal() else Selector("name", name)


def _position(text: str) -> Selector:
    if int(text[1:]) == 0:
        raise ValueError(f"'{text}' is no position: the first column is #1.")
    return Selector("position", str(int(text[1:])))


def _pattern(pattern: str) -> Selector:
    try:
        re.compile(pattern)
    except (re.error, OverflowError) as error:
        raise ValueError(f"/{pattern}/ is not a regular expression: {error}. Put \\ before a literal mark.") from None
    return Selector("pattern", pattern)
