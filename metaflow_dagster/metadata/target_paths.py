"""Whether a file that one table writes is among those that a table reads."""

import posixpath
import sys
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from pathlib import Path

from metaflow_dagster.errors import Held
from metaflow_dagster.metadata.path_patterns import PathPattern
from metaflow_dagster.metadata.problems import Problems
from metaflow_dagster.metadata.specs import ConnectionSpec, DatasetSpec, TableSpec

Sources = Callable[[str], Sequence[str]]  # gives a table's source tables

_ANY_DATE = datetime(2026, 11, 22)


def check_targets(tables: Mapping[str, TableSpec], sources: Mapping[str, Sequence[str]], problems: Problems) -> None:
    """Reports each target that would overwrite its own input. What only a delivery's parameters show is held later."""
    for table in tables.values():
        path = _example_path(table) if table.active else None
        if path and (fault := overwrites_input(table, path, tables, sources.__getitem__)):
            problems.add(table.place, fault)


def overwrites_input(table: TableSpec, path: str, tables: Mapping[str, TableSpec], sources: Sources) -> str | None:
    """The fault, if the target's file at `path` is one that the table, or a table upstream of it, reads."""
    assert table.target
    for reader in map(tables.__getitem__, with_upstream(table.name, sources)):
        for dataset in (d for d in reader.datasets if is_among(table.target.connection, path, d, reader.parameters)):
            return (
                f"{table.name} would write '{path}', which {reader.name} reads as '{dataset.path}'. That would "
                "overwrite its own source, or load its own output. Give the target another path."
            )
    return None


def with_upstream(table: str, sources: Sources) -> list[str]:
    """Lists the table, and all that feed it through any number of others."""
    found = [table]
    for name in found:
        found += [source for source in sources(name) if source not in found]
    return found


def is_among(connection: ConnectionSpec, path: str, dataset: DatasetSpec, parameters: Mapping[str, str]) -> bool:
    """Whether a file is one of a dataset's, which may reach it by another connection, a link or `..`."""
    if not dataset.holds_files or dataset.connection.kind != connection.kind:
        return False
    try:
        matcher = PathPattern(dataset.path).matcher(parameters)
    except (ValueError, Held):  # reported elsewhere
        return False
    folder = location(dataset.connection, matcher.folder).removesuffix("/") + "/"
    file = posixpath.join(location(connection, posixpath.dirname(path)), posixpath.basename(path))
    any_case = connection.kind == "folder" and sys.platform in ("win32", "darwin")
    inside = file.casefold().startswith(folder.casefold()) if any_case else file.startswith(folder)
    return inside and matcher.whole(any_case).fullmatch(matcher.folder + file[len(folder) :]) is not None


def location(connection: ConnectionSpec, folder: str) -> str:
    """Gives one spelling for a place, whichever connection leads to it."""
    if connection.kind == "folder":
        return Path(connection.url, folder).resolve().as_posix()
    return f"{connection.url.rstrip('/')}/{folder}"


def _example_path(table: TableSpec) -> str | None:
    if not (table.target and table.target.holds_files):
        return None
    try:
        pattern = PathPattern(table.target.path)
        return pattern.render({**{name: name for name in pattern.parameters}, **table.target_parameters}, _ANY_DATE)
    except (ValueError, Held):  # reported elsewhere
        return None
