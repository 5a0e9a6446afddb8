"""Finds the files that were probably meant for a table, but whose names do not fit its dataset's path.

With the path `in/{date}.csv`, such files are `in/2026-3-22.csv` and `in/2026-03-21 (1).csv`. Nothing loads them.
"""

import re
from dataclasses import replace

from metaflow_dagster.errors import MetaflowError
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.path_patterns import PathPattern
from metaflow_dagster.metadata.specs import DatasetSpec, TableSpec
from metaflow_dagster.sources.connections import Connections

_DATE = re.compile(r"\{date(?::([^}]*))?\}\*?", re.IGNORECASE)
_EXTENSION = re.compile(r"(?<!\*)(\.[A-Za-z0-9]+(?:\.gz)?)$")


def misfits(catalog: Catalog, spec: TableSpec, connections: Connections) -> tuple[str, ...]:
    """The paths that nearly fit the table's dataset, and that no table reads or writes."""
    if spec.later_sources:
        return tuple(path for own in spec.by_source for path in misfits(catalog, own, connections))
    if not (spec.dataset and (loose := with_loose_path(spec))):
        return ()
    try:
        fitting = {file.path for file in connections.files(spec)}
        paths = [file.path for file in connections.files(loose) if file.path not in fitting]
    except MetaflowError:
        return ()  # the table's own status says why its folder cannot be listed
    for pattern in _paths_in_use(catalog, spec.dataset) if paths else ():
        paths = [path for path in paths if not pattern.fullmatch(path)]
    return tuple(paths)


def with_loose_path(spec: TableSpec) -> TableSpec | None:
    """The table with a path that also matches near misses; None if its path leaves no room for any.

    A date may then be anything that starts with a digit, and a name may end as that of a copy does.
    """
    dataset = spec.dataset
    if not (spec.active and dataset and dataset.holds_files and dataset.connection.active):
        return None
    path = _DATE.sub(_any_date, dataset.path)
    if path == dataset.path:
        path = _EXTENSION.sub(r" *\1", path)
    elif _DATE.search(dataset.path.rpartition("/")[2]):
        path = _EXTENSION.sub(r"*\1", path)
    if path == dataset.path:
        return None
    return replace(spec, name=f"{spec.name} (near misses)", dataset=replace(dataset, path=path))


def explain(table: str, paths: tuple[str, ...]) -> str:
    """A message for the user, with the remedy."""
    more = f" and {len(paths) - 3:,} more" if len(paths) > 3 else ""
    return (
        f"Not loaded into {table}, because the name does not fit the path in datasets.csv: "
        f"{', '.join(paths[:3])}{more}. Rename each such file, or move it away."
    )


def _any_date(placeholder: re.Match[str]) -> str:
    folders = (placeholder[1] or "%F").split("/")
    return "/".join(re.sub("%.*", "[0-9]*", folder) for folder in folders)


def _paths_in_use(catalog: Catalog, beside: DatasetSpec) -> list[re.Pattern[str]]:
    return [
        PathPattern(dataset.path).matcher(parameters).path_regex()
        for table in catalog.tables.values()
        for dataset, parameters in (
            *((d, table.parameters) for d in table.datasets),
            (table.target, table.target_parameters),
        )
        if dataset and dataset.connection.name == beside.connection.name
    ]
