"""Where files live: folders, object stores and SFTP servers, behind one interface."""

from metaflow_dagster.datasets.stores.base import Store
from metaflow_dagster.datasets.stores.folder import FolderStore
from metaflow_dagster.errors import Unavailable
from metaflow_dagster.metadata.specs import ConnectionSpec


def open_store(connection: ConnectionSpec) -> Store:
    """Touches nothing yet. Keep the store for a whole run: its tables then share listings and one client."""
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
