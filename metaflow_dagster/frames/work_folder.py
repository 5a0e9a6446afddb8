"""The home's work folder, and the removal of what killed runs left in it."""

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
    """Each run holds a lock in the folder. Spools that were there when no such lock was held have no owner."""
    folder = work_folder(home)
    with ExitStack() as stack:
        try:
            private_state_folder(home)
            folder.mkdir(exist_ok=True)
            with FileLock(folder / "sweep.lock"):
                _sweep(folder)
                mark = folder / f"run-{uuid.uuid4().hex}.lock"
                stack.callback(_remove, mark)
                stack.enter_context(FileLock(mark, thread_local=False))
        except OSError as error:
            raise Unavailable(
                f"Cannot write to {folder}: {error.strerror}. Check its permissions and space."
            ) from error
        yield


def _sweep(folder: Path) -> None:
    living = [mark for mark in folder.glob("run-*.lock") if not _removed_if_free(mark)]
    for spool in () if living else folder.glob("spool-*"):
        shutil.rmtree(spool, ignore_errors=True)


def _removed_if_free(mark: Path) -> bool:
    try:
        with FileLock(mark, blocking=False):
            pass
    except (Timeout, PermissionError):  # another user's run may be alive too
        return False
    _remove(mark)
    return True


def _remove(mark: Path) -> None:
    with suppress(OSError):  # on Windows, while another run looks at it
        mark.unlink()
