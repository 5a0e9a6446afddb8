"""Names of tables and columns, which are untrusted text."""

from collections.abc import Iterable

import polars as pl

from metaflow_dagster.errors import Held


def split(table: str) -> tuple[str, str]:
    """The schema and the name."""
    schema, _, name = table.partition(".")
    return schema, name


def storable(name: str) -> str:
    """The name, unless no warehouse could have it."""
    if not name or "\0" in name:
        raise Held(f"The name {name!r} is empty or has a NUL character, so the warehouse cannot store it. Rename it.")
    return name


def spelt_as_stored(wanted: str, names: Iterable[str]) -> str | None:
    """Finds a name among the warehouse's own, whatever its case."""
    alike = sorted(name for name in names if name.casefold() == wanted.casefold())
    if wanted in alike:
        return wanted
    if len(alike) > 1:
        raise Held(
            f"The warehouse has {' and '.join(alike)}, which differ only in case. Spell {wanted} as one of them."
        )
    return alike[0] if alike else None


def renamed(frame: pl.DataFrame, names: Iterable[str]) -> pl.DataFrame:
    """The frame under new column names, given by position so that Polars takes none for a pattern."""
    frame = frame.clone()
    frame.columns = list(names)
    return frame


def numbered(frame: pl.DataFrame) -> pl.DataFrame:
    """The frame with its columns named c0, c1 and so on."""
    return renamed(frame, (f"c{position}" for position in range(frame.width)))


def distinct(names: Iterable[str]) -> list[str]:
    """The names, each repeat given the first suffix of _1, _2 and so on that no other name has."""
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
