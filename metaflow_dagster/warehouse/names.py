"""Handles the names of tables and columns, which may hold any character."""

from collections.abc import Iterable

import polars as pl

from metaflow_dagster.errors import Held


def split(table: str) -> tuple[str, str]:
    """Splits `schema.name` at its first dot."""
    schema, _, name = table.partition(".")
    return schema, name


def storable(name: str) -> str:
    """Gives the name back, or raises `Held` if no warehouse could store it."""
    if not name or "\0" in name:
        raise Held(f"The name {name!r} is empty or has a NUL character, so the warehouse cannot store it. Rename it.")
    return name


def find_stored_name(wanted: str, names: Iterable[str]) -> str | None:
    """Finds a name among those that the warehouse has, whatever its case. An exact match wins."""
    alike = sorted(name for name in names if name.casefold() == wanted.casefold())
    if wanted in alike:
        return wanted
    if len(alike) > 1:
        raise Held(
            f"The warehouse has {' and '.join(alike)}, which differ only in case. Spell {wanted} as one of them."
        )
    return alike[0] if alike else None


def renamed(frame: pl.DataFrame, names: Iterable[str]) -> pl.DataFrame:
    """Renames the frame's columns by position, so that Polars takes no name for a pattern."""
    frame = frame.clone()
    frame.columns = list(names)
    return frame


def numbered(frame: pl.DataFrame) -> pl.DataFrame:
    """Renames the frame's columns to c0, c1 and so on."""
    return renamed(frame, (f"c{position}" for position in range(frame.width)))


def distinct(names: Iterable[str]) -> list[str]:
    """Makes the names distinct: each repeat gets the first suffix of _1, _2 and so on that no other name has."""
    names = list(names)
    taken, seen, result = {name.casefold() for name in names}, set(), []
    for name in names:
        spelling, repeat = name, 0
        while name.casefold() in seen and spelling.casefold() in taken:
            repeat += 1
            spelling = f"{name}_{repeat}"
        seen.add(name.casefold())
        taken.add(spelling.casefold())
        result.append(spelling)
    return result
