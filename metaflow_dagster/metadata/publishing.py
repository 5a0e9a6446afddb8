"""Where a table's published copy lies, and the rules that `publish` must keep."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePosixPath

from metaflow_dagster.errors import Held
from metaflow_dagster.metadata.dataset_rows import is_known
from metaflow_dagster.metadata.path_patterns import PathPattern
from metaflow_dagster.metadata.problems import Problems
from metaflow_dagster.metadata.specs import DatasetSpec, TableSpec
from metaflow_dagster.metadata.target_paths import is_among, location, with_upstream


def copy_path(table: TableSpec) -> str:
    """Gives the Delta table's folder or the Parquet file, from the dataset's connection."""
    assert table.publish
    return rendered(table.publish, table.target_parameters)


def rendered(dataset: DatasetSpec, parameters: Mapping[str, str]) -> str:
    return PathPattern(dataset.path.rstrip("/\\")).render(parameters, None)


def check_copies(tables: Mapping[str, TableSpec], sources: Mapping[str, Sequence[str]], problems: Problems) -> None:
    """Reports each copy that cannot be written, or that would lie on or in something else that matters."""
    published = [table for table in tables.values() if table.publish and is_known(table.publish)]
    places: dict[PurePosixPath, TableSpec] = {}
    for table in (table for table in tables.values() if published and table.target):
        if table.target and (place := _place(table.target, table.target_parameters)):
            places[place] = table
    own: dict[PurePosixPath, TableSpec] = {}
    for table in published:
        assert table.publish
        faults = list(_dataset_faults(table, table.publish))
        if not faults and (place := _place(table.publish, table.target_parameters)):
            upstream = [tables[name] for name in with_upstream(table.name, sources.__getitem__)]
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
    path, place = copy_path(table), _place(copy, table.target_parameters)
    file = f"{path}/part-mfd-0.parquet" if copy.kind == "delta" else path
    for reader in upstream:
        for dataset in reader.datasets:
            is_that_table = dataset.kind == "delta" and _place(dataset, reader.parameters) == place
            if is_that_table or is_among(copy.connection, file, dataset, reader.parameters):
                yield (
                    f"{table.name} would be published to '{path}', which {reader.name} reads as '{dataset.path}'. "
                    "That would overwrite its own source, or load its own output. Give the copy another path."
                )


def _place(dataset: DatasetSpec, parameters: Mapping[str, str]) -> PurePosixPath | None:
    """Case is ignored, as it is by the file systems of Windows and macOS. None if the path varies."""
    try:
        return PurePosixPath(location(dataset.connection, rendered(dataset, parameters)).casefold())
    except (ValueError, Held):
        return None
