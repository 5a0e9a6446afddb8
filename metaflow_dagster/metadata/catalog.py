"""The catalog: every table with its columns, validated and in load order. Also selects tables from it."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property
from types import MappingProxyType

from metaflow_dagster.errors import UsageError
from metaflow_dagster.metadata.assembly import assemble
from metaflow_dagster.metadata.check_rows import CheckSpec, checks_by_table
from metaflow_dagster.metadata.graph import Graph, with_checks
from metaflow_dagster.metadata.lineage import source_tables
from metaflow_dagster.metadata.placeholders import fill_known
from metaflow_dagster.metadata.problems import Problems, table_hint
from metaflow_dagster.metadata.references import key_parts
from metaflow_dagster.metadata.seeds import Seeds, fingerprint
from metaflow_dagster.metadata.settings import Settings
from metaflow_dagster.metadata.specs import ColumnSpec, DatasetSpec, TableSpec
from metaflow_dagster.metadata.views import ViewQueries, ViewSpec, resolved_views
from metaflow_dagster.metadata.wildcards import FoundTable

__all__ = ["Catalog", "FoundTable", "build_catalog"]

_SELECTOR = re.compile(r"(?:([0-9]*)(\+))?(.*?)(?:(\+)([0-9]*))?", re.DOTALL)


@dataclass(frozen=True)
class Catalog:
    """The validated seeds, with `schema.*` rows expanded. `tables` is in load order. Its methods ignore case."""

    settings: Settings
    datasets: Mapping[str, DatasetSpec]
    tables: Mapping[str, TableSpec]
    fingerprint: str  # changes with the seeds, and with what their wildcards found
    _graph: Graph = field(repr=False)
    _checks: Mapping[str, tuple[CheckSpec, ...]] = field(repr=False)
    views: tuple[ViewSpec, ...]

    def table(self, name: str) -> TableSpec:
        """Returns the table of this name, or raises a `UsageError` that suggests another."""
        if name.casefold() not in self._by_lower_name:
            nearest = table_hint(name, self.tables, "`mfd status` lists them all.")
            raise UsageError(f"There is no table '{name}'.{nearest}")
        return self._by_lower_name[name.casefold()]

    def find(self, name: str) -> TableSpec | None:
        return self._by_lower_name.get(name.casefold())

    def sources(self, name: str) -> tuple[str, ...]:
        """The tables that it reads, as its source or through a `warehouse` dataset."""
        return self._graph.sources[self.table(name).name]

    def dependents(self, name: str) -> tuple[str, ...]:
        """The tables that read it."""
        return self._graph.dependents[self.table(name).name]

    def parents(self, name: str) -> tuple[str, ...]:
        """The tables that it references, which may include itself."""
        return self._graph.parents[self.table(name).name]

    def children(self, name: str) -> tuple[str, ...]:
        """The tables that reference it."""
        return self._graph.children[self.table(name).name]

    def upstream(self, name: str) -> tuple[str, ...]:
        """The tables that must load first: its sources and its parents, less any parent that would close a cycle."""
        return self._graph.upstream[self.table(name).name]

    def earlier_stages(self, name: str) -> tuple[str, ...]:
        """The tables in lower stages of its project. They load first, but it does not depend on them."""
        table = self.table(name)
        if table.stage is None:
            return ()
        peers = (other for other in self.tables.values() if other.project == table.project)
        return tuple(other.name for other in peers if other.stage is not None and other.stage < table.stage)

    def checks(self, name: str) -> tuple[CheckSpec, ...]:
        """Its rows of checks.csv."""
        return self._checks.get(self.table(name).name, ())

    def views_of(self, name: str) -> list[ViewSpec]:
        """The views of views.csv that read it."""
        return [view for view in self.views if name in view.reads]

    def checked_against(self, name: str) -> tuple[str, ...]:
        """The other tables that its checks read, and that load before it. A hold on one of them does not stop it."""
        return self._graph.checked_against.get(self.table(name).name, ())

    def key_parts(self, name: str) -> tuple[ColumnSpec, ...]:
        """The business key, with each reference in it replaced by its parent's parts."""
        return key_parts(self.table(name), self._by_lower_name)

    def source(self, label: str) -> TableSpec:
        """Returns a table as one of its sources feeds it. `label` is a `TableSpec.source_label`."""
        return self._later_sources.get(label) or self.table(label).for_source("")

    @cached_property
    def _later_sources(self) -> dict[str, TableSpec]:
        return {own.source_label: own for table in self.tables.values() for own in table.by_source[1:]}

    def with_one_source(self, own: TableSpec) -> "Catalog":
        """Returns a catalog in which a table with several sources has only one. `own` is from its `by_source`."""
        if not self.table(own.name).later_sources:
            return self
        if (key := (own.name, own.source_name)) not in self._with_one_source:
            sources = source_tables(own, self._by_lower_name, self.settings, Problems())
            graph = replace(self._graph, sources={**self._graph.sources, own.name: sources})
            self._with_one_source[key] = replace(self, _graph=graph)
        return self._with_one_source[key]

    @cached_property
    def _with_one_source(self) -> dict[tuple[str, str], "Catalog"]:
        return {}

    def select(self, selectors: Sequence[str]) -> tuple[TableSpec, ...]:
        """The active tables that any selector names, in load order; all of them if there is no selector."""
        names = set().union(*(self._selected(selector) for selector in selectors)) if selectors else self.tables
        return tuple(table for name, table in self.tables.items() if name in names and table.active)

    def _selected(self, selector: str) -> set[str]:
        if selector.casefold() in self._by_lower_name:
            return {self.table(selector).name}
        return _select(selector, self.tables, self._graph)

    @cached_property
    def shared_data(self) -> "SharedData":
        return SharedData(self.tables.values())

    @cached_property
    def _by_lower_name(self) -> dict[str, TableSpec]:
        return {name.casefold(): table for name, table in self.tables.items()}


