"""`compact`: rewrites the warehouse's file."""

from metaflow_dagster.errors import Refused
from metaflow_dagster.home.results import Compacted
from metaflow_dagster.home.runs import open_loader, options
from metaflow_dagster.loading.results import OnProgress
from metaflow_dagster.metadata.catalog import Catalog


def compact(catalog: Catalog, progress: OnProgress | None) -> Compacted:
    with open_loader(catalog, options({}, progress), create=False) as loader:
        warehouse = loader.ledger.warehouse
        if not warehouse.tables():
            raise Refused("The warehouse has no tables yet, so there is nothing to compact.")
        return Compacted(*warehouse.compact())
