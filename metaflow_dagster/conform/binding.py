"""Decides what fills each column of a table in one delivery: first the declared columns, then the auto-mapped ones."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from metaflow_dagster.conform.column_names import bare_name, without_separators
from metaflow_dagster.conform.conversion import Conversion
from metaflow_dagster.conform.expressions import BoundExpression, bind_expression, names_in
from metaflow_dagster.conform.inference import NO_VALUES, TypeEvidence, infer_types, widen, widened_type
from metaflow_dagster.conform.source_columns import SourceColumns
from metaflow_dagster.errors import Held, MissingColumns
from metaflow_dagster.frames.names import CHANGED_AT, SEQUENCE, part_field, value_field
from metaflow_dagster.frames.reading import Reading, SourceColumn
from metaflow_dagster.metadata.column_types import BIGINT, BOOLEAN, TEXT, TIMESTAMP, ColumnType
from metaflow_dagster.metadata.file_formats import known_format
from metaflow_dagster.metadata.origins import ANY
from metaflow_dagster.metadata.specs import Alternatives, ColumnSpec, Selector, TableSpec


@dataclass(frozen=True, eq=False)
class BoundField:
    """One field of the conformed rows, and what fills it: a source column, an expression or, with neither, NULL."""

    name: str
    column: str  # as a message names it
    conversion: Conversion
    position: int | None = None
    expression: BoundExpression | None = None
    key: bool = False
    sensitive: bool = False
    normalize: tuple[str, ...] = ()

    @property
    def positions(self) -> tuple[int, ...]:
        """The source columns that it reads."""
        return self.expression.positions if self.expression else () if self.position is None else (self.position,)

    @property
    def absent(self) -> bool:
        """Whether the delivery lacks what should fill it."""
        return self.position is None and self.expression is None


@dataclass(frozen=True)
class BoundColumn:
    """A column of the table, with the fields that carry its values."""

    spec: ColumnSpec  # with its type
    fields: tuple[BoundField, ...]  # one; for a reference, one per part of its parent's key


def conversion_for(
    table: TableSpec, target: ColumnType = TEXT, formats: tuple[str, ...] = (), source: SourceColumn | None = None
) -> Conversion:
    """Gives the conversion of a source column to `target`, by the dataset's `decimal` and `timezone`.

    Text that staging passed on follows the file that it came from. The path's {date} is in UTC already.
    """
    if source and source.notation:
        return Conversion(target, formats, source.notation.decimal, source.notation.timezone, source.canonical)
    if table.dataset is None or (source and source.origin == "date"):
        return Conversion(target, formats)
    canonical = source is not None and (source.canonical or (source.type or TEXT).kind != "text")
    return Conversion(target, formats, table.dataset.decimal, table.dataset.timezone, canonical)


_MAP_OR_MAKE_OPTIONAL = (
    "Correct the source, or in columns.csv give the new name in `source` or make the column optional."
)
_CORRECT_SQL = "Correct the source, or the name in the SQL."


@dataclass
class DeclaredColumnBinder:
    """Finds the source of each column that columns.csv names, and of the table's conditions and ordering.

    It notes every missing column until `hold_if_missing` is called, so that one message names them all.
    """

    table: TableSpec
    reading: Reading
    sources: SourceColumns
    stored: Mapping[str, ColumnType]  # by folded name
    used: set[int] = dataclasses.field(default_factory=set)
    _missing: list[tuple[Alternatives, str, str]] = dataclasses.field(default_factory=list)

    def column(self, spec: ColumnSpec) -> BoundColumn:
        """Binds a column that is not a reference. Unless it declares a type, its source and stored type decide."""
        position, expression = self._input(spec, 0)
        target = spec.type or self._undeclared_type(spec, position, expression)
        conversion = conversion_for(self.table, target, spec.formats, self._written_like(position, expression))
        field = BoundField(
            value_field(spec.name),
            spec.name,
            replace(conversion, keeps_digits=bool(spec.key)),
            position,
            expression and expression.for_type(target),
            bool(spec.key),
            spec.sensitive,
            spec.normalize,
        )
        return BoundColumn(spec if spec.type else replace(spec, type=target), (field,))

    def _undeclared_type(
        self, spec: ColumnSpec, position: int | None, expression: BoundExpression | None
    ) -> ColumnType:
        """Gives the stored type, widened to hold what the column's source or expression gives."""
        stored = self.stored.get(spec.name.casefold()) or self.stored.get((spec.renamed_from or "").casefold())
        if position is None:
            return widen(stored, expression.type) if expression else stored or TEXT
        source = self.sources.columns[position]
        if not source.type and stored and stored.kind != "text":
            return stored  # a text file says nothing of types, so it is no reason to give one up
        given = source.type or (NO_VALUES if source.numeric else TEXT)
        return widen(stored, widened_type(stored, given, self.reading, position))

    def reference(self, spec: ColumnSpec, parts: Sequence[ColumnSpec]) -> BoundColumn:
        """Binds a reference, with one field for each of the `parts` of its parent's business key."""
        given = 1 if spec.expression else len(spec.source) or 1
        if given != len(parts):
            raise Held(
                f"{self.sources.place}: '{spec.name}' gives {given} of the {len(parts)} parts of the business key of "
                f"{spec.references}. In columns.csv, give one source for each part, joined with ' + '."
            )
        fields = tuple(self._key_part(spec, number, part) for number, part in enumerate(parts))
        if spec.optional and not all(field.absent for field in fields):
            lacking = (n for n, field in enumerate(fields) if field.absent and not parts[n].optional)
            self._missing += [(spec.source[n], f"'{spec.name}'", "Supply all its parts or none.") for n in lacking]
        return BoundColumn(replace(spec, type=spec.type or BIGINT), fields)

    def condition(self, sql: str | None, title: str) -> BoundExpression | None:
        """Binds `where` or `deletes`, which must give true or false."""
        expression = self._bind_sql(sql, title, None) if sql else None
        if expression and expression.type != BOOLEAN:
            raise Held(
                f"{self.sources.place}: {title}, `{sql}`, gives {expression.type}, not true or false. "
                "Make it a comparison in tables.csv."
            )
        return expression

    def changed_at(self, columns: Sequence[BoundColumn]) -> BoundField | None:
        """Binds `changed_at`. If it names a source column, that is read with the formats of a column made from it."""
        if self.table.changed_at is None:
            return None
        if own := self._mapped(self.table.changed_at, columns, ("timestamp",)):
            conversion = replace(own.conversion, type=TIMESTAMP)
            expression = own.expression and own.expression.for_type(TIMESTAMP)
            return replace(own, name=CHANGED_AT, conversion=conversion, expression=expression, key=False)
        position = self.find_setting(self.table.changed_at, "`changed_at`")
        fields = (field for column in columns for field in column.fields if field.position == position)
        formats = next((field.conversion.formats for field in fields if field.conversion.formats), ())
        source = None if position is None else self.sources.columns[position]
        return BoundField(
            CHANGED_AT, self.table.changed_at, conversion_for(self.table, TIMESTAMP, formats, source), position
        )

    def sequence(self, columns: Sequence[BoundColumn]) -> BoundField | None:
        """Binds `sequence`, which may name a column of the table or of the source."""
        if self.table.sequence is None:
            return None
        if own := self._mapped(self.table.sequence, columns, ("int", "bigint", "decimal", "timestamp", "binary")):
            return replace(own, name=SEQUENCE, key=False)
        position = self.find_setting(self.table.sequence, "`sequence`")
        source = None if position is None else self.sources.columns[position]
        conversion = conversion_for(self.table, (source and source.type) or TEXT, (), source)
        return BoundField(SEQUENCE, self.table.sequence, conversion, position)

    def _mapped(self, name: str, columns: Sequence[BoundColumn], kinds: Sequence[str]) -> BoundField | None:
        """Finds the mapped column of this name. Unless it is of one of these kinds, a source column comes first."""
        field = next((column.fields[0] for column in columns if column.fields[0].name == value_field(name)), None)
        fits = field and (field.conversion.type.kind in kinds or not self.sources.matches(Selector("name", name)))
        return field if fits else None

    def find_setting(self, name: str, title: str) -> int | None:
        """Finds the source column that a cell of tables.csv names."""
        return self._find((Selector("name", name),), title, None, "Correct the source or tables.csv.")

    def hold_if_missing(self) -> None:
        """Holds the delivery if it lacks a column that is needed. A delivery with no columns at all lacks none."""
        if self._missing and self.sources.data:
            message = "\n".join(self.sources.missing_message(*missing, used=self.used) for missing in self._missing)
            raise MissingColumns(message, ("|".join(map(str, alternatives)) for alternatives, *_ in self._missing))

    def _key_part(self, spec: ColumnSpec, number: int, part: ColumnSpec) -> BoundField:
        """Binds one part of a parent's key, with the type and `normalize` that it has in the parent."""
        position, expression = self._input(spec, number)
        target, formats = part.type or TEXT, spec.formats or part.formats
        conversion = conversion_for(self.table, target, formats, self._written_like(position, expression))
        own = set(spec.normalize) - ({"upper", "lower"} if {"upper", "lower"} & set(part.normalize) else set())
        return BoundField(
            part_field(spec.name, number),
            spec.name,
            replace(conversion, keeps_digits=True),
            position,
            expression and expression.for_type(target),
            bool(spec.key),
            spec.sensitive or part.sensitive,
            (*own, *part.normalize),
        )

    def _input(self, spec: ColumnSpec, part: int) -> tuple[int | None, BoundExpression | None]:
        """Finds a column's source position or binds its expression. Gives neither if the source lacks a column."""
        if spec.expression:
            return None, self._bind_sql(spec.expression, f"the expression of '{spec.name}'", spec)
        alternatives = spec.source[part] if spec.source else (Selector("name", spec.name),)
        return self._find(alternatives, f"{self.table.name}.{spec.name}", spec, _MAP_OR_MAKE_OPTIONAL), None

    def _written_like(self, position: int | None, expression: BoundExpression | None) -> SourceColumn | None:
        """Gives the source column that tells how a field's numbers and times are written."""
        if position is not None:
            return self.sources.columns[position]
        return self._staged_input(expression.positions if expression else ())

    def _bind_sql(self, sql: str, title: str, spec: ColumnSpec | None) -> BoundExpression | None:
        """Binds SQL. Gives None if the source lacks a column that it reads."""
        names = names_in(sql, title, self.sources.place)
        positions = {name: self._find((Selector("name", name),), title, spec, _CORRECT_SQL) for name in names}
        found = {name: position for name, position in positions.items() if position is not None}
        if len(found) < len(names):
            return None
        return bind_expression(
            sql, title, self.sources, found, conversion_for(self.table, source=self._staged_input(found.values()))
        )

    def _staged_input(self, positions: Iterable[int]) -> SourceColumn | None:
        """Finds the column whose notation an expression follows, unless it reads a time that is in UTC already."""
        inputs = [self.sources.columns[at] for at in positions]
        staged = (column for column in inputs if column.notation)
        return None if any(column.type == TIMESTAMP for column in inputs) else next(staged, None)

    def _find(self, alternatives: Alternatives, title: str, spec: ColumnSpec | None, remedy: str) -> int | None:
        """Finds a source column and notes it as used, or else as missing unless `spec` is optional."""
        position = self.sources.find(alternatives, title)
        optional = spec is not None and spec.optional
        if position is None:
            self._missing += [] if optional else [(alternatives, title, remedy)]
            return None
        self.used.add(position)
        if self.sources.columns[position].missing_in:
            rivals = {at for selector in alternatives for at in self.sources.matches(selector)} - {position}
            if rivals or not optional or self.table.load == "merge" or (spec and spec.key):
                raise self.sources.partly_missing_error(position, title)
        return position


