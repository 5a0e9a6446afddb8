"""Expands the `schema.*` rows of tables.csv, called wildcards, into tables.

The names that a source holds are data, so they are never read as patterns or parameters.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from metaflow_dagster.metadata.problems import Problems
from metaflow_dagster.metadata.source_cells import by_name
from metaflow_dagster.metadata.specs import ColumnSpec, TableSpec


@dataclass(frozen=True)
class FoundTable:
    """A table that a wildcard found in its source. `name` is the value of `{table}`."""

    name: str
    primary_key: tuple[str, ...] = ()


def is_wildcard(name: str) -> bool:
    return name.partition(".")[2] == "*"


def wildcard_of(name: str) -> str:
    """Returns the `schema.*`, in lower case, that could stand for this table."""
    return f"{name.partition('.')[0].casefold()}.*"


class Expansion:
    """The rows of tables.csv with their wildcards expanded. `tables` and `wildcards` are by lower-case name."""

    def __init__(self, rows: Sequence[TableSpec], found: Mapping[str, Sequence[FoundTable]], problems: Problems):
        self.tables = {row.name.casefold(): row for row in rows if not is_wildcard(row.name)}
        self.wildcards = {row.name.casefold(): row for row in rows if is_wildcard(row.name)}
        self.primary_keys: dict[str, tuple[str, ...]] = {}
        self._named = set(self.tables)
        self._problems = problems
        for table in list(self.tables.values()):
            self._add_dependents(table)
        for name, tables in found.items():
            if (wildcard := self.wildcards.get(name.casefold())) and wildcard.dataset:
                for found_table in sorted(tables, key=lambda table: table.name):
                    self._add_found(wildcard, found_table)
        self.confirmed = frozenset(self.tables)  # tables added later are assumed to exist: see `require_table`

    def require_table(self, name: str, visited: tuple[str, ...] = ()) -> bool:
        """Returns whether there is such a table. If a wildcard may yet find it, it is assumed to exist and is added."""
        wildcard = self.wildcards.get(wildcard_of(name))
        if name.casefold() in self.tables or not wildcard or wildcard.name in visited or is_wildcard(name):
            return name.casefold() in self.tables
        bare_name = name.partition(".")[2]
        if wildcard.source_table:
            self.require_table(wildcard.source_table.removesuffix("*") + bare_name, (*visited, wildcard.name))
        elif bare_name:
            self._add(wildcard, bare_name)
        return name.casefold() in self.tables

    def _add_found(self, wildcard: TableSpec, found: FoundTable) -> None:
        """Adds a table that a wildcard found, unless it has a row of its own. Notes names that differ only in case."""
        name = wildcard.name.removesuffix("*") + found.name
        if name.casefold() in self._named:
            return
        if (other := self.tables.get(name.casefold())) and other.name != name:
            spellings = (*(other.case_collisions or [other.parameters["table"]]), found.name)
            self.tables[name.casefold()] = replace(other, case_collisions=spellings)
        elif found.name in ("", "*"):
            self._problems.add(wildcard.place, f"the source has a table named '{found.name}'. Rename it there.")
        else:
            self.primary_keys[name.casefold()] = found.primary_key
            self._add(wildcard, found.name)

    def _add(self, wildcard: TableSpec, bare_name: str, source: str | None = None) -> None:
        """Adds one table of a wildcard, with the tables that it feeds."""
        name = wildcard.name.removesuffix("*") + bare_name
        if name.casefold() not in self.tables:
            parameters = {**wildcard.parameters, "table": bare_name}
            for_target = {"table": bare_name, **wildcard.target_parameters}
            table = replace(wildcard, name=name, source_table=source, parameters=parameters)
            self.tables[name.casefold()] = replace(table, target_parameters=for_target)
            self._add_dependents(table)

    def _add_dependents(self, table: TableSpec) -> None:
        """Adds a table for each wildcard whose source covers this one: `dw.a` for `staging.a`."""
        for wildcard in self.wildcards.values():
            if (wildcard.source_table or "").casefold() == wildcard_of(table.name):
                self._add(wildcard, table.name.partition(".")[2], table.name)


def with_primary_key(table: TableSpec, primary_key: Sequence[str]) -> TableSpec:
    """Makes the source's primary key the business key of a `merge` table that declares none."""
    if table.load != "merge" or table.business_key or not primary_key:
        return table
    key = [_key_column(table, name) for name in primary_key]
    names = {column.name for column in key}
    surrogate = [column for column in table.columns if column.key]
    others = [column for column in table.columns if not column.key and column.name not in names]
    return replace(table, columns=(*surrogate, *key, *others))


def _key_column(table: TableSpec, name: str) -> ColumnSpec:
    """Returns the declared column that maps this source column, or a new one, as part of the business key."""
    for column in table.columns:
        sources = [selector.value for part in column.source for selector in part if selector.kind == "name"]
        if not column.key and name.casefold() in map(str.casefold, sources or [column.name]):
            return replace(column, key="business")
    return ColumnSpec(name, key="business", source=(by_name(name),), place=table.place)
