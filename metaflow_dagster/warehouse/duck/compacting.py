"""Decides whether checkpoints may compact the file.

Left alone, each one rewrites any table in which that saves a row group: a large table for a few replaced rows, and all
the undo data for one new row.
"""

from collections.abc import Callable
from pathlib import Path
from threading import Lock

_SMALL_FILE_BYTES = 2**27  # for which compacting is always due
_EVERY = 32  # loads
_WORTH_IT = 1.3  # rows stored, deleted ones included, per live row


class Compacting:
    """The setting is the whole database's, so one table that needs it outweighs all that do not."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, Lock()
        self._due = self._needed = self._put_off = False
        self._allowed = True

    def note_load(self, load_id: int) -> None:
        self._due |= load_id % _EVERY == 0

    def note_deletion(self, stored: int, live: int) -> None:
        """Of many rows."""
        self._needed |= stored > _WORTH_IT * live
        self._put_off = True

    def apply(self, run: Callable[[str], object]) -> None:
        due = self._due or self._path.stat().st_size < _SMALL_FILE_BYTES
        with self._lock:
            if (allowed := self._needed or (due and not self._put_off)) != self._allowed:
                run("RESET max_vacuum_tasks" if allowed else "SET max_vacuum_tasks = 0")
                self._allowed = allowed
