"""Decides when a checkpoint may vacuum, which is to rewrite tables without their deleted rows.

Left alone, each checkpoint rewrites any table in which that saves a row group: a large table for a few replaced rows,
and all the undo data for one new row.
"""

from collections.abc import Callable
from pathlib import Path
from threading import Lock

_SMALL_FILE_BYTES = 2**27  # a smaller file is always due for a vacuum
_LOADS_BETWEEN_VACUUMS = 32
_MOST_STORED_PER_LIVE_ROW = 1.3  # rows, deleted ones included. Past this a vacuum is needed.


class VacuumPolicy:
    """Allows a vacuum now and then, puts it off after a bulk delete, and forces it once many rows are dead.

    The setting is the whole database's, so one table that needs a vacuum outweighs all that do not.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, Lock()
        self._due = self._needed = self._put_off = False
        self._allowed = True

    def note_load(self, load_id: int) -> None:
        self._due |= load_id % _LOADS_BETWEEN_VACUUMS == 0

    def note_deletion(self, stored: int, live: int) -> None:
        """Notes a bulk delete, after which a table stores `stored` rows of which `live` are not deleted."""
        self._needed |= stored > _MOST_STORED_PER_LIVE_ROW * live
        self._put_off = True

    def apply(self, run: Callable[[str], object]) -> None:
        """Turns vacuuming on or off. Call it before each commit."""
        due = self._due or self._path.stat().st_size < _SMALL_FILE_BYTES
        with self._lock:
            if (allowed := self._needed or (due and not self._put_off)) != self._allowed:
                run("RESET max_vacuum_tasks" if allowed else "SET max_vacuum_tasks = 0")
                self._allowed = allowed
