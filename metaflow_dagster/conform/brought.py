"""The columns that a `*` rule or on_drift=add brings in under their own names."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from metaflow_dagster.conform.feeds import BoundColumn, Feed, conversion_for
from metaflow_dagster.conform.inference import Evidence, infer_types, widened_type
from metaflow_dagster.conform.likeness import bare
from metaflow_dagster.conform.sources import Sources, without_separators
from metaflow_dagster.errors import Held
from metaflow_dagster.frames.names import value_field
from metaflow_dagster.frames.reading import Reading
from metaflow_dagster.metadata.column_types import TEXT, ColumnType
from metaflow_dagster.metadata.origins import ANY
from metaflow_dagster.metadata.specs import ColumnSpec, Selector, TableSpec

_PLAIN = ColumnSpec("*")
_DELIMITED = re.compile(r"\.(csv|tsv|txt)(\.gz)?$", re.IGNORECASE)
_MAP_IT = "Map it in columns.csv under a name of its own, with `#{}` as its source, or leave it out with a pattern."


@dataclass(frozen=True)
class Bringer:
    table: TableSpec
    reading: Reading
    sources: Sources
    stored: Mapping[str, ColumnType]
    audit: Collection[str]

    def bring(self, spare: Collection[int], consulted: Collection[int]) -> list[BoundColumn]:
        """`spare` feed no declared column. Conditions have `consulted` some, which therefore are not drift."""
        earlier = self._earlier()
        rules = {at: rule for at in spare if (rule := self._rule_for(at, at in consulted, earlier))}
        names = self._names(rules, earlier)
        types = self._types(rules, names)
        brought = [self._column(rule, names[at], types[at], at) for at, rule in rules.items()]
        taken = set(names.values())
        return brought + [self._absent(name) for name in earlier if name not in taken]

    @property
    def _rules(self) -> tuple[ColumnSpec, ...]:
        return self.table.rules or (() if self.table.columns else (_PLAIN,))

    def _earlier(self) -> list[str]:
        """Stored columns that no row declares."""
        if not self._rules and self.table.on_drift != "add":
            return []
        reserved = self._reserved()
        return [name for name in self.stored if name.casefold() not in reserved]

    def _reserved(self) -> dict[str, str]:
        stored = {name.casefold() for name in self.stored}
        pending = (spec for spec in self.table.columns if spec.renamed_from and spec.name.casefold() not in stored)
        return {
            **{name.casefold(): f"the audit column '{name}'" for name in self.audit},
            **{(spec.renamed_from or "").casefold(): f"the column being renamed to '{spec.name}'" for spec in pending},
            **{spec.name.casefold(): f"the declared column '{spec.name}'" for spec in self.table.columns},
        }

    def _rule_for(self, at: int, consulted: bool, earlier: Collection[str]) -> ColumnSpec | None:
        column = self.sources.columns[at]
        for rule in self._rules if column.origin != "date" else ():
            selectors = rule.source[0] if rule.source else ()
            if not selectors or any(self._selects(selector, at) for selector in selectors):
                return rule
        if self.table.on_drift != "add" or column.origin != "data":
            return None
        return None if consulted and column.name.casefold() not in map(str.casefold, earlier) else _PLAIN

    def _selects(self, selector: Selector, at: int) -> bool:
        if selector.kind == "pattern":
            return re.search(selector.value, self.sources.columns[at].name) is not None
        return at in self.sources.matches(selector)

    def _names(self, positions: Collection[int], earlier: Collection[str]) -> dict[int, str]:
        reserved, names = self._reserved(), {at: self._own_name(at) for at in positions}
        taken: dict[str, int] = {}
        for at, name in names.items():
            rival = taken.setdefault(name.casefold(), at)
            if clash := reserved.get(name.casefold()) or (rival != at and self.sources.describe([rival])):
                place, column = self.sources.place, self.sources.describe([at])
                raise Held(f"{place}: {column} would take the name of {clash}. {_MAP_IT.format(at + 1)}")
        return _spelt_as_stored(_spelt_as_stored(names, earlier, exactly=True), earlier, exactly=False)

    def _own_name(self, at: int) -> str:
        if name := self.sources.columns[at].name:
            return name
        raise Held(f"{self.sources.place}: column #{at + 1} has values but no name. {_MAP_IT.format(at + 1)}")

    def _types(self, rules: Mapping[int, ColumnSpec], names: Mapping[int, str]) -> dict[int, ColumnType]:
        types, untyped = {}, {}
        for at, rule in rules.items():
            source, stored = self.sources.columns[at], self.stored.get(names[at])
            if rule.type or source.type or self._writes_text():
                types[at] = rule.type or widened_type(stored, source.type or TEXT, self.reading, at)
            else:
                conversion = conversion_for(self.table, TEXT, rule.formats, source)
                untyped[at] = Evidence(
                    replace(conversion, keeps_digits=stored is None or self._keeps_text(names[at])),
                    stored,
                    self._keeps_text(names[at]) and not rule.formats,
                )
        return types | infer_types(self.reading, untyped)

    def _keeps_text(self, name: str) -> bool:
        return ANY in self.table.keeps_text or bare(name) in map(bare, self.table.keeps_text)

    def _writes_text(self) -> bool:
        """A delimited target has no types, so its values stay as they were written."""
        target = self.table.target
        return target is not None and (
            target.format == "csv" if target.format else bool(_DELIMITED.search(target.path))
        )

    def _column(self, rule: ColumnSpec, name: str, target: ColumnType, at: int | None) -> BoundColumn:
        source = None if at is None else self.sources.columns[at]
        if at is not None and source and source.missing_in and (self.table.load == "merge" or rule.key):
            raise self.sources.partly_missing(at, self.table.name)
        selectors = ((Selector("name", source.name if source else name),),)
        spec = replace(rule, name=name, type=target, source=selectors, optional=True, renamed_from=None)
        conversion = conversion_for(self.table, target, rule.formats, source)
        feed = Feed(value_field(name), name, conversion, at, None, bool(rule.key), rule.sensitive, rule.normalize)
        return BoundColumn(spec, (feed,))

    def _absent(self, name: str) -> BoundColumn:
        rule = next((rule for rule in self._rules if rule.takes_source_column(name)), _PLAIN)
        return self._column(rule, name, self.stored[name], None)


def _spelt_as_stored(names: Mapping[int, str], stored: Collection[str], exactly: bool) -> dict[int, str]:
    """Gives a column a stored one's name where each is the other's only match, in any case or with any separators."""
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
