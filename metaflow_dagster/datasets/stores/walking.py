"""Finds a pattern's candidates on local disk, opening only the folders that can hold one."""

import os
import time
from collections.abc import Iterator
from typing import NamedTuple

from metaflow_dagster.metadata.path_patterns import ANY_DEPTH, PathMatcher, fixed_name

_SETTLED_SECONDS = 2  # the coarsest clock of a file system: a younger folder can change without showing it
_SHARED_SECONDS = 2  # mounted object stores never update a folder's times, so no listing is kept for long
_NO_SUCH_SHARE = (53, 67)  # Windows' codes for a server or share out of reach, which Python counts as "not found"


class Listing(NamedTuple):
    identity: tuple[int, int]
    folders: list[str]
    files: list[str]


class Walker:
    """Paths are relative to `root` unless they are absolute. A folder's path ends in a slash. Raises OSError."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._recent: dict[str, tuple[tuple[int, int], float, Listing]] = {}

    def candidates(self, matcher: PathMatcher) -> Iterator[str]:
        folders = [""]
        for index in range(len(matcher.parts) - 1):
            folders = list(dict.fromkeys(self._descend(folders, matcher, index)))
        fits = matcher.name(len(matcher.parts) - 1).fullmatch
        for folder in folders:
            yield from (folder + name for name in filter(fits, self.listing(folder).files))

    def _descend(self, folders: list[str], matcher: PathMatcher, index: int) -> Iterator[str]:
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
        listing = self.listing(folder)
        if listing.identity[1] and listing.identity in above:  # a link back up
            return
        yield folder
        for name in listing.folders:
            if not name.startswith("."):
                yield from self._tree(f"{folder}{name}/", above | {listing.identity})

    def listing(self, folder: str) -> Listing:
        """Lists one folder, which is empty if it is not there. A store that is not on local disk overrides this."""
        try:
            return self._list_existing(os.path.join(self._root, folder))  # noqa: PTH118 - pathlib is slow here
        except (FileNotFoundError, NotADirectoryError) as error:
            if getattr(error, "winerror", None) in _NO_SUCH_SHARE:
                raise
            return Listing((0, 0), [], [])

    def _list_existing(self, path: str) -> Listing:
        status, now = os.stat(path), time.time()  # noqa: PTH116
        times = status.st_mtime_ns, status.st_ctime_ns
        if (recent := self._recent.get(path)) and recent[0] == times and 0 <= now - recent[1] < _SHARED_SECONDS:
            return recent[2]
        listing = Listing((status.st_dev, status.st_ino), [], [])
        with os.scandir(path) as entries:
            for entry in entries:
                (listing.folders if entry.is_dir() else listing.files).append(entry.name)
        if now - max(status.st_mtime, status.st_ctime) > _SETTLED_SECONDS:
            self._recent[path] = times, now, listing
        return listing
