"""Advisory locks on tables, which the server frees when their holder's connection ends."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from datetime import timedelta

from metaflow_dagster.errors import Unavailable
from metaflow_dagster.warehouse.postgres.connection import run
from metaflow_dagster.warehouse.sql.session import LOCKS_LOST, Session, TableLocks

_HOLDER = """
    SELECT coalesce(nullif(a.application_name, ''), 'server process ' || l.pid)
    FROM pg_locks l LEFT JOIN pg_stat_activity a USING (pid)
    WHERE l.locktype = 'advisory' AND l.granted AND l.objsubid = 1 AND (l.classid::int8 << 32 | l.objid::int8) = %s
      AND l.database = (SELECT oid FROM pg_database WHERE datname = current_database())
"""


class AdvisoryLocks(TableLocks):
    """Session-level locks on the loader's own connection."""

    def _holder(self, key: int) -> str | None:
        holder = _scalar(self._session, _HOLDER, [key])
        return str(holder) if holder else None

    def _try_lock(self, key: int) -> bool:
        return bool(_scalar(self._session, "SELECT pg_try_advisory_lock(%s)", [key]))

    def _unlock(self, keys: list[int]) -> None:
        if keys and not self._session.connection.invalidated:
            _scalar(self._session, "SELECT count(pg_advisory_unlock(key)) FROM unnest(%s::int8[]) AS key", [keys])


class PooledLocks(AdvisoryLocks):
    """Locks behind a connection pooler, which may give each transaction another connection to the server.

    They belong to a transaction that a second session keeps open, and are all freed when the last is released. That
    session's statements take no parameters: one that did would keep its snapshot, and so hold up vacuuming.
    """

    def __init__(self, session: Session, timeout: timedelta, connect: Callable[[], Session]) -> None:
        super().__init__(session, timeout)
        self._connect, self._closing = connect, ExitStack()
        self._lock_session: Session | None = None
        session.before_commit.append(self._check_still_held)

    def _open_lock_session(self) -> Session:
        session = self._connect()
        self._closing.callback(session.close)
        self._closing.enter_context(session.transaction(commit=False))
        _scalar(session, "SET LOCAL idle_in_transaction_session_timeout = 0")
        return session

    def _try_lock(self, key: int) -> bool:
        self._lock_session = self._lock_session or self._open_lock_session()
        return bool(_scalar(self._lock_session, f"SELECT pg_try_advisory_xact_lock({key})"))

    def _unlock(self, keys: list[int]) -> None:
        if not self._held:
            self._lock_session = None
            self._closing.close()

    def _check_still_held(self) -> None:
        if self._lock_session:
            try:
                _scalar(self._lock_session, "SELECT 1")
            except Unavailable:
                raise Unavailable(LOCKS_LOST) from None


def _scalar(session: Session, sql: str, values: Sequence[object] | None = None) -> object:
    with session.operation():
        rows = run(session, sql, values)
    return rows[0][0] if rows else None
