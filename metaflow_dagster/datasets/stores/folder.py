"""A folder on local disk, or on a mounted share."""

import errno
import hashlib
import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from metaflow_dagster.datasets.stores.base import SourceFile
from metaflow_dagster.datasets.stores.listing import Entry, FolderWalker, source_files
from metaflow_dagster.errors import Held, StillChanging, Unavailable
from metaflow_dagster.metadata.path_patterns import PathMatcher, PathPattern
from metaflow_dagster.metadata.specs import ConnectionSpec, DatasetSpec

_WINDOWS = os.name == "nt"
_IN_USE = "Another program, such as Excel, may have it open. Close it there"


class FolderStore:
    """The `Store` for a folder."""

    def __init__(self, connection: ConnectionSpec) -> None:
        self._name = connection.name
        self._root = Path(connection.url)
        self._walker = FolderWalker(connection.url)

    def files(self, dataset: DatasetSpec, parameters: Mapping[str, str]) -> list[SourceFile]:
        matcher = PathPattern(dataset.path).matcher(parameters)
        with self._explaining_errors("read", matcher.folder):
            return source_files(self, dataset, matcher, self._entries(matcher), self.exists)

    def place(self, path: str) -> str:
        return path if self._name == "home" else (self._root / path).as_posix()

    @contextmanager
    def local(self, file: SourceFile) -> Iterator[Path]:
        self._check_unchanged(file)
        with self._explaining_errors("read", file.path):
            (self._root / file.path).open("rb").close()
        try:
            yield self._root / file.path
        except Exception:
            self._check_unchanged(file)  # half a file is not a bad file
            raise
        self._check_unchanged(file)

    def digest(self, file: SourceFile) -> str:
        with self.local(file) as path, self._explaining_errors("read", file.path), path.open("rb") as content:
            return hashlib.file_digest(content, "sha256").hexdigest()

    def exists(self, path: str) -> bool:
        with self._explaining_errors("read", path):
            return _status(self._root / path) is not None

    @contextmanager
    def stage(self, path: str, hidden: str) -> Iterator[Path]:
        staged = (self._root / path).with_name(hidden)
        with self._explaining_errors("write", path):
            _make_folder(staged.parent)
            try:
                old = _status(self._root / path)
                if old:
                    staged.touch(stat.S_IRUSR | stat.S_IWUSR)  # private until it has the target's own rights
                yield staged
                with staged.open("r+b") as written:
                    if old and not _WINDOWS:
                        _copy_rights(old, staged)
                    os.fsync(written.fileno())
                _sync_folder(staged.parent)
            except BaseException:
                staged.unlink(missing_ok=True)
                raise

    def publish(self, path: str, hidden: str) -> None:
        target = self._root / path
        with self._explaining_errors("write", path):
            try:
                target.with_name(hidden).replace(target)
            except FileNotFoundError:
                return
            _sync_folder(target.parent)

    def discard(self, path: str, hidden: str) -> None:
        with self._explaining_errors("write", path):
            (self._root / path).with_name(hidden).unlink(missing_ok=True)

    def _entries(self, matcher: PathMatcher) -> Iterator[Entry]:
        root = "" if Path(matcher.folder).anchor else f"{self._root}{os.sep}"
        for match in filter(None, map(matcher.path_regex(_WINDOWS).fullmatch, self._walker.candidates(matcher))):
            status = _status(root + match.string)
            if status is None:
                self._check_not_dangling(match.string)
            elif stat.S_ISREG(status.st_mode) and not (_WINDOWS and _hidden_on_windows(status)):
                self._check_utf8_name(match.string)
                changed = _changed_ns(root + match.string, status)
                yield Entry(match, status.st_size, max(status.st_mtime, changed / 1e9), _signature(status, changed))

    def _check_not_dangling(self, path: str) -> None:
        if (self._root / path).is_symlink():
            raise Unavailable(
                f"{self.place(path)} in connection '{self._name}' is a link to nothing. Mend or remove it."
            )

    def _check_utf8_name(self, path: str) -> None:
        if not path.isascii() and (legible := path.encode(errors="replace").decode()) != path:
            raise Held(f"{self.place(legible)}: the file's name is not valid UTF-8. Rename it.")

    def _check_unchanged(self, file: SourceFile) -> None:
        with self._explaining_errors("read", file.path):
            status = _status(self._root / file.path)
            signature = status and _signature(status, _changed_ns(self._root / file.path, status))
        if signature != file.signature:
            raise StillChanging(f"{self.place(file.path)} changed while it was read. The next run will take it.")

    @contextmanager
    def _explaining_errors(self, action: str, path: str) -> Iterator[None]:
        """Turns an OSError into `Unavailable`, with the place and a remedy."""
        try:
            yield
        except OSError as error:
            place = error.filename if action == "read" and error.filename else self.place(path)
            remedy = _IN_USE if _may_be_open(self._root / path, error) else "Check the folder and its permissions"
            raise Unavailable(
                f"Cannot {action} {place} in connection '{self._name}': {error.strerror or error}. "
                f"{remedy}, then run again."
            ) from error


def _status(path: str | Path) -> os.stat_result | None:
    try:
        return os.stat(path)  # noqa: PTH116 - making a Path takes longer than the call
    except (FileNotFoundError, NotADirectoryError):
        return None


def _signature(status: os.stat_result, changed_ns: int) -> str:
    return f"{status.st_size}:{status.st_mtime_ns}:{changed_ns}:{status.st_ino}"


def _changed_ns(path: str | Path, status: os.stat_result) -> int:
    """Gives when the file last changed. Unlike its modification time, a program that copies over it cannot set this."""
    if not _WINDOWS:
        return status.st_ctime_ns
    from metaflow_dagster.datasets.stores.windows import change_time_ns

    return change_time_ns(path)


def _may_be_open(path: Path, error: OSError) -> bool:
    """Tells whether the error may mean that Excel has the file open: Windows denies access, and a share is busy."""
    return (error.errno == errno.EBUSY or (_WINDOWS and isinstance(error, PermissionError))) and os.path.isfile(path)  # noqa: PTH113 - never raises


def _hidden_on_windows(status: os.stat_result) -> bool:
    return bool(getattr(status, "st_file_attributes", 0) & stat.FILE_ATTRIBUTE_HIDDEN)


def _copy_rights(old: os.stat_result, path: Path) -> None:
    """Gives a file the mode and group of the one that it replaces. In another group, it gives its group no rights."""
    mode = stat.S_IMODE(old.st_mode)
    try:
        os.chown(path, -1, old.st_gid)
    except OSError:
        mode &= ~stat.S_IRWXG
    with suppress(OSError):  # a mounted share may have one mode for all its files
        path.chmod(mode)


def _make_folder(folder: Path) -> None:
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for path in missing:
        _sync_folder(path.parent)


def _sync_folder(folder: Path) -> None:
    """Makes a new name outlast a power cut. Windows cannot open a folder, and NTFS journals names by itself."""
    if _WINDOWS:
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
