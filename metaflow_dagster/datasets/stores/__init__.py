"""Where files live: folders and object stores, behind one interface."""

from metaflow_dagster.datasets.stores.base import Store
from metaflow_dagster.datasets.stores.folder import FolderStore
from metaflow_dagster.metadata.specs import ConnectionSpec


def open_store(connection: ConnectionSpec) -> Store:
    """Touches nothing yet. Keep the store for a whole run: its tables then share folder listings and clients."""
    return FolderStore(connection)
