"""Whether a file that one table writes is among those that a table reads."""

import posixpath
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path, PurePosixPath

from metaflow_dagster.errors import Held
from metaflow_dagster.metadata.dataset_rows import has_valid_connection
from metaflow_dagster.metadata.graph import reach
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
    for reader in map(tables.__getitem__, reach([table.name], sources)):
        for dataset in (d for d in reader.datasets if is_file_of(table.target.connection, path, d, reader.parameters)):
            return (
                f"{table.name} would write '{path}', which {reader.name} reads as '{dataset.path}'. That would "
                "overwrite its own source, or load its own output. Give the target another path."
            )
    return None


def is_file_of(connection: ConnectionSpec, path: str, dataset: DatasetSpec, parameters: Mapping[str, str]) -> bool:
    """Whether a file is one of a dataset's, which may reach it by another connection, a link or `..`."""
    if not dataset.holds_files or dataset.connection.kind != connection.kind:
        return False
    try:
        matcher = PathPattern(dataset.path).matcher(parameters)
    except (ValueError, Held):  # reported elsewhere
        return False
    folder = canonical_path(dataset.connection, matcher.folder).removesuffix("/") + "/"
    file = posixpath.join(canonical_path(connection, posixpath.dirname(path)), posixpath.basename(path))
    any_case = connection.kind == "folder" and sys.platform in ("win32", "darwin")
    inside = file.casefold().startswith(folder.casefold()) if any_case else file.startswith(folder)
    return inside and matcher.whole(any_case).fullmatch(matcher.folder + file[len(folder) :]) is not None


def canonical_path(connection: ConnectionSpec, folder: str) -> str:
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


def copy_path(table: TableSpec) -> str:
    """Gives the Delta table's folder or the Parquet file, from the dataset's connection."""
    assert table.publish
    return fixed_path(table.publish, table.target_parameters)


def fixed_path(dataset: DatasetSpec, parameters: Mapping[str, str]) -> str:
    return PathPattern(dataset.path.rstrip("/\\")).render(parameters, None)


def check_copies(tables: Mapping[str, TableSpec], sources: Mapping[str, Sequence[str]], problems: Problems) -> None:
    """Reports each copy that cannot be written, or that would lie on or in something else that matters."""
    published = [table for table in tables.values() if table.publish and has_valid_connection(table.publish)]
    places: dict[PurePosixPath, TableSpec] = {}
    for table in (table for table in tables.values() if published and table.target):
        if table.target and (place := _fixed_location(table.target, table.target_parameters)):
            places[place] = table
    own: dict[PurePosixPath, TableSpec] = {}
    for table in published:
        assert table.publish
        faults = list(_dataset_faults(table, table.publish))
        if not faults and (place := _fixed_location(table.publish, table.target_parameters)):
            upstream = [tables[name] for name in reach([table.name], sources.__getitem__)]
            faults += _input_faults(table, table.publish, upstream)
            if (first := places.setdefault(place, table)) is not table:
                remedy = "Put {schema} or {table} in the dataset's path."
                faults.append(f"{first.name} and {table.name} would both write '{copy_path(table)}'. {remedy}")
            own[place] = table
        for fault in faults:
            problems.add(table.place, fault)
    for place, inner in places.items():
        for outer in (own[folder] for folder in place.parents if folder in own):
            problems.add(inner.place, f"{inner.name} would be written inside the copy of {outer.name}. Move one.")


def _dataset_faults(table: TableSpec, dataset: DatasetSpec) -> Iterator[str]:
    form = dataset.format or ("parquet" if dataset.path.lower().endswith(".parquet") else None)
    if table.target:
        yield "'publish' copies a warehouse table, and a table with a 'target' is none. Empty one of the two cells."
    elif form not in ("delta", "parquet") or not (dataset.holds_files or dataset.kind == "delta"):
        yield f"'{dataset.name}' cannot be published to. Set its format to 'delta' or 'parquet' at {dataset.place}."
    elif dataset.ready or dataset.timezone != "UTC":
        yield f"a copy has no 'ready' file, and its times are UTC. Empty that cell at {dataset.place}."
    else:
        try:
            path = copy_path(table)
        except ValueError:  # reported with the dataset
            return
        except Held as error:
            yield f"a copy has one fixed path. {str(error).replace(', or with --param', '')}"
            return
        if PurePosixPath(path).name in ("", ".."):
            yield f"'{dataset.path}' gives the copy no name of its own. Write a path such as lake/{{table}}."


def _input_faults(table: TableSpec, copy: DatasetSpec, upstream: Sequence[TableSpec]) -> Iterator[str]:
    path, place = copy_path(table), _fixed_location(copy, table.target_parameters)
    file = f"{path}/part-mfd-0.parquet" if copy.kind == "delta" else path
    for reader in upstream:
        for dataset in reader.datasets:
            is_that_table = dataset.kind == "delta" and _fixed_location(dataset, reader.parameters) == place
            if is_that_table or is_file_of(copy.connection, file, dataset, reader.parameters):
                yield (
                    f"{table.name} would be published to '{path}', which {reader.name} reads as '{dataset.path}'. "
                    "That would overwrite its own source, or load its own output. Give the copy another path."
                )


def _fixed_location(dataset: DatasetSpec, parameters: Mapping[str, str]) -> PurePosixPath | None:
    """Case is ignored, as it is by the file systems of Windows and macOS. None if the path varies."""
    try:
        return PurePosixPath(canonical_path(dataset.connection, fixed_path(dataset, parameters)).casefold())
    except (ValueError, Held):
        return None
