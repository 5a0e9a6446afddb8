"""The rows of columns.csv, and which of them apply to a table."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from metaflow_dagster.metadata import sql
from metaflow_dagster.metadata.column_types import BIGINT, ColumnType
from metaflow_dagster.metadata.placeholders import fill, fill_known, fill_sql, has_placeholders
from metaflow_dagster.metadata.problems import Problems
from metaflow_dagster.metadata.seed_layouts import COLUMNS
from metaflow_dagster.metadata.seed_rows import Row, unique
from metaflow_dagster.metadata.several_sources import sort_by_source
from metaflow_dagster.metadata.source_cells import by_name, parse_source
from metaflow_dagster.metadata.specs import ColumnSpec, TableSpec
from metaflow_dagster.metadata.type_names import TYPE_NAMES, parse_type


def house_types(rows: Sequence[Row], problems: Problems) -> dict[str, ColumnType | None]:
    """By lower-case name. A house type may take over a spelling such as `money`, but not a type's own name."""
    types = {}
    for row in unique(rows, "name", problems):
        name = row.cells["name"].casefold()
        if name in TYPE_NAMES and TYPE_NAMES[name].kind == name:
            problems.add(row.place, f"'{name}' is a type already. Give the house type another name.")
        else:
            types[name] = row.values(problems).get("type")
    return types


class ColumnRows:
    """A row without `{parameters}` is read once, however many tables it serves."""

    def __init__(self, rows: Sequence[Row], types: Mapping[str, ColumnType | None], problems: Problems) -> None:
        self.rows = tuple(rows)
        self._types = types
        self._fixed = {number: self._read_ahead(row, problems) for number, row in enumerate(rows)}
        self.with_parameters = {rows[number].place for number, column in self._fixed.items() if not column}
        self._numbers: dict[str, list[int]] = defaultdict(list)
        for number, row in enumerate(rows):
            self._numbers[row.cells["table"].casefold()].append(number)
        self._globs = [pattern for pattern in self._numbers if re.search(r"[*?\[]", pattern)]
        self.unsure = {row.place for row in rows if not _readable(row, self._parsers({}))} if problems else set()

    def patterns_for(self, table: str) -> list[str]:
        """The `table` cells, in lower case, that apply to a table."""
        name = table.casefold()
        globs = [pattern for pattern in self._globs if pattern != name and fnmatchcase(name, pattern)]
        return [*globs, name] if name in self._numbers else globs

    def apply(self, table: TableSpec, problems: Problems) -> TableSpec:
        """The table with its columns, in the order of their first rows."""
        own = set(self._numbers.get(table.name.casefold(), ()))
        rivals: dict[tuple[str, str], list[tuple[bool, ColumnSpec]]] = defaultdict(list)
        for number in sorted(n for pattern in self.patterns_for(table.name) for n in self._numbers[pattern]):
            column = self._fixed[number] or self._column(self.rows[number], table.parameters, problems)
            source = column.from_source.casefold() if column.key == "business" else ""
            rivals[column.name.casefold(), source].append((number in own, column))
        rules = _winners(rivals.pop(("*", ""), [])) if rivals else [ColumnSpec("*", place=table.place)]
        columns = tuple(_only(_winners(rows), problems) for rows in rivals.values())
        return sort_by_source(replace(table, columns=columns, rules=tuple(rules)), problems)

    def _read_ahead(self, row: Row, problems: Problems) -> ColumnSpec | None:
        """A row with parameters has only its other cells checked now, since it may serve no table yet."""
        fixed = _fixed_part(row)
        if len(fixed.cells) == len(row.cells) and not any(map(has_placeholders, row.extras.values())):
            return self._column(row, {}, problems)
        fixed.values(problems, **self._parsers({}))
        return None

    def _column(self, row: Row, parameters: Mapping[str, str], problems: Problems) -> ColumnSpec:
        values = row.values(problems, **self._parsers(parameters))
        values.pop("table", None)
        name = values.pop("column", row.cells["column"])
        extras = {key: fill_known(value, parameters) for key, value in row.extras.items()}
        values |= _defaults(name, values) | {"formats": values.pop("format", ()), "from_source": values.pop("from", "")}
        return ColumnSpec(name, extras=extras, place=row.place, **values)

    def _parsers(self, parameters: Mapping[str, str]) -> dict[str, Callable[[str], object]]:
        parsers = {field.name: partial(_filled, field.parse, parameters) for field in COLUMNS.fields}
        return parsers | {
            "type": partial(_filled, self._type, parameters),
            "source": partial(parse_source, parameters=parameters),
            "expression": lambda text: sql.expression(fill_sql(text, parameters)),
            "check": lambda text: sql.expression(fill_sql(text, parameters)),
            "description": partial(fill_known, parameters=parameters),
        }

    def _type(self, text: str) -> ColumnType | None:
        return self._types[text.casefold()] if text.casefold() in self._types else parse_type(text, self._types)


def _filled(parse: Callable[[str], object], parameters: Mapping[str, str], text: str) -> object:
    return parse(fill(text, parameters) if "{" in text else text)


def _fixed_part(row: Row) -> Row:
    return replace(row, cells={name: text for name, text in row.cells.items() if not has_placeholders(text)})


def _readable(row: Row, parsers: Mapping[str, Callable[[str], object]]) -> bool:
    fixed = _fixed_part(row)
    return len(fixed.values(Problems(), **parsers)) == len(fixed.cells)


def _defaults(name: str, values: Mapping[str, Any]) -> dict[str, object]:
    """A reference's defaults depend on its parent, and come later."""
    if values.get("key") == "hash":
        return {"key": "surrogate", "hashed": True, "type": values.get("type") or ColumnType("text", length=32)}
    if values.get("key") == "surrogate":
        return {"type": values.get("type") or BIGINT}
    if name == "*" or values.keys() & {"source", "expression", "references"}:
        return {}
    return {"source": (by_name(name),)}


def _winners(rivals: Sequence[tuple[bool, ColumnSpec]]) -> list[ColumnSpec]:
    return [column for own, column in rivals if own] or [column for _, column in rivals]


def _only(columns: Sequence[ColumnSpec], problems: Problems) -> ColumnSpec:
    first, *others = columns
    for column in others:
        remedy = "Remove one; between two globs, a row for the table itself decides."
        if column.from_source != first.from_source:
            remedy = "A column that is no business key has one source. Give this one another name."
        problems.add(column.place, f"the column '{column.name}' is already declared at {first.place}. {remedy}")
    return first
