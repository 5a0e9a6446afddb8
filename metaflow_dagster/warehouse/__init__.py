"""The warehouse back ends. Each is imported only when it is opened."""

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from metaflow_dagster.metadata.settings import Settings
    from metaflow_dagster.warehouse.base import Warehouse


def open_warehouse(settings: "Settings", waiting: Callable[[str], None], create: bool = True) -> "Warehouse | None":
    """The home's warehouse; None only if it is a file that does not exist and `create` is false."""
    if not settings.on_postgresql:
        from metaflow_dagster.warehouse.duck.warehouse import open_duckdb

        return open_duckdb(settings, waiting, create)
    from metaflow_dagster.warehouse.postgres.server import open_postgres

    return open_postgres(settings)
