"""The home's folder for temporary files, and the removal of those that killed runs left in it."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from metaflow_dagster.errors import Unavailable
from metaflow_dagster.metadata.state_folder import private_state_folder


def work_folder(home: Path) -> Path:
    return home / ".mfd" / "work"


@contextmanager
def working_in(home: Path) -> Iterator[None]:
    """Marks a run as using the work folder, and first deletes what killed runs left there.

    Each run holds a lock file of its own. If no such lock is held, any spool in the folder has no owner.
    """
    folder = work_folder(home)
    with ExitStack() as stack:
        try:
            private_state_folder(home)
            folder.mkdir(exist_ok=True)
            with FileLock(folder / "sweep.lock"):
                _delete_abandoned_spools(folder)
                lock_file = folder / f"run-{uuid.uuid4().hex}.lock"
                stack.callback(_remove, lock_file)
                stack.enter_context(FileLock(lock_file, thread_local=False))
        except OSError as error:
            raise Unavailable(
                f"Cannot write to {folder}: {error.strerror}. Check its permissions and space."
            ) from error
        yield


def _delete_abandoned_spools(folder: Path) -> None:
    living = [lock_file for lock_file in folder.glob("run-*.lock") if not _removed_if_free(lock_file)]
    for spool in () if living else folder.glob("spool-*"):
        shutil.rmtree(spool, ignore_errors=True)


def _removed_if_free(lock_file: Path) -> bool:
    """Deletes a run's lock file unless that run still holds it. Tells whether it did."""
    try:
        with FileLock(lock_file, blocking=False):
            pass
    except (Timeout, PermissionError):  # another user's run may be alive too
        return False
    _remove(lock_file)
    return True


def _remove(lock_file: Path) -> None:
    with suppress(OSError):  # on Windows, while another run looks at it
        lock_file.unlink()
