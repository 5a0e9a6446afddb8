"""Advisory locks on tables, which the server frees when their holder's connection ends."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from hashlib import sha256
from threading import Event

from metaflow_dagster.errors import Unavailable
from metaflow_dagster.warehouse.holders import Patience
from metaflow_dagster.warehouse.postgres.driver import run
from metaflow_dagster.warehouse.sql.session import Session

_HOLDER = """
    SELECT coalesce(nullif(a.application_name, ''), 'server process ' || l.pid)
    FROM pg_locks l LEFT JOIN pg_stat_activity a USING (pid)
    WHERE l.locktype = 'advisory' AND l.granted AND l.objsubid = 1 AND (l.classid::int8 << 32 | l.objid::int8) = %s
      AND l.database = (SELECT oid FROM pg_database WHERE datname = current_database())
"""


class Locks:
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
        while not self._ask("SELECT pg_try_advisory_lock(%s)", key):
            if self.stopping.is_set():
                raise KeyboardInterrupt
            if holder := self._ask(_HOLDER, key):
                patience.wait_for(f"the table {table}", str(holder))
        self._held.append(key)
        self._session.holds_locks = True

    def _ask(self, sql: str, value: object) -> object:
        with self._session.working():
            rows = run(self._session, sql, [value])
        return rows[0][0] if rows else None

    def _release(self) -> None:
        keys, self._finished = self._finished, []
        self._session.holds_locks = bool(self._held)
        if keys and not self._session.connection.invalidated:
            with suppress(Unavailable):  # the connection is gone, and its locks with it
                self._ask("SELECT count(pg_advisory_unlock(key)) FROM unnest(%s::int8[]) AS key", keys)
