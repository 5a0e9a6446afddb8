"""Parses columns.csv and data_types.csv, gives each table its columns, and validates those."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from metaflow_dagster.metadata import sql
from metaflow_dagster.metadata.column_types import BIGINT, TYPE_NAMES, ColumnType, parse_type
from metaflow_dagster.metadata.dataset_rows import has_valid_connection
from metaflow_dagster.metadata.placeholders import fill, fill_known, fill_sql, has_placeholders
from metaflow_dagster.metadata.problems import Problems
from metaflow_dagster.metadata.seed_files import COLUMNS
from metaflow_dagster.metadata.seed_rows import Row, unique
from metaflow_dagster.metadata.settings import Settings
from metaflow_dagster.metadata.several_sources import assign_sources
from metaflow_dagster.metadata.source_cells import by_name, character_range, parse_source
from metaflow_dagster.metadata.specs import ColumnSpec, TableSpec


def custom_types(rows: Sequence[Row], problems: Problems) -> dict[str, ColumnType | None]:
    """Parses data_types.csv, the user's own names for types. Returns them by lower-case name.

    Such a name may replace an alias such as `money`, but not a type's main name.
    """
    types = {}
    for row in unique(rows, "name", problems):
        name = row.cells["name"].casefold()
        if name in TYPE_NAMES and TYPE_NAMES[name].kind == name:
            problems.add(row.place, f"'{name}' is a type already. Give the custom type another name.")
        else:
            types[name] = row.values(problems).get("type")
    return types


class ColumnRows:
    """The rows of columns.csv, ready to be applied to tables.

    A row without `{parameters}` is parsed once. One with parameters is parsed again for each table that it matches.
    `with_parameters` has the places of the latter, and `invalid` those of the rows with a cell that cannot be parsed.
    """

    def __init__(self, rows: Sequence[Row], types: Mapping[str, ColumnType | None], problems: Problems) -> None:
        self.rows = tuple(rows)
        self._types = types
        self._parsed = {number: self._parse_if_constant(row, problems) for number, row in enumerate(rows)}
        self.with_parameters = {rows[number].place for number, column in self._parsed.items() if not column}
        self._numbers: dict[str, list[int]] = defaultdict(list)
        for number, row in enumerate(rows):
            self._numbers[row.cells["table"].casefold()].append(number)
        self._globs = [pattern for pattern in self._numbers if re.search(r"[*?\[]", pattern)]
        self.invalid = {row.place for row in rows if not _parses(row, self._parsers({}))} if problems else set()

    def patterns_for(self, table: str) -> list[str]:
        """Lists the `table` cells, in lower case, that match this table."""
        name = table.casefold()
        globs = [pattern for pattern in self._globs if pattern != name and fnmatchcase(name, pattern)]
        return [*globs, name] if name in self._numbers else globs

    def apply(self, table: TableSpec, problems: Problems) -> TableSpec:
        """Returns the table with its columns, in the order of their first rows."""
        own = set(self._numbers.get(table.name.casefold(), ()))
        candidates: dict[tuple[str, str], list[tuple[bool, ColumnSpec]]] = defaultdict(list)
        for number in sorted(n for pattern in self.patterns_for(table.name) for n in self._numbers[pattern]):
            column = self._parsed[number] or self._column(self.rows[number], table.parameters, problems)
            source = column.from_source.casefold() if column.key == "business" else ""
            candidates[column.name.casefold(), source].append((number in own, column))
        rules = _most_specific(candidates.pop(("*", ""), [])) if candidates else [ColumnSpec("*", place=table.place)]
        columns = tuple(_single_declaration(_most_specific(rows), problems) for rows in candidates.values())
        return assign_sources(replace(table, columns=columns, rules=tuple(rules)), problems)

    def _parse_if_constant(self, row: Row, problems: Problems) -> ColumnSpec | None:
        """Parses a row that has no `{parameters}`. Of any other it validates the constant cells, and returns None."""
        fixed = _constant_cells(row)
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
        """Returns a parser for each cell, which first fills in these parameters."""
        parsers = {field.name: partial(_fill_and_parse, field.parse, parameters) for field in COLUMNS.fields}
        return parsers | {
            "type": partial(_fill_and_parse, self._type, parameters),
            "source": partial(parse_source, parameters=parameters),
            "expression": lambda text: sql.expression(fill_sql(text, parameters)),
            "check": lambda text: sql.expression(fill_sql(text, parameters)),
            "description": partial(fill_known, parameters=parameters),
        }

    def _type(self, text: str) -> ColumnType | None:
        return self._types[text.casefold()] if text.casefold() in self._types else parse_type(text, self._types)


def _fill_and_parse(parse: Callable[[str], object], parameters: Mapping[str, str], text: str) -> object:
    return parse(fill(text, parameters) if "{" in text else text)


def _constant_cells(row: Row) -> Row:
    """Returns the row without the cells that have `{parameters}`."""
    return replace(row, cells={name: text for name, text in row.cells.items() if not has_placeholders(text)})


def _parses(row: Row, parsers: Mapping[str, Callable[[str], object]]) -> bool:
    """Whether all the row's cells without `{parameters}` are valid."""
    fixed = _constant_cells(row)
    return len(fixed.values(Problems(), **parsers)) == len(fixed.cells)


