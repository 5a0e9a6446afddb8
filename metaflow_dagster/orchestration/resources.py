"""A home's datasets, warehouse and repository as Dagster resources.

Their configuration is the home's path alone. Addresses and secrets are read from its settings where they are used.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import dagster as dg
from pydantic import Field, PrivateAttr

from metaflow_dagster.datasets.stores.base import SourceFile
from metaflow_dagster.errors import MetaflowError
from metaflow_dagster.home import Home
from metaflow_dagster.home.harvest import Harvested, expand, record_seeds
from metaflow_dagster.loading.results import OnProgress, TableResult
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.seeds import read_seeds
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.sources.connections import Connections

if TYPE_CHECKING:
    import polars as pl


Listing = Callable[[TableSpec], list[SourceFile]]


class _HomeResource(dg.ConfigurableResource):  # type: ignore[type-arg]
    path: str = Field(description="The home folder.")

    @cached_property
    def home(self) -> Home:
        return Home(self.path)


class DatasetsResource(_HomeResource):
    """The folders and object stores that the tables read."""

    @contextmanager
    def listing(self) -> Iterator[Listing]:
        """Gives any table's ready files. Tables that look in one place share a listing. Needs no warehouse."""
        with Connections({}) as sources:
            yield sources.files


class RepositoryResource(_HomeResource):
    """The metadata repository: the catalog of tables, and what their sources looked like."""

    def catalog(self) -> Catalog:
        """The catalog as the seeds give it now."""
        return self.home.catalog()

    def wildcards(self) -> tuple[TableSpec, ...]:
        return read_seeds(Path(self.path)).wildcards

    def expand(self, search: bool) -> tuple[Catalog, Mapping[str, str]]:
        """The catalog, after a `search` for the tables of `schema.*` rows; and by wildcard, why that failed."""
        return expand(read_seeds(Path(self.path)), fresh=search)

    def record_seeds(self) -> None:
        record_seeds(read_seeds(Path(self.path)))

    def harvest(self) -> Harvested:
        return self.home.harvest()


class WarehouseResource(_HomeResource):
    """The warehouse. It is opened by a run's first load, and the loads of one process share it."""

    _held: ExitStack = PrivateAttr(default_factory=ExitStack)
    _load: Callable[[str], TableResult] | None = PrivateAttr(default=None)
    _last_table: str | None = PrivateAttr(default=None)

    @property
    def last_table(self) -> str | None:
        """The table after which this run has no more use for the warehouse."""
        return self._last_table

    @property
    def is_open(self) -> bool:
        return self._load is not None

    def open(
        self,
        params: Mapping[str, str],
        progress: OnProgress | None,
        read_after: datetime | None,
        last_table: str | None = None,
    ) -> None:
        """If the warehouse cannot be had, every load fails with the reason, and none waits for it a second time."""
        self._last_table = last_table
        try:
            self._load = self._held.enter_context(self.home.loader(params, progress, read_after)).load
        except MetaflowError as error:
            reason = str(error)
            self._load = lambda table: TableResult(table, failure=reason)

    def load(self, table: str) -> TableResult:
        """Loads the deliveries that the ledger says are next."""
        if self._load is None:
            self.open({}, None, None)
        assert self._load is not None
        return self._load(table)

    def query(self, sql: str) -> "pl.DataFrame":
        self.close()
        return self.home.query(sql)

    def close(self) -> None:
        self._load = None
        self._held.close()

    def teardown_after_execution(self, context: dg.InitResourceContext) -> None:
        self.close()
