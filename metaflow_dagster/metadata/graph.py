"""The dependencies between tables, and the load order that follows from them.

A table loads after its sources, its parents and the lower stages of its project.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from typing import TypeVar

from metaflow_dagster.metadata.problems import Problems
from metaflow_dagster.metadata.specs import TableSpec

Edges = Mapping[str, tuple[str, ...]]
Node = TypeVar("Node")


@dataclass(frozen=True)
class Graph:
    """The dependencies between tables. Each mapping has an entry for every table, except `checked_against`."""

    order: tuple[str, ...]  # the load order
    sources: Edges  # the tables that each one reads
    dependents: Edges  # the reverse of `sources`
    parents: Edges  # the tables that each one references
    children: Edges  # the reverse of `parents`
    upstream: Edges  # the sources and parents that must load first; this has no cycle
    checked_against: Edges = field(default_factory=dict)  # the tables that its checks read, and that load first


def reach(starts: Iterable[Node], step: Callable[[Node], Iterable[Node]]) -> list[Node]:
    """Returns `starts` and all that can be reached from them by repeating `step`, breadth first."""
    found = list(dict.fromkeys(starts))
    seen = set(found)
    for name in found:
        new = [other for other in dict.fromkeys(step(name)) if other not in seen]
        seen.update(new)
        found += new
    return found


def build_graph(tables: Mapping[str, TableSpec], sources: Edges, problems: Problems) -> Graph:
    """Builds the graph, and reports cycles. `tables` are in the order of tables.csv, which breaks ties."""
    parents = {name: _parents(table) for name, table in tables.items()}
    upstream = {name: [p for p in dict.fromkeys(sources[name] + parents[name]) if p != name] for name in tables}
    for name in tables:
        upstream[name] += [name] if name in sources[name] else []
    _break_cycles(tables, upstream, sources, problems)
    order = _load_order(tables, upstream, problems)
    final = {name: tuple(upstream[name]) for name in order}
    return Graph(order, sources, _reverse(sources, order), parents, _reverse(parents, order), final)


def with_checks(graph: Graph, tables: Mapping[str, TableSpec], reads: Edges, problems: Problems) -> Graph:
    """Reorders the graph so that a table loads after those that its checks read, unless that would make a cycle.

    `tables` are in load order, and `reads` has the tables that each one's checks read.
    """
    if not (pairs := [(name, other) for name, others in reads.items() for other in others if other != name]):
        return graph
    needs, stages = {name: list(graph.upstream[name]) for name in tables}, _stage_dependencies(tables)
    first: dict[str, tuple[str, ...]] = {}
    for name, other in pairs:
        needs[name].append(other)
        if _find_cycle(stages | {each: needs[each] + stages.get(each, []) for each in tables}):
            needs[name].pop()
        else:
            first[name] = (*first.get(name, ()), other)
    return replace(graph, order=_load_order(tables, needs, problems), checked_against=first)


def _parents(table: TableSpec) -> tuple[str, ...]:
    return tuple(dict.fromkeys(column.references for column in table.columns if column.references))


def _reverse(edges: Edges, order: Sequence[str]) -> Edges:
    reverse: dict[str, list[str]] = {name: [] for name in order}
    for name in order:
        for other in edges[name]:
            reverse[other].append(name)
    return {name: tuple(others) for name, others in reverse.items()}


def _find_cycle(needs: Mapping[str, Iterable[str]]) -> list[str]:
    """Returns a cycle such as [a, b, a], where each needs the next. Empty if there is none."""
    try:
        TopologicalSorter(needs).prepare()
    except CycleError as error:
        return list(reversed(error.args[1]))
    return []


def _break_cycles(
    tables: Mapping[str, TableSpec], upstream: dict[str, list[str]], sources: Edges, problems: Problems
) -> None:
    """Removes edges from `upstream` until it has no cycle. A cycle made only of sources is reported.

    In a cycle of references, a table does not wait for a parent that comes later in tables.csv.
    """
    position = {name: number for number, name in enumerate(tables)}
    while cycle := _find_cycle(upstream):
        references = [(name, needed) for name, needed in pairwise(cycle) if needed not in sources[name]]
        later = [edge for edge in references if _comes_later(tables[edge[1]], tables[edge[0]], position)]
        if not references:
            message = f"these tables are each other's sources: {' <- '.join(cycle)}. Give one another source."
            problems.add(tables[min(cycle, key=position.__getitem__)].place, message)
        for name, needed in later or references[:1] or pairwise(cycle):
            upstream[name].remove(needed)


def _comes_later(table: TableSpec, other: TableSpec, position: Mapping[str, int]) -> bool:
    """Whether `table` is in a higher stage than `other` or, if stages do not decide, lower down in tables.csv."""
    if table.project == other.project and table.stage is not None and other.stage not in (None, table.stage):
        return table.stage > (other.stage or 0)
    return position[table.name] > position[other.name]


def _stage_dependencies(tables: Mapping[str, TableSpec]) -> dict[str, list[str]]:
    """Returns the edges that make each stage wait for the one before.

    The end of each stage is a node of its own, so that two stages need n + m edges and not n * m.
    """
    projects: dict[str | None, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name, table in tables.items():
        if table.stage is not None:
            projects[table.project][table.stage].append(name)
    needs: dict[str, list[str]] = {}
    for project, stages in projects.items():
        for lower, higher in pairwise(sorted(stages)):
            end = f"(the end of stage {lower}{f' of {project}' if project else ''})"
            needs |= {end: stages[lower]} | {name: [end] for name in stages[higher]}
    return needs


def _load_order(
    tables: Mapping[str, TableSpec], upstream: Mapping[str, list[str]], problems: Problems
) -> tuple[str, ...]:
    """Sorts the tables by their dependencies and stages. Stages that contradict the dependencies are reported."""
    stages = _stage_dependencies(tables)
    needs = stages | {name: upstream[name] + stages.get(name, []) for name in tables}
    if stages and (cycle := _find_cycle(needs)):
        first = next(name for name in cycle if name in tables)
        message = f"the stages contradict the sources and references: {' needs '.join(cycle)}. Change a stage."
        problems.add(tables[first].place, message)
        needs = dict(upstream)
    position = {name: number for number, name in enumerate(tables)}
    return tuple(name for name in _sort_topologically(needs, position) if name in tables)


def _sort_topologically(needs: Mapping[str, list[str]], position: Mapping[str, int]) -> Iterable[str]:
    """Yields the nodes in dependency order. Of those that are ready, the one with the lowest `position` goes first."""
    sorter = TopologicalSorter(needs)
    sorter.prepare()
    ready: list[tuple[int, str]] = []
    while sorter.is_active():
        for name in sorter.get_ready():
            heapq.heappush(ready, (position.get(name, -1), name))
        yield (name := heapq.heappop(ready)[1])
        sorter.done(name)
