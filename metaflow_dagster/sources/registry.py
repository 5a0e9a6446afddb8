"""Chooses the class that serves each table's source."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from metaflow_dagster.ledger.ledger import Ledger
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.sources.base import Delivery, ReloadState, Source
from metaflow_dagster.sources.connections import Connections
from metaflow_dagster.sources.databases import DatabaseSource
from metaflow_dagster.sources.files import FileSource
from metaflow_dagster.sources.origins import as_rebuilt
from metaflow_dagster.sources.queries import QuerySource, TableQuerySource, is_query
from metaflow_dagster.sources.several import SeveralSources
from metaflow_dagster.sources.targets import FileTargets
from metaflow_dagster.sources.upstream import AppendedRowsSource, TableSource, takes_each_load


@dataclass
class Sources:
    """A run's sources. A database is due if it has not been read since `read_databases_after`; with None, never."""

    catalog: Catalog
    ledger: Ledger
    connections: Connections
    targets: FileTargets
    read_databases_after: datetime | None
    reload: ReloadState = field(default_factory=ReloadState)
    memo: dict[str, Any] = field(default_factory=dict)

    def of(self, spec: TableSpec) -> Source:
        """Gives the table's source."""
        if spec.later_sources:
            return SeveralSources(spec, self, _kind_of)
        return _kind_of(spec, self.catalog)(spec, self)

    def pending(self, spec: TableSpec) -> list[Delivery]:
        """Lists the table's pending deliveries. In a rebuild, each has the loads that it stands for."""
        deliveries, rebuild = self.of(spec).pending(), self.reload.rebuild
        return (
            as_rebuilt(self.ledger, spec.name, deliveries, rebuild)
            if rebuild and spec.name in rebuild.loads
            else deliveries
        )


def _kind_of(spec: TableSpec, catalog: Catalog) -> type[Source]:
    if spec.dataset is None:
        return AppendedRowsSource if takes_each_load(spec, catalog) else TableSource
    if spec.changes:
        from metaflow_dagster.sources.log import LogSource

        return LogSource
    if is_query(spec):
        return TableQuerySource if catalog.sources(spec.name) else QuerySource
    if spec.dataset.kind == "python":
        from metaflow_dagster.sources.python import PythonSource  # a plain load does without its imports

        return PythonSource
    if spec.dataset.kind == "delta":
        from metaflow_dagster.sources.delta import DeltaSource

        return DeltaSource
    return FileSource if spec.dataset.holds_files else DatabaseSource
