"""What a process says of itself to those that wait for its locks, and what they say of it."""

import os
import socket
import sys
from datetime import timedelta
from pathlib import Path

from metaflow_dagster.errors import Unavailable


def this_process() -> str:
    """The command's arguments are left out, since they may hold secrets."""
    program = Path(sys.argv[0]).name if sys.argv else "python"
    return f"process {os.getpid()} on {socket.gethostname()} ({program})"


def waiting_message(subject: str, holder: str) -> str:
    return f"Waiting for {subject}, which is held by {holder}."


def timed_out(subject: str, holder: str, timeout: timedelta) -> Unavailable:
    return Unavailable(
        f"Gave up after {timeout.total_seconds():g} s of waiting for {subject}, which is held by {holder}. "
        "Let that finish or close it, or raise lock_timeout in settings.toml."
    )
