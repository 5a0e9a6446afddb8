"""Tells a connection with no files yet from one that is not there, such as a share that is not mounted."""

from collections.abc import Iterable
from pathlib import Path

from metaflow_dagster.datasets.stores import open_store
from metaflow_dagster.datasets.stores.base import Store
from metaflow_dagster.errors import Unavailable
from metaflow_dagster.metadata.specs import ConnectionSpec, TableSpec


def require_root(connection: ConnectionSpec, tables: Iterable[TableSpec], store: Store | None = None) -> None:
    """A folder that one of the tables writes to is made by its first load."""
    if connection.kind == "sftp":
        store = store or open_store(connection)
        folder, is_there = store.place(""), store.exists("")
    else:
        folder, is_there = connection.url, connection.kind != "folder" or Path(connection.url).is_dir()
    if is_there:
        return
    if not any(table.target and table.target.connection.name == connection.name for table in tables):
        raise Unavailable(
            f"The folder {folder} of connection '{connection.name}' is not there. "
            "Mount or create it, or correct its url in settings.toml."
        )