def names_used(table: TableSpec) -> set[str]:
    """Lists the source column names that the table's declared columns ask for."""
    selectors = (selector for spec in table.columns for alternatives in spec.source for selector in alternatives)
    own = (spec.name for spec in table.columns if not (spec.source or spec.expression or spec.key == "surrogate"))
    return {*own, *(selector.value for selector in selectors if selector.kind == "name")}


_ANY_COLUMN = ColumnSpec("*")
_MAP_IT = "Map it in columns.csv under a name of its own, with `#{}` as its source, or leave it out with a pattern."


@dataclass(frozen=True)
class AutoMapper:
    """Makes columns of the source columns that a `*` row or on_drift=add takes in under their own names."""

    table: TableSpec
    reading: Reading
    sources: SourceColumns
    stored: Mapping[str, ColumnType]
    audit: Collection[str]

    def map_columns(self, spare: Collection[int], consulted: Collection[int]) -> list[BoundColumn]:
        """Binds the auto-mapped columns, and as absent those that are stored but did not come.

        `spare` are the source columns that fill no declared column. Those that a condition has `consulted` are not
        drift, so on_drift=add leaves them out.
        """
        earlier = self._stored_auto_mapped()
        rules = {at: rule for at in spare if (rule := self._rule_for(at, at in consulted, earlier))}
        names = self._names(rules, earlier)
        types = self._types(rules, names)
        brought = [self._column(rule, names[at], types[at], at) for at, rule in rules.items()]
        taken = set(names.values())
        return brought + [self._absent(name) for name in earlier if name not in taken]

    @property
    def _rules(self) -> tuple[ColumnSpec, ...]:
        """The `*` rows. A table with no rows in columns.csv takes every column."""
        return self.table.rules or (() if self.table.columns else (_ANY_COLUMN,))

    def _stored_auto_mapped(self) -> list[str]:
        """Lists the stored columns that no row of columns.csv declares."""
        if not self._rules and self.table.on_drift != "add":
            return []
        reserved = self._reserved()
        return [name for name in self.stored if name.casefold() not in reserved]

    def _reserved(self) -> dict[str, str]:
        """Gives the names that an auto-mapped column may not take, each with its owner as a message names it."""
        stored = {name.casefold() for name in self.stored}
        pending = (spec for spec in self.table.columns if spec.renamed_from and spec.name.casefold() not in stored)
        return {
            **{name.casefold(): f"the audit column '{name}'" for name in self.audit},
            **{(spec.renamed_from or "").casefold(): f"the column being renamed to '{spec.name}'" for spec in pending},
            **{spec.name.casefold(): f"the declared column '{spec.name}'" for spec in self.table.columns},
        }

    def _rule_for(self, at: int, consulted: bool, earlier: Collection[str]) -> ColumnSpec | None:
        """Gives the `*` row that takes in a source column, or None if the column is left out."""
        column = self.sources.columns[at]
        for rule in self._rules if column.origin != "date" else ():
            selectors = rule.source[0] if rule.source else ()
            if not selectors or any(self._selects(selector, at) for selector in selectors):
                return rule
        if self.table.on_drift != "add" or column.origin != "data":
            return None
        return None if consulted and column.name.casefold() not in map(str.casefold, earlier) else _ANY_COLUMN

    def _selects(self, selector: Selector, at: int) -> bool:
        if selector.kind == "pattern":
            return re.search(selector.value, self.sources.columns[at].name) is not None
        return at in self.sources.matches(selector)

    def _names(self, positions: Collection[int], earlier: Collection[str]) -> dict[int, str]:
        """Names the new columns by source position. Holds the delivery if a name is taken."""
        reserved, names = self._reserved(), {at: self._own_name(at) for at in positions}
        taken: dict[str, int] = {}
        for at, name in names.items():
            rival = taken.setdefault(name.casefold(), at)
            if clash := reserved.get(name.casefold()) or (rival != at and self.sources.describe([rival])):
                place, column = self.sources.place, self.sources.describe([at])
                raise Held(f"{place}: {column} would take the name of {clash}. {_MAP_IT.format(at + 1)}")
        return _with_stored_names(_with_stored_names(names, earlier, exactly=True), earlier, exactly=False)

    def _own_name(self, at: int) -> str:
        if name := self.sources.columns[at].name:
            return name
        raise Held(f"{self.sources.place}: column #{at + 1} has values but no name. {_MAP_IT.format(at + 1)}")

    def _types(self, rules: Mapping[int, ColumnSpec], names: Mapping[int, str]) -> dict[int, ColumnType]:
        """Gives each column's type: its rule's, its source's, or else the one inferred from its values."""
        types, untyped = {}, {}
        for at, rule in rules.items():
            source, stored = self.sources.columns[at], self.stored.get(names[at])
            if rule.type or source.type or self._writes_text():
                types[at] = rule.type or widened_type(stored, source.type or TEXT, self.reading, at)
            else:
                conversion = conversion_for(self.table, TEXT, rule.formats, source)
                untyped[at] = TypeEvidence(
                    replace(conversion, keeps_digits=stored is None or self._keeps_text(names[at])),
                    stored,
                    self._keeps_text(names[at]) and not rule.formats,
                )
        return types | infer_types(self.reading, untyped)

    def _keeps_text(self, name: str) -> bool:
        """Tells whether a table downstream needs this column's text as it was written."""
        return ANY in self.table.keeps_text or bare_name(name) in map(bare_name, self.table.keeps_text)

    def _writes_text(self) -> bool:
        """Tells whether the target is a delimited file. That has no types, so values stay as they were written."""
        target = self.table.target
        return target is not None and known_format(target.path, target) == "csv"

    def _column(self, rule: ColumnSpec, name: str, target: ColumnType, at: int | None) -> BoundColumn:
        source = None if at is None else self.sources.columns[at]
        if at is not None and source and source.missing_in and (self.table.load == "merge" or rule.key):
            raise self.sources.partly_missing_error(at, self.table.name)
        selectors = ((Selector("name", source.name if source else name),),)
        spec = replace(rule, name=name, type=target, source=selectors, optional=True, renamed_from=None)
        conversion = conversion_for(self.table, target, rule.formats, source)
        field = BoundField(
            value_field(name), name, conversion, at, None, bool(rule.key), rule.sensitive, rule.normalize
        )
        return BoundColumn(spec, (field,))

    def _absent(self, name: str) -> BoundColumn:
        rule = next((rule for rule in self._rules if rule.takes_source_column(name)), _ANY_COLUMN)
        return self._column(rule, name, self.stored[name], None)


def _with_stored_names(names: Mapping[int, str], stored: Collection[str], exactly: bool) -> dict[int, str]:
    """Gives a column a stored one's name if each is the other's only match.

    If `exactly`, the names may differ only in case, and otherwise also in their separators.
    """
    key = str.casefold if exactly else without_separators
    waiting, new = defaultdict(list), defaultdict(list)
    for name in set(stored) - set(names.values()):
        waiting[key(name)].append(name)
    if not waiting:
        return dict(names)
    for at, name in names.items():
        if name not in stored:
            new[key(name)].append(at)
    pairs = ((positions, waiting[spelling]) for spelling, positions in new.items())
    return {**names, **{positions[0]: found[0] for positions, found in pairs if len(positions) == len(found) == 1}}
