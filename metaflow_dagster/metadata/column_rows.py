"""The rows of columns.csv, and which of them apply to a table."""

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
from metaflow_dagster.metadata.several_sources import sort_by_source
from metaflow_dagster.metadata.source_cells import by_name, character_range, parse_source
from metaflow_dagster.metadata.specs import ColumnSpec, TableSpec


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


def check_columns(table: TableSpec, settings: Settings, problems: Problems) -> None:
    audit = set() if table.target else {name.casefold() for name in settings.audit_columns.values()}
    for column in table.columns:
        for fault in (*_own_faults(column), *_faults_in_table(column, table), *_name_faults(column, table, audit)):
            problems.add(column.place, fault)
    for own in table.by_source[1:]:
        check_columns(own, settings, problems)
    for rule in table.rules:
        for fault in (*_rule_faults(rule), *_faults_in_table(rule, table)):
            problems.add(rule.place, fault)
    for extra in [column for column in table.columns if column.key == "surrogate"][1:]:
        problems.add(extra.place, f"'{extra.name}' is a second surrogate key of {table.name}. Keep one.")


def lacks_business_key(table: TableSpec) -> bool:
    """A database table can still give its primary key when it is read."""
    dataset = table.dataset
    has_no_key = dataset and (dataset.holds_files or dataset.kind == "delta") and has_valid_connection(dataset)
    needs_one = has_no_key or bool(dataset.query) if dataset else table.source_table
    return (
        bool(needs_one or table.later_sources) and table.load == "merge" and not table.target and not table.business_key
    )


def _own_faults(column: ColumnSpec) -> Iterator[str]:
    if column.key == "surrogate":
        yield from _surrogate_faults(column)
    if column.source and column.expression:
        yield f"'{column.name}' has both a source and an expression. Keep one."
    if column.key and column.scd != 1:
        yield f"'{column.name}' is a key, which never changes, so scd={column.scd} means nothing. Empty the cell."
    if column.required and column.optional:
        yield f"'{column.name}' is both required and optional, but a delivery without it would give NULL. Keep one."
    if not column.references:
        yield from _plain_faults(column)


def _plain_faults(column: ColumnSpec) -> Iterator[str]:
    for name in _used(column, "on_missing", "as_of"):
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


def _surrogate_faults(column: ColumnSpec) -> Iterator[str]:
    if column.hashed:
        if column.type and (column.type.kind != "text" or (column.type.length or 32) < 32):
            yield f"the hash key '{column.name}' is 32 hex digits and cannot be {column.type}. Empty its type."
    elif column.type and column.type.kind not in ("int", "bigint"):
        yield f"the surrogate key '{column.name}' is a counter and cannot be {column.type}. Use int or bigint."
    for name in _used(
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


def _rule_faults(rule: ColumnSpec) -> Iterator[str]:
    for name in _used(rule, "key", "expression", "references", "on_missing", "as_of", "renamed_from", "check"):
        yield f"a * row stands for many columns and cannot have '{name}'. Give that column a row of its own."
    if len(rule.source) > 1 or any(selector.kind != "pattern" for part in rule.source for selector in part):
        yield "the source of a * row is a /regex/. Put it between slashes, or empty the cell to take every column."


def _faults_in_table(column: ColumnSpec, table: TableSpec) -> Iterator[str]:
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


def _name_faults(column: ColumnSpec, table: TableSpec, audit: set[str]) -> Iterator[str]:
    if column.name.casefold() in audit:
        yield f"'{column.name}' is the name of an audit column. Rename it, or that one under [audit_columns]."
    if former := column.renamed_from:
        others = (other for other in table.columns if other is not column)
        names = {name.casefold() for other in others for name in (other.name, other.renamed_from) if name}
        if former.casefold() in names | audit:
            yield f"'{column.name}' cannot be renamed from '{former}', which another column claims. Change one."


def _used(column: ColumnSpec, *names: str) -> list[str]:
    return [name for name in names if getattr(column, name)]
