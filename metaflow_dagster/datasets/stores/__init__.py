"""Where files live: folders and object stores, behind one interface."""

from metaflow_dagster.datasets.stores.base import Store
from metaflow_dagster.datasets.stores.folder import FolderStore
from metaflow_dagster.errors import Unavailable
from metaflow_dagster.metadata.specs import ConnectionSpec


def open_store(connection: ConnectionSpec) -> Store:
    """Touches nothing yet. Keep the store for a whole run: its tables then share listings and one client."""
    if connection.kind != "object_store":
        return FolderStore(connection)
    try:
        from metaflow_dagster.datasets.stores.objects import ObjectStore
    except ImportError as error:
        raise Unavailable(
            f"Cannot open connection '{connection.name}': {error}. "
            "Install the extra 'cloud' with pip install \".[cloud]\" in the project's folder."
        ) from None
    return ObjectStore(connection)
