"""Fills in the `{parameters}` of a cell or a query. `{{name}}` stands for the literal text `{name}`."""

import re
from collections.abc import Callable, Mapping

from metaflow_dagster.errors import suggestion

# A name starts with a letter, so the braces of a regular expression such as \d{3} are left alone.
_PLACEHOLDER = re.compile(r"\{(\{[^\W\d]\w*\})\}|\{([^\W\d]\w*)\}")
_SQL_PIECE = re.compile(r"""'[^']*'|"[^"]*"|--[^\n]*|/\*.*?\*/|[^'"/-]+|.""", re.DOTALL)


def has_placeholders(text: str) -> bool:
    return "{" in text and _PLACEHOLDER.search(text) is not None


def placeholder_names(text: str) -> set[str]:
    return {found[2] for found in _PLACEHOLDER.finditer(text) if found[2]}


def escape_braces(text: str) -> str:
    """Doubles the braces of each `{name}`, so that a cell with this text is read literally."""
    return re.sub(r"\{[^\W\d]\w*\}", r"{\g<0>}", text)


def fill(text: str, parameters: Mapping[str, str], escape: Callable[[str], str] = str) -> str:
    """Fills in the parameters' values. Raises ValueError for a name that has none."""
    for name in sorted(placeholder_names(text) - parameters.keys()):
        remedy = suggestion(name, parameters) or f" Set it in tables.csv, or write {{{{{name}}}}} for the braces."
        raise ValueError(f"'{text}' uses {{{name}}}, which is not among the table's parameters.{remedy}")
    return fill_known(text, parameters, escape)


def fill_known(text: str, parameters: Mapping[str, str], escape: Callable[[str], str] = str) -> str:
    """Fills in the parameters' values, and leaves other braces as they are."""

    def value(found: re.Match[str]) -> str:
        return found[1] or (escape(parameters[found[2]]) if found[2] in parameters else found[0])

    return _PLACEHOLDER.sub(value, text)


def fill_sql(sql: str, parameters: Mapping[str, str]) -> str:
    """Fills values into SQL. Inside quotes, a value's own quotes are doubled.

    `{table}` may come from a source's file or table names, so outside quotes it must be a plain name.
    """
    return "".join(_fill_sql_piece(piece, parameters) for piece in _SQL_PIECE.findall(sql))


def _fill_sql_piece(piece: str, parameters: Mapping[str, str]) -> str:
    if piece.startswith(("--", "/*")):
        return piece
    if (quote := piece[0]) in "'\"":
        return fill_known(piece, parameters, lambda value: value.replace(quote, quote * 2))
    if "table" in placeholder_names(piece) and not re.fullmatch(r"\w+", table := parameters.get("table", "table")):
        raise ValueError(f"{{table}} is '{table}', which is no plain name in SQL. Put it in quotes: \"{{table}}\".")
    return fill_known(piece, parameters)
