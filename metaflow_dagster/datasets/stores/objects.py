"""Azure Blob Storage, Azure Data Lake Storage and S3, through obstore."""

import hashlib
import re
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, TypeVar

from obstore.exceptions import BaseError, InvalidPathError, NotFoundError
from obstore.store import ObjectStore as Client
from obstore.store import S3Store, from_url

from metaflow_dagster.datasets.stores.base import SourceFile, scratch_file
from metaflow_dagster.datasets.stores.listing import Entry, source_files
from metaflow_dagster.errors import Held, StillChanging, Unavailable
from metaflow_dagster.metadata.path_patterns import PathMatcher, PathPattern
from metaflow_dagster.metadata.secrets import redact
from metaflow_dagster.metadata.specs import ConnectionSpec, DatasetSpec

Result = TypeVar("Result")

# The library's own limit is 30 seconds for a whole request, however large the file.
_TIMEOUTS = {"connect_timeout": "15s", "read_timeout": "120s", "timeout": "24h"}
_HTTP_OPTIONS = re.compile(r"allow_\w+|\w*timeout|proxy_\w+|http[12]_\w+|root_certificate|user_agent")
_RETRIES = 5
_BACKOFF = {"init_backoff": timedelta(seconds=0.2), "max_backoff": timedelta(seconds=15), "base": 3}


class ObjectClient:
    """Wraps obstore's client, and puts its failures in words that are safe to show."""

    def __init__(self, connection: ConnectionSpec) -> None:
        self._connection = connection
        self._url, _, self._query = connection.url.partition("?")

    def place(self, path: str) -> str:
        return redact(self._url.rstrip("/"), self._connection) + "/" + path

    def call(self, action: str, path: str, request: Callable[[Client], Result]) -> Result:
        """Makes a request. If it fails, `action` and `path` go into the message."""
        try:
            return request(self._client)
        except (BaseError, OSError, ValueError, TypeError) as error:
            reason = _reason(redact(str(error), self._connection))
        # Raised out here, so that the library's error, which may hold a signed URL, is not even its context.
        raise Unavailable(
            f"Cannot {action} {self.place(path)} in connection '{self._connection.name}': {reason}. "
            "Check the store, and its url and options in settings.toml."
        )

    @cached_property
    def _client(self) -> Client:
        options: dict[str, Any] = {name.lower(): value for name, value in self._connection.options.items()}
        if self._query:
            options.setdefault("sas_key", self._query)
        plain = any("endpoint" in name and str(value).startswith("http://") for name, value in options.items())
        http = {name: options.pop(name) for name in list(options) if _HTTP_OPTIONS.fullmatch(name)}
        retries = {"max_retries": int(options.pop("max_retries", _RETRIES)), "backoff": _BACKOFF}
        settings: dict[str, Any] = {
            "config": options,
            "client_options": _TIMEOUTS | ({"allow_http": True} if plain else {}) | http,
            "retry_config": retries | {"retry_timeout": timedelta(minutes=1)},
        }
        client: Client = from_url(self._url, **settings)
        return client


def _reason(message: str) -> str:
    """Shortens an error's text. A URL's query and a server's answer may repeat keys, so only a code stays."""
    summary = message.partition("Debug source:")[0]
    code = re.search(r"<Code>(\w+)</Code>", summary)
    summary = re.sub(r"\?[^\s)]*", "", summary.partition("<")[0])
    return " ".join(f"{summary} {code[1] if code else ''}".replace("\ufeff", "").split()).rstrip(".:")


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
    """Shares recent listings among the tables that look under one prefix."""

    def __init__(self, client: ObjectClient) -> None:
        self._client = client
        self._recent: dict[tuple[str, bool], _Listing] = {}
        self._lock = threading.Lock()

    def under(self, folder: str, deep: bool, asker: Hashable) -> Mapping[str, "ObjectMeta"]:
        """Gives the objects under a folder, by path. An `asker` that comes a second time gets a new listing."""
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


if TYPE_CHECKING:
    from obstore import ObjectMeta

_MISSING = (FileNotFoundError, NotFoundError)
_PART_BYTES = 16 * 2**20  # S3 takes 10,000 parts
_PARTS_AT_ONCE = 4
# What S3 allows in a key and obstore does not: a folder named '', '.' or '..', and control characters.
_UNREADABLE = re.compile(r"(?<![^/])\.{0,2}(?=/)|[\x00-\x1f\x7f]")


class ObjectStore:
    """The `Store` for an object store."""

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
        """Uploads the staged file again under its real name, which is atomic.

        A copy on the server is not: Azure may finish it later, and S3's stops at 5 GB.
        """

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
        """Holds the table if one of its files has a key that cannot be fetched. Skipping it would lose its rows."""
        for key in filter(_UNREADABLE.search, objects):
            if objects[key]["size"] and matcher.path_regex().fullmatch(_UNREADABLE.sub("_", key)):
                raise Held(
                    f"{self.place(key)!r} cannot be read, because its key has '//', './' or a control character. "
                    "Rename the object, or move it away."
                )

    def _is_folder(self, meta: "ObjectMeta") -> bool:
        """Tells whether an object is the empty marker that consoles and Hadoop make for a folder."""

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
    """Gives the ETag, or else the size and time. Azure quotes an ETag in its headers, and not in its listings."""
    return (meta["e_tag"] or f"{meta['size']}:{meta['last_modified']:%Y%m%d%H%M%S}").strip('"')


def _beside(path: str, name: str) -> str:
    return str(PurePosixPath(path).with_name(name))


def _upload(client: Client, path: str, local: Path) -> None:
    client.put(path, local, chunk_size=_PART_BYTES, max_concurrency=_PARTS_AT_ONCE)
