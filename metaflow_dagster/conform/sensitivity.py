"""Which columns hold sensitive values: those that the seeds mark, and all that share those values.

A mark travels in two steps. First upstream: whatever feeds a marked column is marked. Then downstream: whatever is
made from any of those is sensitive too, but marks nothing in turn. With only `dw.customer.email` marked:

    staging.customer."E-Mail"   sensitive, since it feeds email
    dw.customer.login           sensitive, if it is upper("E-Mail")
    mart.label.text             sensitive, if it is login || city
    dw.customer.city            not sensitive

Names are compared as `source` finds them, without case, spaces and punctuation.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import chain
from typing import TypeVar

from metaflow_dagster.conform.column_names import bare_name
from metaflow_dagster.conform.sql_engine import SqlError
from metaflow_dagster.conform.sql_rewrite import column_names
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.graph import reach
from metaflow_dagster.metadata.lineage import source_origins
from metaflow_dagster.metadata.name_checks import VIEW_SUFFIX
from metaflow_dagster.metadata.origins import ANY, ColumnOrigins, Origin, whole_table
from metaflow_dagster.metadata.specs import ColumnSpec, Selector

T = TypeVar("T")


class Sensitivity:
    """Tells which columns are sensitive, for one state of the seeds and the ledger.

    `seen` gives the names of the columns that a table's source last had, or None before its first load. `dropped` gives
    a table's stored columns that were marked when they left the seeds.

    A method that asks about a source takes its `source_label`, in which a table's name alone stands for its first
    source.
    """

    def __init__(
        self,
        catalog: Catalog,
        seen: Callable[[str], Sequence[str] | None],
        dropped: Callable[[str], Sequence[ColumnSpec]],
    ) -> None:
        self._catalog, self._seen, self._dropped = catalog, cache(seen), cache(dropped)
        self._asking: set[tuple[str, str, str]] = set()
        self._declared, self._used = cache(self._declared_columns), cache(self._used_inputs)
        self._spellings = cache(lambda table: {_name_key(name): name for name in self._seen(table) or ()})
        self._marked, self._wanted = cache(self._marked_selectors), cache(self._marked_origins)
        self.source_of = cache(self._source_of)

    def takers(self, table: str) -> list[str]:
        """Lists the table's dependents, and the tables whose dataset is its target."""
        return [*self._catalog.dependents(table), *map(self._table, self._catalog.shared_data.readers_of_target(table))]

    def _table(self, label: str) -> str:
        return self._catalog.source(label).name

    def _labels(self, table: str) -> list[str]:
        return [own.source_label for own in self._catalog.table(table).by_source]

    def related(self, table: str) -> list[str]:
        """Lists the tables with which this one may share values, through any number of others."""
        catalog, shared = self._catalog, self._catalog.shared_data

        def neighbours(name: str) -> list[str]:
            steps = (shared.readers_of_source, shared.writers_of_source)
            sharing = (other for label in self._labels(name) for step in steps for other in step(label))
            return [*catalog.sources(name), *self.takers(name), *map(self._table, sharing)]

        return reach([table], neighbours)

    def may_reach(self, table: str) -> bool:
        """Tells quickly whether any column could be sensitive: a related table or its parent has a mark."""
        specs = list(map(self._catalog.table, self.related(table)))
        keys = (
            part
            for spec in specs
            for parent in self._catalog.parents(spec.name)
            for part in self._catalog.key_parts(parent)
        )
        own = (column for spec in specs for column in (*spec.columns, *spec.rules, *self._dropped(spec.name)))
        return any(column.sensitive for column in chain(own, keys))

    def of_column(self, table: str, name: str) -> bool:
        """Whether a column of the table is sensitive."""
        column = self._declared(table).get(_name_key(name))
        if self._is_marked(table, name):
            return True
        if column and column.hashed:  # a guess at the business key could be checked against it
            return any(self.of_column(table, part.name) for part in self._catalog.table(table).business_key)
        if column and column.references and self._hides_parents_key(column):
            return False
        return any(self.of_source_column(own, each) for own in self._labels(table) for each in self.inputs(own, name))

    def of_source_column(self, table: str, name: str) -> bool:
        """Whether a column of the table's source is sensitive, even if the table does not load it."""
        if any(self._feeds_mark(reader, name) for reader in self._catalog.shared_data.readers_of_source(table)):
            return True
        return self._unless_circular(
            "source", table, name, lambda: any(map(self.of_origin, self.source_of(table).origins(name)))
        )

    def applied(self, table: str, columns: Iterable[ColumnSpec]) -> list[ColumnSpec]:
        """Gives the columns with `sensitive` set on each that is."""
        return [replace(c, sensitive=True) if self.of_column(table, c.name) else c for c in columns]

    def column(self, table: str, name: str) -> ColumnSpec:
        """Gives a column as the seeds declare it or last did, or as `*` maps it."""
        rule = next(iter(self._rules_for(table, name)), ColumnSpec(name))
        return self._declared(table).get(_name_key(name)) or replace(
            rule, name=name, source=((Selector("name", name),),)
        )

    def inputs(self, table: str, name: str) -> list[str]:
        """Names the source columns that a column is made from: of several alternatives, those that the source has."""
        column, spellings = self._declared(table).get(_name_key(name)), self._spellings(table)
        if column is None and self._catalog.source(table).source_name:  # only the first source brings columns
            return []
        groups = [[Selector("name", name)]] if column is None else _groups(column)
        inputs = []
        for group in groups:
            names = list(self._inputs(table, group))
            inputs += [spellings[_name_key(each)] for each in names if _name_key(each) in spellings] or names
        return list(dict.fromkeys(inputs))

    # Downstream

    def of_origin(self, origin: Origin) -> bool:
        """Whether a column that a query reads is sensitive."""
        if (table := table_of(self._catalog, origin)) is None:
            return False
        if origin.column != ANY:
            return self.of_column(table, origin.column)
        declared = self._declared(table)
        auto_mapped = (name for name in self._seen(table) or () if self._is_auto_mapped(table, name))
        return any(self.of_column(table, name) for name in (*(c.name for c in declared.values()), *auto_mapped))

    def _hides_parents_key(self, reference: ColumnSpec) -> bool:
        """Tells whether a reference holds a surrogate key in place of a sensitive business key."""
        parent = self._catalog.table(reference.references or "")
        counted = parent.surrogate_key and not parent.has_hash_key
        return bool(counted) and any(part.sensitive for part in self._catalog.key_parts(parent.name))

    # Upstream

    def _is_marked(self, table: str, name: str) -> bool:
        """Whether the seeds mark the column, or it feeds one that they mark in a table downstream."""
        if self.column(table, name).sensitive:
            return True
        table = self._table(table)
        takers = [label for taker in self.takers(table) for label in self._labels(taker)]
        return self._unless_circular(
            "mark", table, name, lambda: any(self._takes_marked(t, table, name) for t in takers)
        )

    def _takes_marked(self, dependent: str, table: str, name: str) -> bool:
        """Tells whether a dependent table makes a marked column from this column of the table."""
        if not self._wanted(dependent).isdisjoint([(table, _name_key(name)), (table, ANY)]):
            return True
        passed_on = (origin for origin in self.source_of(dependent).origins(name) if origin.column == name.casefold())
        is_passed_on = any(origin.copied and table_of(self._catalog, origin) == table for origin in passed_on)
        return is_passed_on and self._feeds_mark(dependent, name)

    def _marked_origins(self, table: str) -> set[tuple[str | None, str]]:
        """Finds the columns of other tables that, through this table's source, go into its marked columns."""
        result = self.source_of(table)
        asked = [selector.value for selector in self._marked(table)[1] if selector.kind == "name"]
        names = {_name_key(name): name for name in (*asked, *(self._seen(table) or ()), *result.named)}

        def behind(names: Iterable[str]) -> set[tuple[str | None, str]]:
            return {(table_of(self._catalog, o), _name_key(o.column)) for name in names for o in result.origins(name)}

        sources = map(self._catalog.table, self._catalog.sources(self._table(table)))
        keys = behind(self._key_inputs(table)) | {(s.name, _name_key(k.name)) for s in sources for k in s.business_key}
        marked = (behind([name]) for name in names.values() if self._feeds_mark(table, name))
        return {origin for origins in marked for origin in _without_keys(origins, keys)}

    def _feeds_mark(self, table: str, name: str) -> bool:
        """Whether a column of the table's source goes into a marked column of the table."""
        names, selectors = self._marked(table)
        if _name_key(name) in names:
            return True
        # Until a table has seen its source, any column may be the one at a position.
        if self._seen(table) is None and any(selector.kind == "position" for selector in selectors):
            return True
        if any(_matches(selector, name) for selector in selectors):
            return True
        return self._is_auto_mapped(table, name) and self._is_marked(table, name)

    def _marked_selectors(self, table: str) -> tuple[set[str], list[Selector]]:
        """Gives the source columns behind the marked declared columns: their names, and their selectors."""
        names, selectors, keys = set[str](), list[Selector](), set(map(_name_key, self._key_inputs(table)))
        for column in self._declared(table).values():
            for group in self._marked_groups(table, column):
                inputs = set(map(_name_key, self._inputs(table, group)))
                names |= (inputs := _without_keys(inputs, keys) if column.expression else inputs)
                selectors += [s for s in group if s.kind != "name" or _name_key(s.value) in inputs]
        return names, selectors

    def _marked_groups(self, table: str, column: ColumnSpec) -> Iterator[Sequence[Selector]]:
        """Yields a column's selectors that carry a mark: its own, or that of a part of its parent's key."""
        if self._is_marked(table, column.name):
            yield _selectors(column)
        elif column.references:
            given = [_selectors(column)] if column.expression else column.source
            parts = self._catalog.key_parts(column.references)
            yield from (group for group, part in zip(given, parts, strict=False) if part.sensitive)

    # What feeds what

    def _declared_columns(self, table: str) -> dict[str, ColumnSpec]:
        """Gives all the table's columns, of which those that another source feeds are made from nothing."""
        own = self._catalog.source(table)
        key = {column.name: column for column in own.business_key}
        columns = [
            key.get(c.name, c) if c.key or c.from_source == own.source_name else replace(c, source=(), expression=None)
            for c in (*self._dropped(own.name), *self._catalog.table(own.name).columns)
        ]
        former = {_name_key(column.renamed_from): column for column in columns if column.renamed_from}
        return former | {_name_key(column.name): column for column in columns}

    def _inputs(self, table: str, selectors: Iterable[Selector]) -> Iterator[str]:
        """Yields the names of the source columns that the selectors stand for."""
        seen = self._seen(table) or ()
        for selector in selectors:
            if selector.kind == "name":
                yield selector.value
            elif selector.kind == "position":
                yield from seen[int(selector.value) - 1 : int(selector.value)]
            else:
                yield from (name for name in seen if _matches(selector, name))

    def _key_inputs(self, table: str) -> list[str]:
        key = self._catalog.source(table).business_key
        return [name for column in key for name in self._inputs(table, _selectors(column))]

    def _used_inputs(self, table: str) -> set[str]:
        columns = self._catalog.source(table).columns
        return {_name_key(name) for column in columns for name in self._inputs(table, _selectors(column))}

    def _rules_for(self, table: str, name: str) -> list[ColumnSpec]:
        """Gives the `*` row that maps a column of this name, if any does."""
        rules = self._catalog.source(table).rules
        return [rule for rule in rules if self._selects(table, rule, name)][:1]

    def _selects(self, table: str, rule: ColumnSpec, name: str) -> bool:
        selectors = _selectors(rule)
        by_name = _name_key(name) in map(_name_key, self._inputs(table, selectors))
        return not selectors or by_name or any(_matches(selector, name) for selector in selectors)

    def _is_auto_mapped(self, table: str, name: str) -> bool:
        """Whether `*` or on_drift=add makes a column of this column of the source."""
        adds = self._catalog.source(table).on_drift == "add" or self._rules_for(table, name)
        return bool(adds) and _name_key(name) not in self._used(table)

    def _source_of(self, table: str) -> ColumnOrigins:
        """Traces what the columns of the table's source are made from."""
        if writers := self._catalog.shared_data.writers_of_source(table):
            return whole_table(writers[0])
        sources = self._catalog.sources(self._table(table))
        result = source_origins(self._catalog.source(table), self._catalog.settings)
        return result.resolved(lambda name: any(self._has_column(source, name) for source in sources))

    def _has_column(self, table: str, name: str) -> bool:
        is_seen = _name_key(name) in self._spellings(table)
        return _name_key(name) in self._declared(table) or (is_seen and self._is_auto_mapped(table, name))

    def _unless_circular(self, question: str, table: str, name: str, answer: Callable[[], bool]) -> bool:
        """Gives the answer, or False if the question is open already. Through files, tables can form a circle."""
        if (asked := (question, table, name)) in self._asking:
            return False
        self._asking.add(asked)
        try:
            return answer()
        finally:
            self._asking.remove(asked)


def table_of(catalog: Catalog, origin: Origin) -> str | None:
    """Finds the table of the seeds that a query reads, itself or through its view."""
    found = catalog.find(origin.table) or catalog.find(origin.table.removesuffix(VIEW_SUFFIX))
    return found.name if found else None


def _without_keys(inputs: set[T], keys: Collection[T]) -> set[T]:
    """Leaves the business key out of several inputs: `code || email` is sensitive for the email, and marks no code."""
    return inputs.difference(keys) or inputs


def _selectors(column: ColumnSpec) -> list[Selector]:
    return [selector for alternatives in _groups(column) for selector in alternatives]


def _groups(column: ColumnSpec) -> Sequence[Sequence[Selector]]:
    """Gives, for each source column that a column needs, the ways to find it."""
    if not column.expression:
        return column.source
    with suppress(SqlError):  # which holds the delivery
        return [[Selector("name", name)] for name in column_names(column.expression)]
    return []


def _matches(selector: Selector, name: str) -> bool:
    """Tells whether a pattern selects the name, in any case, since a query's columns are traced in lower case."""
    return selector.kind == "pattern" and re.search(selector.value, name, re.IGNORECASE) is not None


def _name_key(name: str) -> str:
    return bare_name(name) or name