def _defaults(name: str, values: Mapping[str, Any]) -> dict[str, object]:
    """Works out the fields that a row leaves implicit. Those of a reference come later, from its parent."""
    if values.get("key") == "hash":
        return {"key": "surrogate", "hashed": True, "type": values.get("type") or ColumnType("text", length=32)}
    if values.get("key") == "surrogate":
        return {"type": values.get("type") or BIGINT}
    if name == "*" or values.keys() & {"source", "expression", "references"}:
        return {}
    return {"source": (by_name(name),)}


def _most_specific(candidates: Sequence[tuple[bool, ColumnSpec]]) -> list[ColumnSpec]:
    """Picks the rows that name the table itself (marked True), or else those that match it by a glob."""
    return [column for own, column in candidates if own] or [column for _, column in candidates]


def _single_declaration(columns: Sequence[ColumnSpec], problems: Problems) -> ColumnSpec:
    """Returns the first row for a column, and reports any other as a duplicate."""
    first, *others = columns
    for column in others:
        remedy = "Remove one; between two globs, a row for the table itself decides."
        if column.from_source != first.from_source:
            remedy = "A column that is no business key has one source. Give this one another name."
        problems.add(column.place, f"the column '{column.name}' is already declared at {first.place}. {remedy}")
    return first


def check_columns(table: TableSpec, settings: Settings, problems: Problems) -> None:
    """Validates one table's columns. Whatever involves another table is checked in `references`."""
    audit = set() if table.target else {name.casefold() for name in settings.audit_columns.values()}
    for column in table.columns:
        problems.add_all(
            column.place,
            (*_column_problems(column), *_problems_in_table(column, table), *_name_problems(column, table, audit)),
        )
    for own in table.by_source[1:]:
        check_columns(own, settings, problems)
    for rule in table.rules:
        problems.add_all(rule.place, (*_star_row_problems(rule), *_problems_in_table(rule, table)))
    for extra in [column for column in table.columns if column.key == "surrogate"][1:]:
        problems.add(extra.place, f"'{extra.name}' is a second surrogate key of {table.name}. Keep one.")


def lacks_business_key(table: TableSpec) -> bool:
    """Whether a `merge` table has no business key, and cannot get one from a source database's primary key."""
    dataset = table.dataset
    has_no_key = dataset and (dataset.holds_files or dataset.kind == "delta") and has_valid_connection(dataset)
    needs_key = has_no_key or bool(dataset.query) if dataset else table.source_table
    return (
        bool(needs_key or table.later_sources) and table.load == "merge" and not table.target and not table.business_key
    )


