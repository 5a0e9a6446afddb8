"""A home's datasets, warehouse and repository as Dagster resources.

Their configuration is the home's path alone. Addresses and secrets are read from its settings where they are used.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import dagster as dg
from pydantic import Field

from metaflow_dagster.datasets.stores.base import SourceFile
from metaflow_dagster.home import Home
from metaflow_dagster.home.harvest import Harvested, expand_wildcards, record_seeds
from metaflow_dagster.loading.results import RunResult, TableResult
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.seeds import read_seeds
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.sources.connections import Connections

if TYPE_CHECKING:
    import polars as pl


class _HomeResource(dg.ConfigurableResource):  # type: ignore[type-arg]
    path: str = Field(description="The home folder.")

    @cached_property
    def home(self) -> Home:
        return Home(self.path)


class DatasetsResource(_HomeResource):
    """The folders and object stores that the tables read."""

    @contextmanager
    def listing(self) -> Iterator[Callable[[TableSpec], list[SourceFile]]]:
        """Gives any table's ready files. Tables that look in one place share a listing. Needs no warehouse."""
        with Connections({}) as connections:
            yield connections.files


class RepositoryResource(_HomeResource):
    """The metadata repository: the catalog of tables, and what their sources looked like."""

    def catalog(self) -> Catalog:
        """Reads the catalog as the seeds give it now."""
        return self.home.catalog()

    def wildcards(self) -> tuple[TableSpec, ...]:
        """Reads the `schema.*` rows of tables.csv."""
        return read_seeds(Path(self.path)).wildcards

    def expand(self, search: bool) -> tuple[Catalog, Mapping[str, str]]:
        """Gives the catalog, after a `search` for the tables of `schema.*` rows, and each such row's failure."""
        return expand_wildcards(read_seeds(Path(self.path)), fresh=search)

    def record_seeds(self) -> None:
        record_seeds(read_seeds(Path(self.path)))

    def harvest(self) -> Harvested:
        return self.home.harvest()


class WarehouseResource(_HomeResource):
    """The warehouse. It is held only for the length of each call."""

    def load(self, table: str) -> TableResult:
        """Loads the deliveries that the ledger says are next, without calling hooks."""
        from metaflow_dagster.loading.publishing import with_copies_published

        with self.home.loader() as loader:
            own, *others = with_copies_published(loader, RunResult((loader.load(table),), 1, 0)).tables
        return replace(own, failure=others[0].failure) if others and own.ok else own

    def query(self, sql: str) -> "pl.DataFrame":
        return self.home.query(sql)
