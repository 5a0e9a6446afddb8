"""Advisory locks on tables, which the server frees when their holder's connection ends."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from hashlib import sha256
from threading import Event

from metaflow_dagster.errors import Unavailable
from metaflow_dagster.warehouse.holders import Patience
from metaflow_dagster.warehouse.postgres.driver import run
from metaflow_dagster.warehouse.sql.session import LOCKS_LOST, Session

_HOLDER = """
    SELECT coalesce(nullif(a.application_name, ''), 'server process ' || l.pid)
    FROM pg_locks l LEFT JOIN pg_stat_activity a USING (pid)
    WHERE l.locktype = 'advisory' AND l.granted AND l.objsubid = 1 AND (l.classid::int8 << 32 | l.objid::int8) = %s
      AND l.database = (SELECT oid FROM pg_database WHERE datname = current_database())
"""


class Locks:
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
            if holder := _ask(self._session, _HOLDER, [key]):
                patience.wait_for(f"the table {table}", str(holder))
        self._held.append(key)
        self._session.holds_locks = True

    def _release(self) -> None:
        keys, self._finished = self._finished, []
        self._session.holds_locks = bool(self._held)
        with suppress(Unavailable):  # the connection is gone, and its locks with it
            self._unlock(keys)

    def _try_lock(self, key: int) -> bool:
        return bool(_ask(self._session, "SELECT pg_try_advisory_lock(%s)", [key]))

    def _unlock(self, keys: list[int]) -> None:
        if keys and not self._session.connection.invalidated:
            _ask(self._session, "SELECT count(pg_advisory_unlock(key)) FROM unnest(%s::int8[]) AS key", [keys])


class PooledLocks(Locks):
    """Locks behind a connection pooler, which may give each transaction another connection to the server.

    They belong to a transaction that a second session keeps open, and are all freed when the last is released. That
    session's statements take no parameters: one that did would keep its snapshot, and so hold up vacuuming.
    """

    def __init__(self, session: Session, timeout: timedelta, connect: Callable[[], Session]) -> None:
        super().__init__(session, timeout)
        self._connect, self._closing = connect, ExitStack()
        self._keeper: Session | None = None
        session.before_commit.append(self._check_kept)

    def _open_keeper(self) -> Session:
        keeper = self._connect()
        self._closing.callback(keeper.close)
        self._closing.enter_context(keeper.transaction(commit=False))
        _ask(keeper, "SET LOCAL idle_in_transaction_session_timeout = 0")
        return keeper

    def _try_lock(self, key: int) -> bool:
        self._keeper = self._keeper or self._open_keeper()
        return bool(_ask(self._keeper, f"SELECT pg_try_advisory_xact_lock({key})"))

    def _unlock(self, keys: list[int]) -> None:
        if not self._held:
            self._keeper = None
            self._closing.close()

    def _check_kept(self) -> None:
        if self._keeper:
            try:
                _ask(self._keeper, "SELECT 1")
            except Unavailable:
                raise Unavailable(LOCKS_LOST) from None


def _ask(session: Session, sql: str, values: Sequence[object] | None = None) -> object:
    with session.working():
        rows = run(session, sql, values)
    return rows[0][0] if rows else None
