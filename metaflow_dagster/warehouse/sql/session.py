"""One connection to a database server: its transaction, and the table locks that it holds."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import timedelta
from hashlib import sha256
from threading import Event
from typing import Any

import sqlalchemy as sa

from metaflow_dagster.errors import Unavailable
from metaflow_dagster.warehouse.lock_waits import LockWait
from metaflow_dagster.warehouse.streams import OpenStream

ErrorTranslator = Callable[[], AbstractContextManager[None]]  # turns the driver's errors into ours

LOCKS_LOST = "The connection to the warehouse was lost, and this load's locks with it. Run again."


class Session:
    """A SQLAlchemy connection with one transaction at a time, and callbacks for its start, commit and end."""

    def __init__(self, engine: sa.Engine, translate_errors: ErrorTranslator) -> None:
        self.engine, self.translate_errors = engine, translate_errors
        self.after_begin: Callable[[], object] = lambda: None
        self.before_commit: list[Callable[[], None]] = []
        self.after_transaction: list[Callable[[bool], None]] = []  # told whether it committed
        self.holds_locks = False
        self.in_transaction = False
        self._failed = False
        self.stream = OpenStream()
        with translate_errors():
            self.connection = engine.connect()

    def close(self) -> None:
        self.stream.abandon()
        with self.translate_errors():
            self.connection.close()

    def execute(self, statement: sa.Executable) -> sa.CursorResult[Any]:
        return self.connection.execute(statement)

    @contextmanager
    def operation(self) -> Iterator[None]:
        """Wraps one use of the connection: joins or begins a transaction, and translates the driver's errors.

        After an error the transaction refuses to commit.
        """
        with self.transaction():
            try:
                with self.translate_errors():
                    yield
            except (Exception, KeyboardInterrupt):
                self._failed = True
                raise

    @contextmanager
    def transaction(self, commit: bool = True) -> Iterator[None]:
        """Commits on leaving, unless there is an error or `commit` is false. An inner one joins the outer one."""
        self.stream.abandon()
        if self.in_transaction:
            yield
            return
        self._begin()
        committed = False
        try:
            with self.translate_errors():
                self.after_begin()
            try:
                yield
            finally:
                self.stream.abandon()
            committed = commit and self._commit()
        finally:
            self._end(committed)

    def _begin(self) -> None:
        if self.connection.invalidated and self.holds_locks:  # SQLAlchemy would reconnect, without the locks
            raise Unavailable(LOCKS_LOST)
        with self.translate_errors():
            self.connection.begin()
        self.in_transaction, self._failed = True, False

    def _commit(self) -> bool:
        if self._failed:  # the server would roll back and report success
            raise Unavailable("The warehouse committed nothing, because an earlier statement failed.")
        with self.translate_errors():
            for callback in self.before_commit:
                callback()
            self.connection.commit()
        return True

    def _end(self, committed: bool) -> None:
        self.in_transaction = False
        try:
            self.connection.rollback()
        except sa.exc.SQLAlchemyError:
            with suppress(sa.exc.SQLAlchemyError):  # hanging up rolls back too
                self.connection.invalidate()
                self.connection.rollback()
        for callback in self.after_transaction:
            callback(committed)


class TableLocks(ABC):
    """Locks that keep other processes from loading a table. The server frees them if the connection ends."""

    def __init__(self, session: Session, timeout: timedelta) -> None:
        self._session, self._timeout = session, timeout
        self.stopping = Event()
        self._held: list[int] = []
        self._finished: list[int] = []  # kept until the transaction that they guard has ended
        session.after_transaction.append(lambda _: self._release())

    @contextmanager
    def holding(self, tables: Sequence[str], waiting: Callable[[str], None]) -> Iterator[None]:
        """Locks the tables, in name order so that two processes cannot deadlock.

        If a transaction is still open on leaving, the locks are released when it ends.
        """
        wait, before = LockWait(self._timeout, waiting), len(self._held)
        try:
            for table in sorted(tables, key=str.casefold):
                self._take(table, wait)
            yield
        finally:
            self._finished += self._held[before:]
            del self._held[before:]
            self._session.stream.abandon()
            if not self._session.in_transaction:
                self._release()

    def _take(self, table: str, wait: LockWait) -> None:
        key = int.from_bytes(sha256(f"metaflow_dagster {table.casefold()}".encode()).digest()[:8]) >> 1
        while not self._try_lock(key):
            if self.stopping.is_set():
                raise KeyboardInterrupt
            if holder := self._holder(key):
                wait.pause(f"the table {table}", holder)
        self._held.append(key)
        self._session.holds_locks = True

    def _release(self) -> None:
        keys, self._finished = self._finished, []
        self._session.holds_locks = bool(self._held)
        with suppress(Unavailable):  # the connection is gone, and its locks with it
            self._unlock(keys)

    @abstractmethod
    def _try_lock(self, key: int) -> bool:
        """Takes the lock if it is free, and tells whether it did."""

    @abstractmethod
    def _holder(self, key: int) -> str | None:
        """Says who holds the lock, unless it has just been released."""

    @abstractmethod
    def _unlock(self, keys: list[int]) -> None: ...
