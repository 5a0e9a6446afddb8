"""SELECT on the command line: names, globs, `project:NAME` and `stage:N`, with `+` for upstream and downstream."""

import re
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase

from metaflow_dagster.errors import UsageError
from metaflow_dagster.metadata.graph import Graph
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.metadata.table_hints import table_hint

_SELECTOR = re.compile(r"(?:([0-9]*)(\+))?(.*?)(?:(\+)([0-9]*))?", re.DOTALL)


def selected(selector: str, tables: Mapping[str, TableSpec], graph: Graph) -> set[str]:
    """As in dbt, a number beside the `+` limits the steps, and a comma keeps what all its sides select."""
    if named := {name for name in tables if name.casefold() == selector.casefold()}:
        return named
    if "," in selector:
        return set.intersection(*(selected(side.strip(), tables, graph) for side in selector.split(",")))
    steps_up, up, core, down, steps_down = _split(selector)
    names = _matching(core, tables)
    above = _reach(names, lambda name: graph.sources[name] + graph.parents[name], steps_up) if up else names
    below = _reach(names, lambda name: graph.dependents[name] + graph.children[name], steps_down) if down else names
    return above | below


def _split(selector: str) -> tuple[str, ...]:
    found = _SELECTOR.fullmatch(selector)
    return found.groups("") if found else ("", "", selector, "", "")


def _matching(core: str, tables: Mapping[str, TableSpec]) -> set[str]:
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
    if ":" not in core:
        return [table.name]
    groups = {"project": table.project, "stage": table.stage}
    return [f"{kind}:{value}" for kind, value in groups.items() if value is not None]


def _reach(names: set[str], neighbours: Callable[[str], Iterable[str]], steps: str) -> set[str]:
    reached, edge, taken = set(names), names, 0
    while edge and (not steps or taken < int(steps)):
        edge = {other for name in edge for other in neighbours(name)} - reached
        reached, taken = reached | edge, taken + 1
    return reached
