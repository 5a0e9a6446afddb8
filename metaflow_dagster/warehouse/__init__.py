"""The warehouse: one protocol, and a back end for each engine. Each is imported only when it is opened.

`base` has the protocol. `duck` implements it for DuckDB. `sql` implements it for any database server, and `postgres`
and `mssql` add what is particular to theirs.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

from metaflow_dagster.errors import Unavailable
from metaflow_dagster.metadata.engines import DUCKDB, SQL_SERVER

if TYPE_CHECKING:
    from metaflow_dagster.metadata.settings import Settings
    from metaflow_dagster.warehouse.base import Warehouse


def open_warehouse(settings: "Settings", waiting: Callable[[str], None], create: bool = True) -> "Warehouse | None":
    """Connects to the home's warehouse. Gives None if that is a file that does not exist and `create` is false."""
    if settings.engine == DUCKDB:
        from metaflow_dagster.warehouse.duck.warehouse import open_duckdb

        return open_duckdb(settings, waiting, create)
    try:
        return _open_server(settings)
    except ImportError as error:
        raise Unavailable(
            f"The driver for {settings.engine.name} cannot be loaded ({error}). "
            f'Install it with pip install ".[{settings.engine.extra}]" in the project\'s folder.'
        ) from None


def _open_server(settings: "Settings") -> "Warehouse":
    if settings.engine == SQL_SERVER:
        from metaflow_dagster.warehouse.mssql.server import open_sql_server

        return open_sql_server(settings)
    from metaflow_dagster.warehouse.postgres.server import open_postgres

    return open_postgres(settings)
