"""Validates the paths that tables write, as a file `target` or a published copy.

No two tables may write the same path, and none may overwrite its own input.
"""

import posixpath
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path, PurePosixPath

from metaflow_dagster.errors import Held
from metaflow_dagster.metadata.dataset_rows import has_valid_connection
from metaflow_dagster.metadata.graph import reach
from metaflow_dagster.metadata.path_patterns import PathPattern
from metaflow_dagster.metadata.placeholders import fill_known
from metaflow_dagster.metadata.problems import Problems
from metaflow_dagster.metadata.specs import ConnectionSpec, DatasetSpec, TableSpec

Sources = Callable[[str], Sequence[str]]  # gives a table's source tables

_ANY_DATE = datetime(2026, 11, 22)


def check_targets(tables: Mapping[str, TableSpec], sources: Mapping[str, Sequence[str]], problems: Problems) -> None:
    """Reports targets that are the same file, or that would overwrite their own input.

    A clash that depends on a delivery's parameters cannot be seen here. The load holds that delivery.
    """
    _check_distinct_targets(tables, problems)
    for table in tables.values():
        path = _example_path(table) if table.active else None
        if path and (message := overwrites_input(table, path, tables, sources.__getitem__)):
            problems.add(table.place, message)


def _check_distinct_targets(tables: Mapping[str, TableSpec], problems: Problems) -> None:
    """Reports two active tables with the same target file. Case is ignored, as on Windows and macOS."""
    writers: dict[PurePosixPath, TableSpec] = {}
    for table in tables.values():
        if table.target and table.active:
            path = fill_known(table.target.path, table.target_parameters)
            file = PurePosixPath(f"{table.target.connection.url}/{path}".replace("\\", "/").casefold())
            if (first := writers.setdefault(file, table)) is not table:
                remedy = "Put {schema} or {table} in the target's path."
                problems.add(table.place, f"{first.name} and {table.name} would both write '{path}'. {remedy}")


def overwrites_input(table: TableSpec, path: str, tables: Mapping[str, TableSpec], sources: Sources) -> str | None:
    """Returns a message if the table, or one upstream of it, reads the target file at `path`."""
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
    return inside and matcher.path_regex(any_case).fullmatch(matcher.folder + file[len(folder) :]) is not None


def canonical_path(connection: ConnectionSpec, folder: str) -> str:
    """Returns one spelling of a folder's location, whichever connection leads to it."""
    if connection.kind == "folder":
        return Path(connection.url, folder).resolve().as_posix()
    return f"{connection.url.rstrip('/')}/{folder}"


def _example_path(table: TableSpec) -> str | None:
    """Returns a path that the table's target could write, with dummy values for what only a run gives."""
    if not (table.target and table.target.holds_files):
        return None
    try:
        pattern = PathPattern(table.target.path)
        return pattern.render({**{name: name for name in pattern.parameters}, **table.target_parameters}, _ANY_DATE)
    except (ValueError, Held):  # reported elsewhere
        return None


def copy_path(table: TableSpec) -> str:
    """Returns the path of the table's published copy within its connection: a Delta folder or a Parquet file."""
    assert table.publish
    return fixed_path(table.publish, table.target_parameters)


def fixed_path(dataset: DatasetSpec, parameters: Mapping[str, str]) -> str:
    """Fills in a path that names one file or folder. Raises `Held` if it has a glob, a date or an unset parameter."""
    return PathPattern(dataset.path.rstrip("/\\")).render(parameters, None)


def check_copies(tables: Mapping[str, TableSpec], sources: Mapping[str, Sequence[str]], problems: Problems) -> None:
    """Reports each published copy that cannot be written, or that overlaps an input, a target or another copy."""
    published = [table for table in tables.values() if table.publish and has_valid_connection(table.publish)]
    places: dict[PurePosixPath, TableSpec] = {}
    for table in (table for table in tables.values() if published and table.target):
        if table.target and (place := _fixed_location(table.target, table.target_parameters)):
            places[place] = table
    own: dict[PurePosixPath, TableSpec] = {}
    for table in published:
        assert table.publish
        messages = list(_copy_problems(table, table.publish))
        if not messages and (place := _fixed_location(table.publish, table.target_parameters)):
            upstream = [tables[name] for name in reach([table.name], sources.__getitem__)]
            messages += _input_problems(table, table.publish, upstream)
            if (first := places.setdefault(place, table)) is not table:
                remedy = "Put {schema} or {table} in the dataset's path."
                messages.append(f"{first.name} and {table.name} would both write '{copy_path(table)}'. {remedy}")
            own[place] = table
        problems.add_all(table.place, messages)
    for place, inner in places.items():
        for outer in (own[folder] for folder in place.parents if folder in own):
            problems.add(inner.place, f"{inner.name} would be written inside the copy of {outer.name}. Move one.")


def _copy_problems(table: TableSpec, dataset: DatasetSpec) -> Iterator[str]:
    """Checks that the dataset in `publish` can take a copy."""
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


def _input_problems(table: TableSpec, copy: DatasetSpec, upstream: Sequence[TableSpec]) -> Iterator[str]:
    """Checks that neither the table nor one upstream of it reads the copy."""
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
    """Returns the dataset's location in lower case, as Windows and macOS ignore case. None if the path varies."""
    try:
        return PurePosixPath(canonical_path(dataset.connection, fixed_path(dataset, parameters)).casefold())
    except (ValueError, Held):
        return None
