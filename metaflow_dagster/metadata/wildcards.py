"""Expands `schema.*` rows into tables. The names that a source holds are data, and only ever stay text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from metaflow_dagster.metadata.problems import Problems
from metaflow_dagster.metadata.source_cells import by_name
from metaflow_dagster.metadata.specs import ColumnSpec, TableSpec


@dataclass(frozen=True)
class FoundTable:
    """A value of `{table}` that a dataset holds."""

    name: str
    primary_key: tuple[str, ...] = ()


def is_wildcard(name: str) -> bool:
    return name.partition(".")[2] == "*"


def wildcard_of(name: str) -> str:
    """The `schema.*`, in lower case, that could stand for this table."""
    return f"{name.partition('.')[0].casefold()}.*"


class Expansion:
    """The tables of tables.csv by lower-case name, with each wildcard's tables in place of it."""

    def __init__(self, rows: Sequence[TableSpec], found: Mapping[str, Sequence[FoundTable]], problems: Problems):
        self.tables = {row.name.casefold(): row for row in rows if not is_wildcard(row.name)}
        self.wildcards = {row.name.casefold(): row for row in rows if is_wildcard(row.name)}
        self.primary_keys: dict[str, tuple[str, ...]] = {}
        self._named = set(self.tables)
        self._problems = problems
        for table in list(self.tables.values()):
            self._pass_on(table)
        for name, tables in found.items():
            if (wildcard := self.wildcards.get(name.casefold())) and wildcard.dataset:
                for found_table in sorted(tables, key=lambda table: table.name):
                    self._add_found(wildcard, found_table)
        self.seen = frozenset(self.tables)  # the others are only promised

    def promise(self, name: str, asked: tuple[str, ...] = ()) -> bool:
        """Whether there is such a table. One that a wildcard may yet find is added, since another table needs it."""
        wildcard = self.wildcards.get(wildcard_of(name))
        if name.casefold() in self.tables or not wildcard or wildcard.name in asked or is_wildcard(name):
            return name.casefold() in self.tables
        own = name.partition(".")[2]
        if wildcard.source_table:
            self.promise(wildcard.source_table.removesuffix("*") + own, (*asked, wildcard.name))
        elif own:
            self._add(wildcard, own)
        return name.casefold() in self.tables

    def _add_found(self, wildcard: TableSpec, found: FoundTable) -> None:
        name = wildcard.name.removesuffix("*") + found.name
        if name.casefold() in self._named:
            return
        if (twin := self.tables.get(name.casefold())) and twin.name != name:
            spellings = (*(twin.case_collisions or [twin.parameters["table"]]), found.name)
            self.tables[name.casefold()] = replace(twin, case_collisions=spellings)
        elif found.name in ("", "*"):
            self._problems.add(wildcard.place, f"the source has a table named '{found.name}'. Rename it there.")
        else:
            self.primary_keys[name.casefold()] = found.primary_key
            self._add(wildcard, found.name)

    def _add(self, wildcard: TableSpec, own: str, source: str | None = None) -> None:
        name = wildcard.name.removesuffix("*") + own
        if name.casefold() not in self.tables:
            parameters = {**wildcard.parameters, "table": own}
            for_target = {"table": own, **wildcard.target_parameters}
            table = replace(wildcard, name=name, source_table=source, parameters=parameters)
            self.tables[name.casefold()] = replace(table, target_parameters=for_target)
            self._pass_on(table)

    def _pass_on(self, table: TableSpec) -> None:
        for wildcard in self.wildcards.values():
            if (wildcard.source_table or "").casefold() == wildcard_of(table.name):
                self._add(wildcard, table.name.partition(".")[2], table.name)


def with_primary_key(table: TableSpec, primary_key: Sequence[str]) -> TableSpec:
    """A merge that declares no business key, keyed by these source columns."""
    if table.load != "merge" or table.business_key or not primary_key:
        return table
    key = [_key_column(table, name) for name in primary_key]
    names = {column.name for column in key}
    surrogate = [column for column in table.columns if column.key]
    others = [column for column in table.columns if not column.key and column.name not in names]
    return replace(table, columns=(*surrogate, *key, *others))


def _key_column(table: TableSpec, name: str) -> ColumnSpec:
    for column in table.columns:
        sources = [selector.value for part in column.source for selector in part if selector.kind == "name"]
        if not column.key and name.casefold() in map(str.casefold, sources or [column.name]):
            return replace(column, key="business")
    return ColumnSpec(name, key="business", source=(by_name(name),), place=table.place)
