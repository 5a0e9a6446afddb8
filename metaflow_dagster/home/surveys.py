"""Inspects the sources for a harvest: a database's tables, or the columns of a dataset's newest file."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING

from metaflow_dagster.datasets.files import read_files
from metaflow_dagster.datasets.stores import open_store, require_root
from metaflow_dagster.datasets.stores.base import Store
from metaflow_dagster.metadata.catalog import Catalog, FoundTable
from metaflow_dagster.metadata.placeholders import fill_known
from metaflow_dagster.metadata.specs import ConnectionSpec, DatasetSpec, TableSpec
from metaflow_dagster.repository.rows import HarvestedSource

if TYPE_CHECKING:
    from metaflow_dagster.datasets.databases import Databases

Survey = Callable[[], Sequence[HarvestedSource]]


def source_name(dataset: DatasetSpec, parameters: Mapping[str, str]) -> str:
    """Names a source in the repository, as `connection:path` or, for files, `dataset:path`.

    Two datasets may read the same files in different ways.
    """
    return f"{dataset.name if dataset.holds_files else dataset.connection.name}:{fill_known(dataset.path, parameters)}"


class Surveyor:
    """Inspects sources, and keeps their database connections open until it is closed."""

    def __init__(self) -> None:
        self._resources = ExitStack()

    def close(self) -> None:
        self._resources.close()

    def names(self, dataset: DatasetSpec, parameters: Mapping[str, str]) -> Sequence[FoundTable]:
        """Lists the values of `{table}` that a wildcard's dataset holds."""
        if dataset.kind == "delta":
            dataset = replace(dataset, path=f"{dataset.path.rstrip('/')}/_delta_log/*.json", format="json")
        if not dataset.holds_files:
            return self._databases.tables(dataset, parameters)
        files = open_store(dataset.connection).files(dataset, parameters)
        return [FoundTable(name) for name in dict.fromkeys(file.parameters["table"] for file in files)]

    def surveys(self, connection: ConnectionSpec, catalog: Catalog) -> Iterator[Survey]:
        """Yields functions that each inspect a part of the connection, so that one may fail without the others."""
        if connection.kind == "database":
            yield partial(self._database, connection)
            return
        store = cache(partial(open_store, connection))
        for table in (own for spec in catalog.select(()) for own in spec.by_source):
            if table.dataset and table.dataset.holds_files and table.dataset.connection.name == connection.name:
                yield partial(_files, store, table.dataset, table, catalog)

    @cached_property
    def _databases(self) -> "Databases":
        from metaflow_dagster.datasets.databases import Databases

        databases = Databases()
        self._resources.callback(databases.close)
        return databases

    def _database(self, connection: ConnectionSpec) -> list[HarvestedSource]:
        sources = []
        for table in self._databases.describe(connection):
            path = f"{table.schema}.{table.name}"
            parents = {
                column: f"{connection.name}:{key.parent_schema}.{key.parent}"
                for key in table.foreign_keys
                for column in key.columns
            }
            sources.append(
                HarvestedSource(f"{connection.name}:{path}", table.columns, {"path": path}, table.primary_key, parents)
            )
        return sources


def _files(
    store: Callable[[], Store], dataset: DatasetSpec, table: TableSpec, catalog: Catalog
) -> list[HarvestedSource]:
    """Describes a table's files by the columns of the newest one."""
    if not (files := store().files(dataset, table.parameters)):
        require_root(dataset.connection, catalog.tables.values())
        return []
    selectors = (selector for column in table.columns for part in column.source for selector in part)
    with read_files(store(), files[-1:], dataset, [s.value for s in selectors if s.kind == "name"]) as newest:
        columns = newest.columns
    path = fill_known(dataset.path, table.parameters)
    detail = {"path": path, "format": dataset.format, "files": len(files), "newest_file": files[-1].path}
    return [HarvestedSource(source_name(dataset, table.parameters), columns, detail)]
