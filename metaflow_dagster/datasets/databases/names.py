"""Resolves a dataset's `schema.table` path to the tables that a database really has."""

import re
from collections.abc import Iterator, Mapping, Sequence

from metaflow_dagster.datasets.databases.base import SourceDatabase, TableName
from metaflow_dagster.errors import Held, Unavailable, suggestion
from metaflow_dagster.metadata.placeholders import fill, placeholder_names

_PIECE = re.compile(r'"((?:[^"]|"")+)"|\[([^\]]+)\]|`([^`]+)`|([^.]+)')
_ANY_TABLE = "\0"


def split_path(path: str) -> tuple[str, str]:
    """Splits a path into its schema, empty for the default one, and its table.

    Split a path before filling in its parameters, as a value may hold a dot.
    """
    pieces = [double.replace('""', '"') or "".join(others) for double, *others in _PIECE.findall(path)]
    return ".".join(pieces[:-1]), "".join(pieces[-1:])


def find_table(source: SourceDatabase, path: str, parameters: Mapping[str, str]) -> TableName:
    """Finds the table, view or synonym that a path names. Raises Unavailable if there is none."""
    given, name = (_filled(piece, parameters) for piece in split_path(path))
    schema = _find_schema(source, given)
    try:
        return TableName(schema, _find(name, source.names(schema), f"table or view '{name}' in schema '{schema}'"))
    except Unavailable:
        if synonym := source.synonym(given and schema, name):
            return synonym
        raise


def matching_tables(
    source: SourceDatabase, path: str, parameters: Mapping[str, str]
) -> Iterator[tuple[str, TableName]]:
    """Yields each value that {table} can take, with the table that the path then names."""
    if "table" not in placeholder_names(path):
        return
    schema, name = (_filled(piece, {**parameters, "table": _ANY_TABLE}) for piece in split_path(path))
    varies = _ANY_TABLE in schema
    pattern = _pattern(f"{schema if varies else ''}\n{name}")
    for candidate in source.schemas() if varies else [_find_schema(source, schema)]:
        for table in source.names(candidate):
            if found := pattern.fullmatch(f"{candidate if varies else ''}\n{table}"):
                yield found[1], TableName(candidate, table)


def _pattern(text: str) -> re.Pattern[str]:
    first, *others = map(re.escape, text.split(_ANY_TABLE))
    return re.compile(first + "(.+)" + r"(?:\1)".join(others), re.IGNORECASE)


def _filled(piece: str, parameters: Mapping[str, str]) -> str:
    try:
        return fill(piece, parameters)
    except ValueError as error:
        raise Held(str(error)) from None


def _find_schema(source: SourceDatabase, schema: str) -> str:
    if not schema or schema == source.default_schema:
        return source.default_schema
    if "." in schema:  # in another database of the same server, which lists only its own schemas
        return schema
    return _find(schema, source.schemas(), f"schema '{schema}'")


def _find(name: str, names: Sequence[str], what: str) -> str:
    """Finds the exact name, or else the only one that differs in case."""
    if name in names:
        return names[names.index(name)]  # the dialect's own string, which knows whether it needs quotes
    alike = [other for other in names if other.casefold() == name.casefold()]
    if len(alike) == 1:
        return alike[0]
    if alike:
        raise Unavailable(f"the {what} could be {' or '.join(map(repr, alike))}. Spell it exactly in datasets.csv.")
    raise Unavailable(f"there is no {what}.{suggestion(name, names) or ' Check its name, and the right to read it.'}")
