"""How much memory DuckDB may take.

It fills whatever it is allowed with cached blocks, so it starts with little. Some work cannot spill to disk, such as
very long texts and large indexes. Where that runs short, the home remembers to allow more.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import duckdb

from metaflow_dagster.errors import ShortOfMemory, Unavailable
from metaflow_dagster.warehouse.duck.errors import MemoryLimitReached

FIRST_MIB = 640
_GROWTH = 4


class Memory:
    """DuckDB's memory limit. A raised one is kept in a file, for later runs."""

    def __init__(self, work: Path) -> None:
        self._note = work / "duckdb.memory"
        noted = self._note.read_text(encoding="utf-8", errors="replace") if self._note.exists() else ""
        self._mib = self._in_force = min(int(noted), _machine_mib()) if noted.strip().isdecimal() else FIRST_MIB

    @property
    def limit(self) -> str:
        return f"{self._in_force}MiB"

    def statements(self) -> list[str]:
        """Gives the statement that puts a raised limit in force, if one is waiting."""
        grown, self._in_force = self._mib > self._in_force, self._mib
        return [f"SET memory_limit = '{self.limit}'"] * grown

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Raises the limit if the block runs out of memory, and fails with an error that says to try again."""
        try:
            yield
        except MemoryLimitReached as error:
            raise self._grown(str(error).partition("\n")[0]) from error

    def _grown(self, failure: str) -> Unavailable:
        most = _machine_mib()
        if self._in_force >= most:
            return Unavailable(f"{failure}. That is all this machine has: split the work, or use a larger machine.")
        self._mib = min(_GROWTH * self._in_force, most)
        self._note.parent.mkdir(exist_ok=True)
        self._note.write_text(str(self._mib), encoding="utf-8")
        return ShortOfMemory(f"{failure}. DuckDB may now take {self._mib:,} MiB: run the command again.")


def _machine_mib() -> int:
    """Gives DuckDB's own default limit, which heeds a container's."""
    with duckdb.connect() as fresh:
        return (
            int(fresh.execute("SELECT parse_formatted_bytes(current_setting('memory_limit'))").fetchall()[0][0]) >> 20
        )
