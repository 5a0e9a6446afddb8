"""Waiting for a lock that another process holds, and telling the user who holds it."""

import os
import socket
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

from metaflow_dagster.errors import Unavailable

_POLL_SECONDS = 0.05


def describe_this_process() -> str:
    """Names this process to those that wait for its locks. Its arguments are left out: they may hold secrets."""
    program = Path(sys.argv[0]).name if sys.argv else "python"
    return f"process {os.getpid()} on {socket.gethostname()} ({program})"


class LockWait:
    """A wait for one or more locks, with one deadline. `waiting` is told once of each lock that is in the way."""

    def __init__(self, timeout: timedelta, waiting: Callable[[str], None]) -> None:
        self._seconds = timeout.total_seconds()
        self._deadline = time.monotonic() + self._seconds
        self._waiting = waiting
        self._announced = ""

    def pause(self, subject: str, holder: str) -> None:
        """Pauses before the next try, or raises if the time is up."""
        lock = f"{subject}, which is held by {holder}"
        if time.monotonic() >= self._deadline:
            raise Unavailable(
                f"Gave up after {self._seconds:g} s of waiting for {lock}. "
                "Let that finish or close it, or raise lock_timeout in settings.toml."
            ) from None
        if lock != self._announced:
            self._waiting(f"Waiting for {lock}.")
            self._announced = lock
        time.sleep(_POLL_SECONDS)
