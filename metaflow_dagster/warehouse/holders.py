"""What a process says of itself to those that wait for its locks, and what they say of it."""

import os
import socket
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

from metaflow_dagster.errors import Unavailable

_POLL_SECONDS = 0.05


def this_process() -> str:
    """The command's arguments are left out, since they may hold secrets."""
    program = Path(sys.argv[0]).name if sys.argv else "python"
    return f"process {os.getpid()} on {socket.gethostname()} ({program})"


class Patience:
    """One wait, however many locks it is for."""

    def __init__(self, timeout: timedelta, waiting: Callable[[str], None]) -> None:
        self._seconds = timeout.total_seconds()
        self._deadline = time.monotonic() + self._seconds
        self._waiting = waiting
        self._announced = ""

    def wait_for(self, subject: str, holder: str) -> None:
        """Pauses before the next try, or raises if the time is up."""
        obstacle = f"{subject}, which is held by {holder}"
        if time.monotonic() >= self._deadline:
            raise Unavailable(
                f"Gave up after {self._seconds:g} s of waiting for {obstacle}. "
                "Let that finish or close it, or raise lock_timeout in settings.toml."
            ) from None
        if obstacle != self._announced:
            self._waiting(f"Waiting for {obstacle}.")
            self._announced = obstacle
        time.sleep(_POLL_SECONDS)
