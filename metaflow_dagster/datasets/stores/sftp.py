"""A folder on an SFTP server."""

import hashlib
import posixpath
import shutil
import stat
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from paramiko import SFTPAttributes, SFTPClient

from metaflow_dagster.datasets.stores.base import SourceFile, scratch_file
from metaflow_dagster.datasets.stores.listing import Entry, FolderListing, FolderWalker, source_files
from metaflow_dagster.datasets.stores.sftp_client import SftpClient
from metaflow_dagster.errors import StillChanging, Unavailable
from metaflow_dagster.metadata.path_patterns import PathMatcher, PathPattern
from metaflow_dagster.metadata.specs import ConnectionSpec, DatasetSpec

_TICK_SECONDS = 1.05  # SFTP gives a file's time in whole seconds
_BLOCK_BYTES = 2**20


class SftpStore:
    """The `Store` for an SFTP server."""

    def __init__(self, connection: ConnectionSpec) -> None:
        self._client = SftpClient(connection)

    def files(self, dataset: DatasetSpec, parameters: Mapping[str, str]) -> list[SourceFile]:
        """Lists the files, and waits out the second in which one was written.

        Until that has passed, a file can change and keep its size and time.
        """
        matcher = PathPattern(dataset.path).matcher(parameters)
        walker = _RemoteWalker(self._client)
        entries, now = list(self._entries(walker, matcher)), time.time()
        if young := [entry.modified for entry in entries if abs(now - entry.modified) < _TICK_SECONDS]:
            time.sleep(max(young) + _TICK_SECONDS - now)
        return source_files(self, dataset, matcher, entries, walker.statuses.__contains__)

    def place(self, path: str) -> str:
        return self._client.place(path)

    @contextmanager
    def local(self, file: SourceFile) -> Iterator[Path]:
        self._check_unchanged(file)
        with scratch_file(file.path) as copy:
            try:
                self._client.call("read", file.path, lambda sftp: sftp.get(self._client.remote(file.path), copy))
            finally:
                self._check_unchanged(file)  # half a file is not a bad file
            yield copy
        self._check_unchanged(file)

    def digest(self, file: SourceFile) -> str:
        with self.local(file) as copy, copy.open("rb") as content:
            return hashlib.file_digest(content, "sha256").hexdigest()

    def exists(self, path: str) -> bool:
        return self._status(path) is not None

    @contextmanager
    def stage(self, path: str, hidden: str) -> Iterator[Path]:
        with scratch_file(hidden) as local:
            yield local
            try:
                self._client.call("write", path, lambda sftp: _upload(sftp, local, self._client.remote(path), hidden))
            except BaseException:
                with suppress(Unavailable):
                    self.discard(path, hidden)
                raise

    def publish(self, path: str, hidden: str) -> None:
        """Renames the staged file. To replace a file takes OpenSSH's extension, since SFTP's own rename refuses."""
        target = self._client.remote(path)

        def rename(sftp: SFTPClient) -> None:
            with suppress(FileNotFoundError):
                (sftp.posix_rename if _status(sftp, target) else sftp.rename)(_beside(target, hidden), target)

        self._client.call("write", path, rename)

    def discard(self, path: str, hidden: str) -> None:
        def remove(sftp: SFTPClient) -> None:
            with suppress(FileNotFoundError):
                sftp.remove(_beside(self._client.remote(path), hidden))

        self._client.call("write", path, remove)

    def _entries(self, walker: "_RemoteWalker", matcher: PathMatcher) -> Iterator[Entry]:
        for match in filter(None, map(matcher.path_regex().fullmatch, walker.candidates(matcher))):
            status = walker.statuses[match.string]
            if status is None:
                raise Unavailable(f"{self.place(match.string)} is a link to nothing. Mend or remove it.")
            if stat.S_ISREG(status.st_mode or stat.S_IFREG):
                yield Entry(match, status.st_size or 0, status.st_mtime or 0, _signature(status))

    def _status(self, path: str) -> SFTPAttributes | None:
        return self._client.call("read", path, lambda sftp: _status(sftp, self._client.remote(path)))

    def _check_unchanged(self, file: SourceFile) -> None:
        status = self._status(file.path)
        if status is None or _signature(status) != file.signature:
            raise StillChanging(f"{self.place(file.path)} changed while it was read. The next run will take it.")


class _RemoteWalker(FolderWalker):
    """Lists folders on the server, and keeps each file's size and time. Links are followed."""

    def __init__(self, client: SftpClient) -> None:
        super().__init__("")
        self._client = client
        self._listings: dict[str, FolderListing] = {}
        self.statuses: dict[str, SFTPAttributes | None] = {}

    def listing(self, folder: str) -> FolderListing:
        if folder not in self._listings:
            self._listings[folder] = self._client.call("list", folder, lambda sftp: self._ask(sftp, folder))
        return self._listings[folder]

    def _ask(self, sftp: SFTPClient, folder: str) -> FolderListing:
        remote = self._client.remote(folder)
        try:
            entries = sftp.listdir_attr(remote)
        except FileNotFoundError:
            return FolderListing((0, 0), [], [])
        listing = FolderListing((0, hash(sftp.normalize(remote))), [], [])
        for entry in entries:
            is_link = stat.S_ISLNK(entry.st_mode or 0)
            status = _status(sftp, posixpath.join(remote, entry.filename)) if is_link else entry
            (listing.folders if status and stat.S_ISDIR(status.st_mode or 0) else listing.files).append(entry.filename)
            self.statuses[folder + entry.filename] = status
        return listing


def _status(sftp: SFTPClient, remote: str) -> SFTPAttributes | None:
    try:
        return sftp.stat(remote)
    except FileNotFoundError:
        return None


def _signature(status: SFTPAttributes) -> str:
    return f"{status.st_size}:{status.st_mtime}"


def _beside(remote: str, name: str) -> str:
    return posixpath.join(posixpath.dirname(remote), name)


def _upload(sftp: SFTPClient, local: Path, target: str, hidden: str) -> None:
    """Writes the file beside its target, with the mode of the file that it will replace."""
    _make_folder(sftp, posixpath.dirname(target))
    old, staged = _status(sftp, target), _beside(target, hidden)
    with local.open("rb") as content, sftp.open(staged, "wb") as remote:
        if old and old.st_mode:
            with suppress(OSError):  # some servers have one mode for all their files
                remote.chmod(stat.S_IMODE(old.st_mode))
        remote.set_pipelined()
        shutil.copyfileobj(content, remote, _BLOCK_BYTES)
    if sftp.stat(staged).st_size != local.stat().st_size:
        raise OSError("the server kept only part of the file")


def _make_folder(sftp: SFTPClient, folder: str) -> None:
    if folder.strip("/.") and _status(sftp, folder) is None:
        _make_folder(sftp, posixpath.dirname(folder))
        sftp.mkdir(folder)
