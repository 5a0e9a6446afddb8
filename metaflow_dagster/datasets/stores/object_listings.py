"""Listings of an object store, shared among the tables that look under one prefix."""

import threading
import time
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from obstore.exceptions import InvalidPathError
from obstore.store import S3Store

from metaflow_dagster.datasets.stores.object_client import Client, ObjectClient
from metaflow_dagster.errors import Unavailable

if TYPE_CHECKING:
    from obstore import ObjectMeta

_SHARED_SECONDS = 10


@dataclass
class _Listing:
    objects: Mapping[str, "ObjectMeta"]
    failure: str | None
    made: float = field(default_factory=time.monotonic)
    askers: set[Hashable] = field(default_factory=set)


class ObjectListings:
    def __init__(self, client: ObjectClient) -> None:
        self._client = client
        self._recent: dict[tuple[str, bool], _Listing] = {}
        self._lock = threading.Lock()

    def under(self, folder: str, deep: bool, asker: Hashable) -> Mapping[str, "ObjectMeta"]:
        """By path. Whoever asks a second time wants news, and so gets a new listing."""
        with self._lock:
            listing = self._recent.get((folder, deep))
            if listing is None or asker in listing.askers or time.monotonic() - listing.made > _SHARED_SECONDS:
                listing = self._recent[folder, deep] = self._list(folder, deep)
            listing.askers.add(asker)
        if listing.failure:
            raise Unavailable(listing.failure)
        return listing.objects

    def forget(self) -> None:
        with self._lock:
            self._recent.clear()

    def _list(self, folder: str, deep: bool) -> _Listing:
        try:
            listed = self._client.call("list", folder, lambda client: _every_page(client, folder, deep))
        except Unavailable as error:
            return _Listing({}, str(error))
        # The marker `a.csv/` is listed as `a.csv`, and must not take the place of a file of that name.
        return _Listing({each["path"]: each for each in sorted(listed, key=lambda each: each["size"] > 0)}, None)


def _every_page(client: Client, folder: str, deep: bool) -> list["ObjectMeta"]:
    prefix = folder.rstrip("/") or None
    try:
        return list(client.list(prefix).collect() if deep else client.list_with_delimiter(prefix)["objects"])
    except InvalidPathError as error:
        if not isinstance(client, S3Store):
            raise ValueError(f"an object's name cannot be read, so rename or delete it: {error}") from None
    from metaflow_dagster.datasets.stores.s3_keys import list_keys  # slow to import

    return list_keys(client, folder, deep)
