"""Azure Blob Storage, Azure Data Lake Storage and S3."""

import hashlib
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from obstore.exceptions import InvalidPathError, NotFoundError

from metaflow_dagster.datasets.stores.base import SourceFile, scratch_file
from metaflow_dagster.datasets.stores.listing import Entry, source_files
from metaflow_dagster.datasets.stores.object_client import Client, ObjectClient
from metaflow_dagster.datasets.stores.object_listings import ObjectListings
from metaflow_dagster.errors import Held, StillChanging
from metaflow_dagster.metadata.path_patterns import PathMatcher, PathPattern
from metaflow_dagster.metadata.specs import ConnectionSpec, DatasetSpec

if TYPE_CHECKING:
    from obstore import ObjectMeta

_MISSING = (FileNotFoundError, NotFoundError)
_PART_BYTES = 16 * 2**20  # S3 takes 10,000 parts
_PARTS_AT_ONCE = 4
# What S3 allows in a key and obstore does not: a folder named '', '.' or '..', and control characters.
_UNREADABLE = re.compile(r"(?<![^/])\.{0,2}(?=/)|[\x00-\x1f\x7f]")


class ObjectStore:
    def __init__(self, connection: ConnectionSpec) -> None:
        self._client = ObjectClient(connection)
        self._listings = ObjectListings(self._client)

    def files(self, dataset: DatasetSpec, parameters: Mapping[str, str]) -> list[SourceFile]:
        matcher = PathPattern(dataset.path.lstrip("/")).matcher(parameters)
        if ".." in matcher.folder.split("/"):
            raise Held(f"{dataset.path}: an object store has no '..'. Give the path from the connection's url.")
        deep = matcher.folder.count("/") < len(matcher.parts) - 1
        objects = self._listings.under(matcher.folder, deep, (dataset.name, dataset.path, *parameters.items()))
        self._refuse_unreadable(matcher, objects)
        entries = (
            Entry(match, meta["size"], meta["last_modified"].timestamp(), _signature(meta))
            for match in filter(None, map(matcher.path_regex().fullmatch, objects))
            if not self._is_folder(meta := objects[match.string])
        )
        return source_files(self, dataset, matcher, entries, objects.__contains__)

    def place(self, path: str) -> str:
        return self._client.place(path)

    @contextmanager
    def local(self, file: SourceFile) -> Iterator[Path]:
        with scratch_file(file.path) as copy:
            with copy.open("wb") as content:
                self._download(file, content.write)
            yield copy
        self._check_unchanged(file, self._signature_now(file.path))

    def digest(self, file: SourceFile) -> str:
        digest = hashlib.sha256()
        self._download(file, digest.update)
        return digest.hexdigest()

    def exists(self, path: str) -> bool:
        return self._signature_now(path) is not None

    @contextmanager
    def stage(self, path: str, hidden: str) -> Iterator[Path]:
        with scratch_file(hidden) as local:
            yield local
            self._client.call("write", path, lambda client: _upload(client, _beside(path, hidden), local))

    def publish(self, path: str, hidden: str) -> None:
        """Uploads it again, which is atomic. A copy on the server is not: Azure may finish it later, and S3's stops
        at 5 GB."""

        def move(client: Client) -> None:
            try:
                staged = client.get(_beside(path, hidden))
            except _MISSING:
                return
            with scratch_file(hidden) as local:
                with local.open("wb") as content:
                    content.writelines(staged.stream())
                _upload(client, path, local)

        self._client.call("write", path, move)
        self.discard(path, hidden)
        self._listings.forget()

    def discard(self, path: str, hidden: str) -> None:
        def delete(client: Client) -> None:
            with suppress(*_MISSING):
                client.delete(_beside(path, hidden))

        self._client.call("write", path, delete)

    def _refuse_unreadable(self, matcher: PathMatcher, objects: Mapping[str, "ObjectMeta"]) -> None:
        """Passing over a key that cannot be fetched would lose its rows, if it is one of the dataset's files."""
        for key in filter(_UNREADABLE.search, objects):
            if objects[key]["size"] and matcher.path_regex().fullmatch(_UNREADABLE.sub("_", key)):
                raise Held(
                    f"{self.place(key)!r} cannot be read, because its key has '//', './' or a control character. "
                    "Rename the object, or move it away."
                )

    def _is_folder(self, meta: "ObjectMeta") -> bool:
        """Consoles and Hadoop mark a folder with an empty object of its name, which may look like a file's."""

        def has_content(client: Client) -> bool:
            try:
                return bool(next(iter(client.list(meta["path"], chunk_size=1)), None))  # S3 lists the marker itself
            except InvalidPathError:
                return True

        if meta["size"]:
            return False
        return not PurePosixPath(meta["path"]).suffix or self._client.call("list", meta["path"], has_content)

    def _download(self, file: SourceFile, take: Callable[[bytes], object]) -> None:
        def fetch(client: Client) -> str | None:
            try:
                result = client.get(file.path)
            except _MISSING:
                return None
            signature = _signature(result.meta)
            for chunk in result.stream() if signature == file.signature else ():
                take(chunk)
            return signature

        self._check_unchanged(file, self._client.call("read", file.path, fetch))

    def _signature_now(self, path: str) -> str | None:
        def head(client: Client) -> str | None:
            with suppress(*_MISSING):
                return _signature(client.head(path))
            return None

        return self._client.call("read", path, head)

    def _check_unchanged(self, file: SourceFile, signature: str | None) -> None:
        if signature != file.signature:
            self._listings.forget()
            raise StillChanging(f"{self.place(file.path)} changed while it was read. The next run will take it.")


def _signature(meta: "ObjectMeta") -> str:
    """Azure quotes an ETag in its headers, and not in its listings."""
    return (meta["e_tag"] or f"{meta['size']}:{meta['last_modified']:%Y%m%d%H%M%S}").strip('"')


def _beside(path: str, name: str) -> str:
    return str(PurePosixPath(path).with_name(name))


def _upload(client: Client, path: str, local: Path) -> None:
    client.put(path, local, chunk_size=_PART_BYTES, max_concurrency=_PARTS_AT_ONCE)
