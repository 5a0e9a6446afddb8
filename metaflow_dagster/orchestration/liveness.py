"""Tells a run whose process has died from one that is at work.

Once the code server has gone down with a run, Dagster's default launcher shows that run as started for ever.
"""

import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from metaflow_dagster.home import Home


def has_died(home: Home, run_id: str) -> bool:
    """Whether the run's process was on this host, and ended in the middle of its work. Says so only once."""
    lock = _lock_file(home, run_id)
    with suppress(OSError, Timeout):
        if lock.with_suffix(".alive").exists():
            with FileLock(lock, timeout=0):
                lock.with_suffix(".alive").unlink()  # raises if the run has just ended well
            _remove(lock)
            return True
    return False


@contextmanager
def sign_of_life(home: Home, run_id: str) -> Iterator[None]:
    """The mark exists only while the lock is held, unless the process dies: the system then frees the lock."""
    lock = _lock_file(home, run_id)
    lock.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        stack.callback(_remove, lock)
        stack.enter_context(FileLock(lock))
        stack.callback(_remove, lock.with_suffix(".alive"))
        lock.with_suffix(".alive").touch()
        yield


def _lock_file(home: Home, run_id: str) -> Path:
    """It is named for the host, since a lock on a shared drive may not reach another."""
    return home.path / ".mfd" / "runs" / f"{socket.gethostname()}-{run_id}.lock"


def _remove(path: Path) -> None:
    with suppress(OSError):  # it may be gone, or on Windows open in another process
        path.unlink()
