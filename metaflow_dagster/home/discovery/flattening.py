"""Joins a table to its chain of parents, and names the columns that those bring."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from metaflow_dagster.home.discovery.modelling import quoted
from metaflow_dagster.home.discovery.naming import Names, snake_case
from metaflow_dagster.home.discovery.staged import Relationship, StagedTable
from metaflow_dagster.home.discovery.table_roles import ancestors

MOST_JOINS = 16  # in a dense schema there is no end of chains


@dataclass(frozen=True)
class Joined:
    """One table in a query."""

    table: StagedTable
    alias: str
    clause: str  # its `from` or `left join`
    path: tuple[Relationship, ...] = ()  # empty for the first


def join_parents(first: StagedTable, follows: Callable[[StagedTable], bool]) -> tuple[list[Joined], bool]:
    """Joins the parents that it `follows`, the nearest first. Also tells whether there were more than MOST_JOINS."""
    paths: list[tuple[Relationship, ...]] = [()]
    for path in paths:
        table = path[-1].parent if path else first
        if len(paths) <= MOST_JOINS + 1:
            paths += [(*path, each) for each in table.relationships if _goes_on(table, each, path, follows)]
    start = Joined(first, first.name, f"from {quoted(first.current)} as {quoted(first.name)}")
    joined = {start.path: start}
    taken = paths[1 : MOST_JOINS + 1]
    for path, alias in zip(taken, _aliases(first, taken), strict=True):
        child, parent = joined[path[:-1]].alias, path[-1].parent
        pairs = zip(parent.key, path[-1].columns, strict=True)
        on = " and ".join(f"{quoted(alias, theirs.name)} = {quoted(child, own.name)}" for theirs, own in pairs)
        joined[path] = Joined(parent, alias, f"left join {quoted(parent.current)} as {quoted(alias)} on {on}", path)
    return list(joined.values()), len(paths) > MOST_JOINS + 1


def _goes_on(
    table: StagedTable, step: Relationship, path: Sequence[Relationship], follows: Callable[[StagedTable], bool]
) -> bool:
    """A foreign key in a cycle is followed only as the first step: an employee has a manager, but not the manager's."""
    return follows(step.parent) and not (path and table in ancestors(step.parent))


def _aliases(first: StagedTable, paths: Sequence[tuple[Relationship, ...]]) -> list[str]:
    """A parent goes by its role. If two have one role, the chain's first step tells them apart: `store_city`."""
    roles, names = Counter(path[-1].role for path in paths), Names([first.name])
    wanted = (path[-1:] if roles[path[-1].role] == 1 or len(path) == 1 else (path[0], path[-1]) for path in paths)
    return [names.take(snake_case("_".join(step.role for step in steps), "parent")) for steps in wanted]


def prefixed(alias: str, column: str) -> str:
    """`album` and `title` give `album_title`; `store_city` and `city_name` give `store_city_name`."""
    own, more = alias.split("_"), column.split("_")
    shared = max(count for count in range(len(more) + 1) if count == 0 or own[-count:] == more[:count])
    return snake_case("_".join([*own, *more[shared:]]), column)
