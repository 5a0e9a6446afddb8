"""Gets a large write to disk while the load goes on, so that its commit has little left to wait for."""

import os
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path


class Flusher:
    """Only a head start: the commit syncs for itself, so a failure here is of no account.

    Close it after the database. On Unix, closing any handle of a file gives up the process's locks on that file.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._pool = path, ThreadPoolExecutor(1, "flusher")
        self._handle: int | None = None
        self._last: Future[None] | None = None

    def nudge(self) -> None:
        if self._last is None or self._last.done():
            self._last = self._pool.submit(self._sync)

    def _sync(self) -> None:
        if self._handle is None:
            self._handle = os.open(self._path, os.O_RDONLY)
        os.fsync(self._handle)

    def close(self) -> None:
        self._pool.shutdown()
        if self._handle is not None:
            os.close(self._handle)
