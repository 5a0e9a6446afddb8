"""Where files live: folders, object stores and SFTP servers, behind one interface."""

from collections.abc import Iterable
from pathlib import Path

from metaflow_dagster.datasets.stores.base import Store
from metaflow_dagster.datasets.stores.folder import FolderStore
from metaflow_dagster.errors import Unavailable
from metaflow_dagster.metadata.specs import ConnectionSpec, TableSpec


def open_store(connection: ConnectionSpec) -> Store:
    """Gives the store for a connection, without connecting yet.

    Keep it for a whole run, so that its tables share listings and one client.
    """
    try:
        if connection.kind == "sftp":
            from metaflow_dagster.datasets.stores.sftp import SftpStore

            return SftpStore(connection)
        if connection.kind == "object_store":
            from metaflow_dagster.datasets.stores.objects import ObjectStore

            return ObjectStore(connection)
    except ImportError as error:
        extra = "sftp" if connection.kind == "sftp" else "cloud"
        raise Unavailable(
            f"Cannot open connection '{connection.name}': {error}. "
            f"Install the extra '{extra}' with pip install \".[{extra}]\" in the project's folder."
        ) from None
    return FolderStore(connection)


def require_root(connection: ConnectionSpec, tables: Iterable[TableSpec], store: Store | None = None) -> None:
    """Raises Unavailable if the connection's folder is not there, as when a share is not mounted.

    Otherwise that would look like a folder with no files yet. A folder that one of the tables writes to need not be
    there, since its first load makes it.
    """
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