def build_catalog(seeds: Seeds, found: Mapping[str, Sequence[FoundTable]] = MappingProxyType({})) -> Catalog:
    """Builds the catalog, or raises `MetadataError`. `found` has the tables that each `schema.*` row stands for."""
    problems = Problems()
    queries = ViewQueries(seeds.views, seeds.settings)
    tables, graph = assemble(seeds.settings, seeds.tables, seeds.columns, queries, found, problems)
    checks = checks_by_table(seeds.checks, queries, tables, seeds.wildcards, seeds.settings, problems)
    views = resolved_views(seeds.views, tables, seeds.wildcards, seeds.settings, problems)
    problems.raise_any()
    reads = {name: tuple(dict.fromkeys(other for c in own for other in c.reads)) for name, own in checks.items()}
    graph = with_checks(graph, tables, reads, problems)
    tables = {name: tables[name] for name in graph.order}
    keys = [
        (name, [column.name for column in table.business_key], *table.case_collisions) for name, table in tables.items()
    ]
    return Catalog(seeds.settings, seeds.datasets, tables, fingerprint([seeds.fingerprint, keys]), graph, checks, views)


def _select(selector: str, tables: Mapping[str, TableSpec], graph: Graph) -> set[str]:
    """Returns the tables that one SELECT argument names: a name, a glob, `project:NAME` or `stage:N`.

    As in dbt, a `+` adds the tables upstream or downstream, a number beside it limits the steps, and a comma
    intersects.
    """
    if named := {name for name in tables if name.casefold() == selector.casefold()}:
        return named
    if "," in selector:
        return set.intersection(*(_select(side.strip(), tables, graph) for side in selector.split(",")))
    steps_up, up, core, down, steps_down = _split_selector(selector)
    names = _matching(core, tables)
    above = _within_steps(names, lambda name: graph.sources[name] + graph.parents[name], steps_up) if up else names
    below = (
        _within_steps(names, lambda name: graph.dependents[name] + graph.children[name], steps_down) if down else names
    )
    return above | below


def _split_selector(selector: str) -> tuple[str, ...]:
    """Splits `2+dw.sale+1` into `2`, `+`, `dw.sale`, `+` and `1`. Absent parts are empty."""
    found = _SELECTOR.fullmatch(selector)
    return found.groups("") if found else ("", "", selector, "", "")


def _matching(core: str, tables: Mapping[str, TableSpec]) -> set[str]:
    """Finds the tables that a selector without `+` names. Raises `UsageError` if there are none."""
    pattern = core.casefold()
    names = {name for name in tables if name.casefold() == pattern} or {
        name for name, table in tables.items() if any(fnmatchcase(x.casefold(), pattern) for x in _labels(table, core))
    }
    if not names:
        labels = {label for table in tables.values() for label in _labels(table, ":") + _labels(table, "")}
        raise UsageError(
            f"'{core}' selects no table.{table_hint(core, sorted(labels), '`mfd status` lists them all.')}"
        )
    return names


def _labels(table: TableSpec, core: str) -> list[str]:
    """Lists what `core` is matched against: the table's name or, if `core` has a colon, its project and stage."""
    if ":" not in core:
        return [table.name]
    groups = {"project": table.project, "stage": table.stage}
    return [f"{kind}:{value}" for kind, value in groups.items() if value is not None]


def _within_steps(names: set[str], neighbours: Callable[[str], Iterable[str]], steps: str) -> set[str]:
    """Returns `names` with all that is at most `steps` away from them. Empty `steps` means no limit."""
    reached, edge, taken = set(names), names, 0
    while edge and (not steps or taken < int(steps)):
        edge = {other for name in edge for other in neighbours(name)} - reached
        reached, taken = reached | edge, taken + 1
    return reached


class SharedData:
    """Finds the tables that read or write the same files, database table or query, even through different datasets.

    A reader is one source of a table, and goes by its `source_label`. For most tables that is the table's name.
    """

    def __init__(self, tables: Iterable[TableSpec]) -> None:
        self._reads: dict[str, object] = {}
        self._writes: dict[str, object] = {}
        self._readers: dict[object, list[str]] = defaultdict(list)
        self._writers: dict[object, list[str]] = defaultdict(list)
        for table in (own for spec in tables for own in spec.by_source):
            if table.dataset:
                self._reads[table.source_label] = address = _address(table.dataset, table.parameters)
                self._readers[address].append(table.source_label)
            if written := table.target or table.publish:
                self._writes[table.name] = address = _address(written, table.target_parameters)
                self._writers[address].append(table.name)

    def readers_of_source(self, table: str) -> list[str]:
        """The table, and the others that read its dataset."""
        return self._readers.get(self._reads.get(table), [table])

    def writers_of_source(self, table: str) -> list[str]:
        """The tables that write or publish the files that this table reads."""
        return self._writers.get(self._reads.get(table), [])

    def readers_of_target(self, table: str) -> list[str]:
        """The tables that read the files that this table writes or publishes."""
        return self._readers.get(self._writes.get(table), [])


def _address(dataset: DatasetSpec, parameters: Mapping[str, str]) -> tuple[str | None, ...]:
    """Identifies the data behind a dataset, whatever the dataset is called."""
    texts = (dataset.path, dataset.query, dataset.sheet, dataset.records)
    return dataset.connection.url, *(text and fill_known(text, parameters) for text in texts)
