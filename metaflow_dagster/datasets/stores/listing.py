"""Finds the files that match a dataset's path, and puts them in the order in which they load."""

import os
import re
import time
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from functools import cache
from typing import NamedTuple

from metaflow_dagster.datasets.stores.base import SourceFile, Store
from metaflow_dagster.errors import Held
from metaflow_dagster.metadata.path_patterns import ANY_DEPTH, PathMatcher, fixed_name
from metaflow_dagster.metadata.specs import DatasetSpec

_NUMBER = re.compile(r"(\d+)")


class Entry(NamedTuple):
    """A file whose path matches a dataset's pattern."""

    match: re.Match[str]  # of the whole path
    size: int
    modified: float
    signature: str


def source_files(
    store: Store, dataset: DatasetSpec, matcher: PathMatcher, entries: Iterable[Entry], exists: Callable[[str], bool]
) -> list[SourceFile]:
    """Turns a store's entries into the dataset's ready files, in the order in which they load."""
    if dataset.ready:
        entries = _ready(entries, dataset.ready, cache(exists))
    files = [
        SourceFile(
            match.string, matcher.values(match), _date(store, dataset, matcher, match), size, modified, signature
        )
        for match, size, modified, signature in entries
    ]
    return sorted(files, key=_order) if len(files) > 1 else files


def _ready(entries: Iterable[Entry], marker: str, exists: Callable[[str], bool]) -> Iterable[Entry]:
    """Keeps the files that have the `ready` marker beside them."""
    for entry in entries:
        folder, slash, name = entry.match.string.rpartition("/")
        if name != marker and exists(folder + slash + marker):
            yield entry


def _date(store: Store, dataset: DatasetSpec, matcher: PathMatcher, match: re.Match[str]) -> datetime | None:
    try:
        return matcher.date(match, dataset.timezone)
    except (ValueError, OverflowError) as error:
        raise Held(
            f"{store.place(match.string)}: its path fits '{dataset.path}', but the date in it cannot be used: {error}. "
            "Rename the file, or move it away."
        ) from None


def _order(file: SourceFile) -> tuple[datetime, object, str]:
    return file.date or datetime.min, natural_key(file.path), file.path


def natural_key(name: str) -> tuple[str | int, ...]:
    """Gives a sort key that puts part2 before part10, and an accented letter beside its plain one."""
    parts = _NUMBER.split(unicodedata.normalize("NFD", name))
    return tuple(int(part) if n % 2 else part for n, part in enumerate(parts))


_SETTLED_SECONDS = 2  # the coarsest clock of a file system: a younger folder can change without showing it
_SHARED_SECONDS = 2  # mounted object stores never update a folder's times, so no listing is kept for long
_NO_SUCH_SHARE = (53, 67)  # Windows' codes for a server or share out of reach, which Python counts as "not found"


class FolderListing(NamedTuple):
    """The names in one folder. `identity` is its device and inode, by which a link back up is noticed."""

    identity: tuple[int, int]
    folders: list[str]
    files: list[str]


class FolderWalker:
    """Finds the paths that may match a pattern, opening only the folders that can hold one. Raises OSError.

    Paths are relative to `root` unless they are absolute. A folder's path ends in a slash.
    """

    def __init__(self, root: str) -> None:
        self._root = root
        self._recent: dict[str, tuple[tuple[int, int], float, FolderListing]] = {}

    def candidates(self, matcher: PathMatcher) -> Iterator[str]:
        folders = [""]
        for index in range(len(matcher.parts) - 1):
            folders = list(dict.fromkeys(self._descend(folders, matcher, index)))
        fits = matcher.name(len(matcher.parts) - 1).fullmatch
        for folder in folders:
            yield from (folder + name for name in filter(fits, self.listing(folder).files))

    def _descend(self, folders: list[str], matcher: PathMatcher, index: int) -> Iterator[str]:
        """Yields the subfolders of these that match the pattern's part at `index`."""
        name = fixed_name(matcher.parts[index])
        for folder in folders:
            if name is not None:
                yield f"{folder}{name}/"
            elif matcher.parts[index] == ANY_DEPTH:
                yield from self._tree(folder, frozenset())
            else:
                yield from (
                    f"{folder}{n}/" for n in filter(matcher.name(index).fullmatch, self.listing(folder).folders)
                )

    def _tree(self, folder: str, above: frozenset[tuple[int, int]]) -> Iterator[str]:
        """Yields a folder and all below it, but for hidden ones."""
        listing = self.listing(folder)
        if listing.identity[1] and listing.identity in above:  # a link back up
            return
        yield folder
        for name in listing.folders:
            if not name.startswith("."):
                yield from self._tree(f"{folder}{name}/", above | {listing.identity})

    def listing(self, folder: str) -> FolderListing:
        """Lists one folder, which is empty if it is not there. A store that is not on local disk overrides this."""
        try:
            return self._list_existing(os.path.join(self._root, folder))  # noqa: PTH118 - pathlib is slow here
        except (FileNotFoundError, NotADirectoryError) as error:
            if getattr(error, "winerror", None) in _NO_SUCH_SHARE:
                raise
            return FolderListing((0, 0), [], [])

    def _list_existing(self, path: str) -> FolderListing:
        """Lists a folder, or reuses a recent listing if the folder's times show no change."""
        status, now = os.stat(path), time.time()  # noqa: PTH116
        times = status.st_mtime_ns, status.st_ctime_ns
        if (recent := self._recent.get(path)) and recent[0] == times and 0 <= now - recent[1] < _SHARED_SECONDS:
            return recent[2]
        listing = FolderListing((status.st_dev, status.st_ino), [], [])
        with os.scandir(path) as entries:
            for entry in entries:
                (listing.folders if entry.is_dir() else listing.files).append(entry.name)
        if now - max(status.st_mtime, status.st_ctime) > _SETTLED_SECONDS:
            self._recent[path] = times, now, listing
        return listing
