"""Advisory locks on tables, which the server frees when their holder's connection ends."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from datetime import timedelta

from metaflow_dagster.errors import Unavailable
from metaflow_dagster.warehouse.postgres.driver import run
from metaflow_dagster.warehouse.sql.locks import Locks
from metaflow_dagster.warehouse.sql.session import LOCKS_LOST, Session

_HOLDER = """
    SELECT coalesce(nullif(a.application_name, ''), 'server process ' || l.pid)
    FROM pg_locks l LEFT JOIN pg_stat_activity a USING (pid)
    WHERE l.locktype = 'advisory' AND l.granted AND l.objsubid = 1 AND (l.classid::int8 << 32 | l.objid::int8) = %s
      AND l.database = (SELECT oid FROM pg_database WHERE datname = current_database())
"""


class AdvisoryLocks(Locks):
    def _holder(self, key: int) -> str | None:
        holder = _ask(self._session, _HOLDER, [key])
        return str(holder) if holder else None

    def _try_lock(self, key: int) -> bool:
        return bool(_ask(self._session, "SELECT pg_try_advisory_lock(%s)", [key]))

    def _unlock(self, keys: list[int]) -> None:
        if keys and not self._session.connection.invalidated:
            _ask(self._session, "SELECT count(pg_advisory_unlock(key)) FROM unnest(%s::int8[]) AS key", [keys])


class PooledLocks(AdvisoryLocks):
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
