"""The order in which tables load: after their sources, their parents and the lower stages of their project."""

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
    order: tuple[str, ...]
    sources: Edges
    dependents: Edges
    parents: Edges
    children: Edges
    upstream: Edges
    checked_against: Edges = field(default_factory=dict)


def reach(starts: Iterable[Node], step: Callable[[Node], Iterable[Node]]) -> list[Node]:
    """The starts, and all that any number of steps lead to."""
    found = list(dict.fromkeys(starts))
    seen = set(found)
    for name in found:
        new = [other for other in dict.fromkeys(step(name)) if other not in seen]
        seen.update(new)
        found += new
    return found


def build_graph(tables: Mapping[str, TableSpec], sources: Edges, problems: Problems) -> Graph:
    """`tables` come in the order of tables.csv, which decides wherever nothing else does."""
    parents = {name: _parents(table) for name, table in tables.items()}
    upstream = {name: [p for p in dict.fromkeys(sources[name] + parents[name]) if p != name] for name in tables}
    for name in tables:
        upstream[name] += [name] if name in sources[name] else []
    _break_cycles(tables, upstream, sources, problems)
    order = _order(tables, upstream, problems)
    final = {name: tuple(upstream[name]) for name in order}
    return Graph(order, sources, _reverse(sources, order), parents, _reverse(parents, order), final)


def with_checks(graph: Graph, tables: Mapping[str, TableSpec], reads: Edges, problems: Problems) -> Graph:
    """Has each table load after those that its checks read, unless they need it first. `tables` are in load order."""
    if not (pairs := [(name, other) for name, others in reads.items() for other in others if other != name]):
        return graph
    needs, stages = {name: list(graph.upstream[name]) for name in tables}, _stage_needs(tables)
    first: dict[str, tuple[str, ...]] = {}
    for name, other in pairs:
        needs[name].append(other)
        if _cycle(stages | {each: needs[each] + stages.get(each, []) for each in tables}):
            needs[name].pop()
        else:
            first[name] = (*first.get(name, ()), other)
    return replace(graph, order=_order(tables, needs, problems), checked_against=first)


def _parents(table: TableSpec) -> tuple[str, ...]:
    return tuple(dict.fromkeys(column.references for column in table.columns if column.references))


def _reverse(edges: Edges, order: Sequence[str]) -> Edges:
    reverse: dict[str, list[str]] = {name: [] for name in order}
    for name in order:
        for other in edges[name]:
            reverse[other].append(name)
    return {name: tuple(others) for name, others in reverse.items()}


def _cycle(needs: Mapping[str, Iterable[str]]) -> list[str]:
    """Names of which each needs the next, the last being the first again; none if there is no cycle."""
    try:
        TopologicalSorter(needs).prepare()
    except CycleError as error:
        return list(reversed(error.args[1]))
    return []


def _break_cycles(
    tables: Mapping[str, TableSpec], upstream: dict[str, list[str]], sources: Edges, problems: Problems
) -> None:
    """In a cycle, a table does not wait for a parent that comes later in tables.csv."""
    position = {name: number for number, name in enumerate(tables)}
    while cycle := _cycle(upstream):
        references = [(name, needed) for name, needed in pairwise(cycle) if needed not in sources[name]]
        later = [edge for edge in references if _comes_later(tables[edge[1]], tables[edge[0]], position)]
        if not references:
            message = f"these tables are each other's sources: {' <- '.join(cycle)}. Give one another source."
            problems.add(tables[min(cycle, key=position.__getitem__)].place, message)
        for name, needed in later or references[:1] or pairwise(cycle):
            upstream[name].remove(needed)


def _comes_later(table: TableSpec, other: TableSpec, position: Mapping[str, int]) -> bool:
    if table.project == other.project and table.stage is not None and other.stage not in (None, table.stage):
        return table.stage > (other.stage or 0)
    return position[table.name] > position[other.name]


def _stage_needs(tables: Mapping[str, TableSpec]) -> dict[str, list[str]]:
    """The end of each stage is a node of its own, so that two stages need n + m edges and not n * m."""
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


def _order(tables: Mapping[str, TableSpec], upstream: Mapping[str, list[str]], problems: Problems) -> tuple[str, ...]:
    stages = _stage_needs(tables)
    needs = stages | {name: upstream[name] + stages.get(name, []) for name in tables}
    if stages and (cycle := _cycle(needs)):
        first = next(name for name in cycle if name in tables)
        message = f"the stages contradict the sources and references: {' needs '.join(cycle)}. Change a stage."
        problems.add(tables[first].place, message)
        needs = dict(upstream)
    position = {name: number for number, name in enumerate(tables)}
    return tuple(name for name in _earliest_first(needs, position) if name in tables)


def _earliest_first(needs: Mapping[str, list[str]], position: Mapping[str, int]) -> Iterable[str]:
    sorter = TopologicalSorter(needs)
    sorter.prepare()
    ready: list[tuple[int, str]] = []
    while sorter.is_active():
        for name in sorter.get_ready():
            heapq.heappush(ready, (position.get(name, -1), name))
        yield (name := heapq.heappop(ready)[1])
        sorter.done(name)
