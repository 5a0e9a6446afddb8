"""The DuckDB file itself: locking and opening it, syncing it to disk early, and rewriting it."""

import os
import re
import shutil
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import duckdb
from filelock import FileLock, Timeout

from metaflow_dagster.warehouse.duck.inputs import DATABASE, literal
from metaflow_dagster.warehouse.duck.session import Session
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


class Flusher:
    """Syncs a large write to disk while the load goes on, so that its commit has little left to wait for.

    The commit syncs for itself, so a failure here does no harm.

    Close it after the database. On Unix, closing any handle of a file gives up the process's locks on that file.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._pool = path, ThreadPoolExecutor(1, "flusher")
        self._handle: int | None = None
        self._last: Future[None] | None = None

    def start_sync(self) -> None:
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


@contextmanager
def open_file(
    path: Path, work: Path, wait: LockWait, flusher: Flusher, memory: str
) -> Iterator[duckdb.DuckDBPyConnection]:
    """Waits for the file's lock, and yields a connection with the file attached, created if need be.

    The folder `work` takes the lock, and what spills from memory.
    """
    work.mkdir(parents=True, exist_ok=True)
    subject, limits = f"the warehouse {path}", {"temp_directory": str(work / "spill"), "memory_limit": memory}
    with (
        _our_lock(work, subject, wait),
        closing(flusher),
        duckdb.connect(config={**_SETTINGS, **limits}) as connection,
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
    """Says who holds the lock. The holder writes that down just after it gets the lock."""
    return (note.read_text(encoding="utf-8") if note.exists() else "") or "another run"


def _create(connection: duckdb.DuckDBPyConnection, path: Path) -> None:
    """Creates the file under another name first: DuckDB would refuse one that a crash left without its header."""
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


def storage_version(session: Session) -> str:
    sql = f"SELECT tags['storage_version'] FROM duckdb_databases() WHERE database_name = '{DATABASE}'"
    return str(session.run(sql)[0][0]).removesuffix("+")


def rewrite_file(session: Session, version: str) -> None:
    """Copies the database to a new file of this storage version, which then takes the old one's place.

    That leaves deleted rows and free blocks behind, which a checkpoint does not.
    """
    path = session.path.resolve()
    draft = path.with_name(f".{path.name}.purged")
    leftovers = [draft, draft.with_name(f"{draft.name}.wal")]
    with session.operation():
        try:
            for leftover in leftovers:
                leftover.unlink(missing_ok=True)
            session.run(f"CHECKPOINT {DATABASE}; {attach_draft(draft, version)}")
            shutil.copymode(path, draft)
            session.run(f"COPY FROM DATABASE {DATABASE} TO draft; CHECKPOINT draft")
            session.run(f"DETACH draft; USE memory; DETACH {DATABASE}")
            draft.replace(path)
        finally:
            session.run("DETACH DATABASE IF EXISTS draft")
            for leftover in leftovers:
                leftover.unlink(missing_ok=True)
            session.run(f"ATTACH IF NOT EXISTS {literal(str(path))} AS {DATABASE} (TYPE duckdb); USE {DATABASE}")
