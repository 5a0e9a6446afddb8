"""Binds the columns that the seeds name, and the table's conditions, to a reading."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from metaflow_dagster.conform.feeds import BoundColumn, Feed, conversion_for
from metaflow_dagster.conform.formulas import Formula, bind_formula, names_in
from metaflow_dagster.conform.inference import NO_VALUES, widened_type
from metaflow_dagster.conform.sources import Sources
from metaflow_dagster.conform.widening import widen
from metaflow_dagster.errors import Held, MissingColumns
from metaflow_dagster.frames.names import CHANGED_AT, SEQUENCE, part_field, value_field
from metaflow_dagster.frames.reading import Reading, SourceColumn
from metaflow_dagster.metadata.column_types import BIGINT, BOOLEAN, TEXT, TIMESTAMP, ColumnType
from metaflow_dagster.metadata.specs import Alternatives, ColumnSpec, Selector, TableSpec

_MAP_OR_EXCUSE = "Correct the source, or in columns.csv give the new name in `source` or make the column optional."
_CORRECT_SQL = "Correct the source, or the name in the SQL."


@dataclass
class Binder:
    """Notes every missing column before `check` holds the delivery, so that one message names them all."""

    table: TableSpec
    reading: Reading
    sources: Sources
    stored: Mapping[str, ColumnType]  # by folded name
    used: set[int] = field(default_factory=set)
    _missing: list[tuple[Alternatives, str, str]] = field(default_factory=list)

    def column(self, spec: ColumnSpec) -> BoundColumn:
        position, formula = (None, self._expression(spec)) if spec.expression else (self._source(spec, 0), None)
        source = None if position is None else self.sources.columns[position]
        own = formula.type if formula else (source.type or (NO_VALUES if source.numeric else TEXT)) if source else None
        stored = self.stored.get(spec.name.casefold()) or self.stored.get((spec.renamed_from or "").casefold())
        if source and not source.type and stored and stored.kind != "text":
            own = stored  # a text file says nothing of types, so it is no reason to give one up
        if own and position is not None and not spec.type:
            own = widened_type(stored, own, self.reading, position)
        target = spec.type or (widen(stored, own) if own else stored or TEXT)
        conversion = conversion_for(
            self.table, target, spec.formats, source or self._staged(formula.positions if formula else ())
        )
        conversion, formula = replace(conversion, keeps_digits=bool(spec.key)), formula and formula.giving(target)
        feed = Feed(value_field(spec.name), spec.name, conversion, position, formula, bool(spec.key), spec.sensitive)
        feed = replace(feed, normalize=spec.normalize)
        return BoundColumn(spec if spec.type else replace(spec, type=target), (feed,))

    def reference(self, spec: ColumnSpec, parts: Sequence[ColumnSpec]) -> BoundColumn:
        given = 1 if spec.expression else len(spec.source) or 1
        if given != len(parts):
            raise Held(
                f"{self.sources.place}: '{spec.name}' gives {given} of the {len(parts)} parts of the business key of "
                f"{spec.references}. In columns.csv, give one source for each part, joined with ' + '."
            )
        feeds = tuple(self._part(spec, number, part) for number, part in enumerate(parts))
        if spec.optional and not all(feed.absent for feed in feeds):
            lacking = (n for n, feed in enumerate(feeds) if feed.absent and not parts[n].optional)
            self._missing += [(spec.source[n], f"'{spec.name}'", "Supply all its parts or none.") for n in lacking]
        return BoundColumn(replace(spec, type=spec.type or BIGINT), feeds)

    def condition(self, sql: str | None, title: str) -> Formula | None:
        formula = self._formula(sql, title, None) if sql else None
        if formula and formula.type != BOOLEAN:
            raise Held(
                f"{self.sources.place}: {title}, `{sql}`, gives {formula.type}, not true or false. "
                "Make it a comparison in tables.csv."
            )
        return formula

    def changed_at(self, columns: Sequence[BoundColumn]) -> Feed | None:
        """A source column is read with the formats of a column that it feeds."""
        if self.table.changed_at is None:
            return None
        if own := self._mapped(self.table.changed_at, columns, ("timestamp",)):
            conversion, formula = replace(own.conversion, type=TIMESTAMP), own.formula and own.formula.giving(TIMESTAMP)
            return replace(own, field=CHANGED_AT, conversion=conversion, formula=formula, key=False)
        position = self.setting(self.table.changed_at, "`changed_at`")
        feeds = (feed for column in columns for feed in column.feeds if feed.position == position)
        formats = next((feed.conversion.formats for feed in feeds if feed.conversion.formats), ())
        source = None if position is None else self.sources.columns[position]
        return Feed(CHANGED_AT, self.table.changed_at, conversion_for(self.table, TIMESTAMP, formats, source), position)

    def sequence(self, columns: Sequence[BoundColumn]) -> Feed | None:
        if self.table.sequence is None:
            return None
        if own := self._mapped(self.table.sequence, columns, ("int", "bigint", "decimal", "timestamp", "binary")):
            return replace(own, field=SEQUENCE, key=False)
        position = self.setting(self.table.sequence, "`sequence`")
        source = None if position is None else self.sources.columns[position]
        conversion = conversion_for(self.table, (source and source.type) or TEXT, (), source)
        return Feed(SEQUENCE, self.table.sequence, conversion, position)

    def _mapped(self, name: str, columns: Sequence[BoundColumn], kinds: Sequence[str]) -> Feed | None:
        """Finds the mapped column of this name. Unless it is of one of these kinds, a source column comes first."""
        feed = next((column.feeds[0] for column in columns if column.feeds[0].field == value_field(name)), None)
        fits = feed and (feed.conversion.type.kind in kinds or not self.sources.matches(Selector("name", name)))
        return feed if fits else None

    def setting(self, name: str, title: str) -> int | None:
        return self._find((Selector("name", name),), title, None, "Correct the source or tables.csv.")

    def check(self) -> None:
        if self._missing and self.sources.data:
            message = "\n".join(self.sources.missing(*missing, used=self.used) for missing in self._missing)
            raise MissingColumns(message, ("|".join(map(str, alternatives)) for alternatives, *_ in self._missing))

    def _part(self, spec: ColumnSpec, number: int, part: ColumnSpec) -> Feed:
        position, formula = (None, self._expression(spec)) if spec.expression else (self._source(spec, number), None)
        source = None if position is None else self.sources.columns[position]
        conversion = conversion_for(
            self.table,
            part.type or TEXT,
            spec.formats or part.formats,
            source or self._staged(formula.positions if formula else ()),
        )
        conversion, formula = replace(conversion, keeps_digits=True), formula and formula.giving(conversion.type)
        sensitive = spec.sensitive or part.sensitive
        feed = Feed(part_field(spec.name, number), spec.name, conversion, position, formula, bool(spec.key), sensitive)
        own = set(spec.normalize) - ({"upper", "lower"} if {"upper", "lower"} & set(part.normalize) else set())
        return replace(feed, normalize=(*own, *part.normalize))

    def _source(self, spec: ColumnSpec, part: int) -> int | None:
        alternatives = spec.source[part] if spec.source else (Selector("name", spec.name),)
        return self._find(alternatives, f"{self.table.name}.{spec.name}", spec, _MAP_OR_EXCUSE)

    def _expression(self, spec: ColumnSpec) -> Formula | None:
        return self._formula(spec.expression or "", f"the expression of '{spec.name}'", spec)

    def _formula(self, sql: str, title: str, spec: ColumnSpec | None) -> Formula | None:
        names = names_in(sql, title, self.sources.place)
        positions = {name: self._find((Selector("name", name),), title, spec, _CORRECT_SQL) for name in names}
        found = {name: position for name, position in positions.items() if position is not None}
        if len(found) < len(names):
            return None
        return bind_formula(
            sql, title, self.sources, found, conversion_for(self.table, source=self._staged(found.values()))
        )

    def _staged(self, positions: Iterable[int]) -> SourceColumn | None:
        """Finds the column whose notation an expression follows, unless it reads a time that is in UTC already."""
        inputs = [self.sources.columns[at] for at in positions]
        staged = (column for column in inputs if column.notation)
        return None if any(column.type == TIMESTAMP for column in inputs) else next(staged, None)

    def _find(self, alternatives: Alternatives, title: str, spec: ColumnSpec | None, remedy: str) -> int | None:
        position = self.sources.find(alternatives, title)
        optional = spec is not None and spec.optional
        if position is None:
            self._missing += [] if optional else [(alternatives, title, remedy)]
            return None
        self.used.add(position)
        if self.sources.columns[position].missing_in:
            rivals = {at for selector in alternatives for at in self.sources.matches(selector)} - {position}
            if rivals or not optional or self.table.load == "merge" or (spec and spec.key):
                raise self.sources.partly_missing(position, title)
        return position


def names_used(table: TableSpec) -> set[str]:
    selectors = (selector for spec in table.columns for alternatives in spec.source for selector in alternatives)
    own = (spec.name for spec in table.columns if not (spec.source or spec.expression or spec.key == "surrogate"))
    return {*own, *(selector.value for selector in selectors if selector.kind == "name")}
