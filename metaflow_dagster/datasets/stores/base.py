"""`Store`, the interface of a folder, an object store or an SFTP server."""

import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path, PurePosixPath
from typing import Protocol

from metaflow_dagster.metadata.specs import DatasetSpec


@dataclass(frozen=True, slots=True)
class SourceFile:
    """One file as a store listed it."""

    path: str  # relative to its connection, with forward slashes
    parameters: Mapping[str, str]  # what the path gave to parameters that had no value, {date} aside
    date: datetime | None  # the path's {date}: UTC, without a zone
    size: int
    modified: float  # seconds since the epoch; the later of mtime and ctime
    signature: str  # changes whenever the content may have: size, times and inode, or the ETag


class Store(Protocol):
    """A place with files. Paths are relative to its connection.

    A failure raises `Unavailable`, which names the connection and no secret. A file is written in two steps, `stage`
    before the load commits and `publish` after.
    """

    def files(self, dataset: DatasetSpec, parameters: Mapping[str, str]) -> list[SourceFile]:
        """Lists the dataset's ready files, by date and then by name with numbers in numeric order."""

    def place(self, path: str) -> str:
        """Gives the path as a message shows it."""

    def local(self, file: SourceFile) -> AbstractContextManager[Path]:
        """Gives the file on local disk. Entering or leaving raises `StillChanging` if it is not as it was listed."""

    def digest(self, file: SourceFile) -> str:
        """Gives the SHA-256 of the content, in hex."""

    def exists(self, path: str) -> bool: ...

    def stage(self, path: str, hidden: str) -> AbstractContextManager[Path]:
        """Gives a local file to write. On leaving, it lies durably beside `path` under the name `hidden`."""

    def publish(self, path: str, hidden: str) -> None:
        """Atomically gives a staged file its real name. Does nothing if that has been done."""

    def discard(self, path: str, hidden: str) -> None:
        """Removes a staged file, if it is there."""


@contextmanager
def scratch_file(path: str) -> Iterator[Path]:
    """Gives a temporary local path with the same extension, less any marks that a disk may not allow in a name."""
    with tempfile.TemporaryDirectory(prefix="mfd-", ignore_cleanup_errors=True) as folder:
        yield Path(folder, re.sub(r"[^\w.]", "_", f"_{PurePosixPath(path).name[-50:]}", flags=re.ASCII))
