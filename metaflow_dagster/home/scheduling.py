"""Tells an orchestrator which tables to load together. `loading/batches.py` orders them within a run."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from graphlib import CycleError, TopologicalSorter

from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.graph import reach
from metaflow_dagster.metadata.relatives import Lineage, followers
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.sources.queries import is_polled

Group = tuple[str, ...]


def tables_to_load(
    catalog: Catalog, due: Iterable[str], queued: Collection[str], unready: Collection[str]
) -> list[str]:
    """Lists the tables for the next run: those that are `due`, and those that their loads may feed or unblock.

    `queued` tables have deliveries that wait for another table. `unready` ones are left out.
    """
    lineage = Lineage(catalog)

    def affected(name: str) -> list[str]:
        beside = (*lineage.family(name), *catalog.upstream(name), *catalog.children(name))
        others = [*followers(catalog, name), *(other for other in beside if other in queued)]
        return [other for other in others if other not in unready]

    return _in_load_order(catalog, reach((name for name in due if name not in unready), affected))


def tables_in_step(catalog: Catalog, tables: Iterable[str]) -> list[str]:
    """Lists the tables, with all others that must load for them to get through every pending date."""
    lineage = Lineage(catalog)
    return _in_load_order(catalog, reach(tables, lambda name: [*lineage.family(name), *lineage.needs(name)]))


def tables_downstream(catalog: Catalog, tables: Iterable[str]) -> list[str]:
    """Lists the tables, those that load date by date with them, and all that wait for any of these."""
    lineage = Lineage(catalog)
    return _in_load_order(catalog, reach(tables, lambda name: [*lineage.family(name), *catalog.children(name)]))


def tables_touched(catalog: Catalog, tables: Collection[str]) -> list[str]:
    """Lists the tables whose status may change when these load: those downstream, and parents, by inferred members."""
    return _in_load_order(catalog, [*tables_downstream(catalog, tables), *reach(tables, catalog.parents)])


def groups(catalog: Catalog) -> dict[Group, list[Group]]:
    """Splits the active tables into groups that can load on different hosts, each with those that must finish first.

    Tables that load date by date together share a group, and so do groups that would wait for each other.
    """
    tables, lineage = [table.name for table in catalog.select(())], Lineage(catalog)
    before: dict[str, list[str]] = defaultdict(list)
    for name in tables:
        before[name] += [*catalog.upstream(name), *catalog.earlier_stages(name), *catalog.checked_against(name)]
        for follower in followers(catalog, name):
            before[follower].append(name)
    group_of = {name: tuple(sorted(lineage.family(name))) for name in tables}
    while True:
        graph = {
            group: sorted({group_of[other] for name in group for other in before[name] if other in group_of} - {group})
            for group in group_of.values()
        }
        try:
            return {group: graph[group] for group in TopologicalSorter(graph).static_order()}
        except CycleError as cycle:
            joined = tuple(sorted({name for group in cycle.args[1] for name in group}))
            group_of |= dict.fromkeys(joined, joined)


def reads_database(table: TableSpec) -> bool:
    return any(dataset.is_polled for dataset in table.datasets)


def is_scheduled(table: TableSpec, catalog: Catalog) -> bool:
    """Whether it must load on a schedule, because only reading its source can tell whether that has changed."""
    return reads_database(table) or any(is_polled(own, catalog.with_one_source(own)) for own in table.by_source)


def _in_load_order(catalog: Catalog, names: Iterable[str]) -> list[str]:
    chosen = set(names)
    return [name for name, table in catalog.tables.items() if name in chosen and table.active]
