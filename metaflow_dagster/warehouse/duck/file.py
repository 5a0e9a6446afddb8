"""Takes hold of the DuckDB file, waiting for whoever has it."""

import re
import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import duckdb
from filelock import FileLock, Timeout

from metaflow_dagster.warehouse.duck.flushing import Flusher
from metaflow_dagster.warehouse.duck.quoting import DATABASE, literal
from metaflow_dagster.warehouse.lock_waits import LockWait, describe_this_process

_SETTINGS = {
    "autoinstall_known_extensions": "false",
    "autoload_known_extensions": "false",
    "python_enable_replacements": "false",
}
STORAGE_VERSION = "v1.2.0"  # the oldest DuckDB that opens a new file. Later formats are no smaller.
_BLOCK_BYTES = 2**16  # a table takes at least one block, and DuckDB's usual ones have four times this size
# What DuckDB says of a file in use: on Unix, on Windows, and within one process.
_IN_USE = re.compile(r"Could not set lock|being used by another process|already open in|Unique file handle conflict")
_HOLDER = re.compile(r"(?:lock is held|already open) in\s+(.*?\(PID \d+\))", re.DOTALL)


@contextmanager
def held(path: Path, work: Path, wait: LockWait, flusher: Flusher, memory: str) -> Iterator[duckdb.DuckDBPyConnection]:
    """A connection with the file attached, created if need be. `work` takes the lock and what spills from memory."""
    work.mkdir(parents=True, exist_ok=True)
    subject, room = f"the warehouse {path}", {"temp_directory": str(work / "spill"), "memory_limit": memory}
    with (
        _our_lock(work, subject, wait),
        closing(flusher),
        duckdb.connect(config={**_SETTINGS, **room}) as connection,
    ):
        shutil.rmtree(work / "spill", ignore_errors=True)  # what a killed run left
        connection.execute("SET GLOBAL TimeZone = 'UTC'")
        if not path.exists():
            _create(connection, path)
        _attach(connection, path, subject, wait)
        yield connection


@contextmanager
def _our_lock(work: Path, subject: str, wait: LockWait) -> Iterator[None]:
    lock, note = FileLock(work / "warehouse.lock", thread_local=False), work / "warehouse.holder"
    while not _acquired(lock):
        wait.pause(subject, _noted_holder(note))
    try:
        note.write_text(describe_this_process(), encoding="utf-8")
        yield
    finally:
        lock.release()


def _acquired(lock: FileLock) -> bool:
    with suppress(Timeout):
        lock.acquire(blocking=False)
    return lock.is_locked


def _noted_holder(note: Path) -> str:
    """The holder writes its note just after it gets the lock."""
    return (note.read_text(encoding="utf-8") if note.exists() else "") or "another run"


def _create(connection: duckdb.DuckDBPyConnection, path: Path) -> None:
    """A crash must not leave a file without its header, which DuckDB would refuse from then on."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.new")
    draft.unlink(missing_ok=True)
    connection.execute(f"{attach_draft(draft)}; DETACH draft")
    draft.rename(path)


def attach_draft(path: Path, storage_version: str = STORAGE_VERSION) -> str:
    """Gives the statement that creates a database file, under the name `draft`."""
    options = f"TYPE duckdb, STORAGE_VERSION {literal(storage_version)}, BLOCK_SIZE {_BLOCK_BYTES}"
    return f"ATTACH {literal(str(path))} AS draft ({options})"


def _attach(connection: duckdb.DuckDBPyConnection, path: Path, subject: str, wait: LockWait) -> None:
    while True:
        try:
            connection.execute(f"ATTACH {literal(str(path))} AS {DATABASE} (TYPE duckdb)")
            return
        except duckdb.Error as error:
            if not _IN_USE.search(str(error)):
                raise
            holder = _HOLDER.search(str(error))
            wait.pause(subject, holder[1] if holder else "another connection")
