"""Locks on tables, which the server frees when their holder's connection ends."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from hashlib import sha256
from threading import Event

from metaflow_dagster.errors import Unavailable
from metaflow_dagster.warehouse.holders import Patience
from metaflow_dagster.warehouse.sql.session import Session


class Locks(ABC):
    """Locks that belong to the session's own connection."""

    def __init__(self, session: Session, timeout: timedelta) -> None:
        self._session, self._timeout = session, timeout
        self.stopping = Event()
        self._held: list[int] = []
        self._finished: list[int] = []  # kept until the transaction that they guard has ended
        session.after_transaction.append(lambda _: self._release())

    @contextmanager
    def holding(self, tables: Sequence[str], waiting: Callable[[str], None]) -> Iterator[None]:
        patience, before = Patience(self._timeout, waiting), len(self._held)
        try:
            for table in sorted(tables, key=str.casefold):
                self._take(table, patience)
            yield
        finally:
            self._finished += self._held[before:]
            del self._held[before:]
            self._session.stream.abandon()
            if not self._session.in_transaction:
                self._release()

    def _take(self, table: str, patience: Patience) -> None:
        key = int.from_bytes(sha256(f"metaflow_dagster {table.casefold()}".encode()).digest()[:8]) >> 1
        while not self._try_lock(key):
            if self.stopping.is_set():
                raise KeyboardInterrupt
            if holder := self._holder(key):
                patience.wait_for(f"the table {table}", holder)
        self._held.append(key)
        self._session.holds_locks = True

    def _release(self) -> None:
        keys, self._finished = self._finished, []
        self._session.holds_locks = bool(self._held)
        with suppress(Unavailable):  # the connection is gone, and its locks with it
            self._unlock(keys)

    @abstractmethod
    def _try_lock(self, key: int) -> bool: ...

    @abstractmethod
    def _holder(self, key: int) -> str | None:
        """Says who holds the lock, unless it has just been released."""

    @abstractmethod
    def _unlock(self, keys: list[int]) -> None: ...
