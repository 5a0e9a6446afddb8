"""Keeps the views of views.csv in the warehouse."""

from threading import Lock

from metaflow_dagster.errors import MetaflowError, Unavailable
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.warehouse.base import Warehouse
from metaflow_dagster.warehouse.schema_changes import DefineView
from metaflow_dagster.warehouse.seed_queries import native_sql

_ONE_THREAD = Lock()  # a view's tables may load at the same time


def define_views(catalog: Catalog, warehouse: Warehouse, table: str) -> None:
    """Creates or updates each view that reads the table, once all its tables exist."""
    for view in catalog.views_of(table):
        if all(warehouse.describe(name) is not None for name in view.reads):
            try:
                with _ONE_THREAD, warehouse.locked([view.name], lambda _: None):
                    warehouse.alter(DefineView(view.name, native_sql(warehouse, catalog.settings, view.sql)))
            except MetaflowError as error:
                raise Unavailable(f"{view.place}: the view {view.name} cannot be made. {error}") from None