def _column_problems(column: ColumnSpec) -> Iterator[str]:
    if column.key == "surrogate":
        yield from _surrogate_problems(column)
    if column.source and column.expression:
        yield f"'{column.name}' has both a source and an expression. Keep one."
    if column.key and column.scd != 1:
        yield f"'{column.name}' is a key, which never changes, so scd={column.scd} means nothing. Empty the cell."
    if column.required and column.optional:
        yield f"'{column.name}' is both required and optional, but a delivery without it would give NULL. Keep one."
    if not column.references:
        yield from _non_reference_problems(column)


def _non_reference_problems(column: ColumnSpec) -> Iterator[str]:
    for name in _filled_cells(column, "on_missing", "as_of"):
        yield f"'{name}' is for a reference, and '{column.name}' is none. Set 'references', or empty the cell."
    if len(column.source) > 1:
        yield (
            f"' + ' joins the key parts of a reference, and '{column.name}' is none. "
            "Use 'expression' to compute a value, or put a name that has ' + ' in double quotes."
        )
    if column.normalize and column.type and column.type.kind != "text":
        yield f"'normalize' is for text, and '{column.name}' is {column.type}. Empty the cell."
    if column.formats and (column.type is None or column.type.kind not in ("date", "time", "timestamp")):
        yield f"'format' reads dates and times. Give '{column.name}' the type date, time or timestamp."


def _surrogate_problems(column: ColumnSpec) -> Iterator[str]:
    if column.hashed:
        if column.type and (column.type.kind != "text" or (column.type.length or 32) < 32):
            yield f"the hash key '{column.name}' is 32 hex digits and cannot be {column.type}. Empty its type."
    elif column.type and column.type.kind not in ("int", "bigint"):
        yield f"the surrogate key '{column.name}' is a counter and cannot be {column.type}. Use int or bigint."
    for name in _filled_cells(
        column,
        "source",
        "expression",
        "references",
        "normalize",
        "optional",
        "sensitive",
        "required",
        "allowed",
        "check",
    ):
        yield f"the surrogate key '{column.name}' is generated, so '{name}' means nothing. Empty the cell."


def _star_row_problems(rule: ColumnSpec) -> Iterator[str]:
    for name in _filled_cells(rule, "key", "expression", "references", "on_missing", "as_of", "renamed_from", "check"):
        yield f"a * row stands for many columns and cannot have '{name}'. Give that column a row of its own."
    if len(rule.source) > 1 or any(selector.kind != "pattern" for part in rule.source for selector in part):
        yield "the source of a * row is a /regex/. Put it between slashes, or empty the cell to take every column."


def _problems_in_table(column: ColumnSpec, table: TableSpec) -> Iterator[str]:
    if column.scd != 1 and table.load != "merge":
        yield f"scd={column.scd} works only with load=merge, and {table.name} is '{table.load}'. Empty the cell."
    if column.hashed and table.load != "merge":
        yield f"key=hash works only with load=merge, and {table.name} is '{table.load}'. Use key=surrogate."
    if table.dataset and table.dataset.format == "fixed":
        for selector in (selector for part in column.source for selector in part):
            if selector.value.startswith("@") and not character_range(selector.value):
                yield f"'{selector}' is no range of characters. Give the first and the last, from 1, as in @1-5."
    if table.target and (column.references or column.key == "surrogate"):
        yield f"{table.name} is written to a file, which has no references or surrogate key. Remove '{column.name}'."


def _name_problems(column: ColumnSpec, table: TableSpec, audit: set[str]) -> Iterator[str]:
    if column.name.casefold() in audit:
        yield f"'{column.name}' is the name of an audit column. Rename it, or that one under [audit_columns]."
    if former := column.renamed_from:
        others = (other for other in table.columns if other is not column)
        names = {name.casefold() for other in others for name in (other.name, other.renamed_from) if name}
        if former.casefold() in names | audit:
            yield f"'{column.name}' cannot be renamed from '{former}', which another column claims. Change one."


def _filled_cells(column: ColumnSpec, *names: str) -> list[str]:
    """Lists those of the named cells that the column's row has set."""
    return [name for name in names if getattr(column, name)]
