"""Application locks, which the server frees when their holder's connection ends."""

from collections.abc import Callable

from metaflow_dagster.errors import Unavailable
from metaflow_dagster.warehouse.mssql.connection import literal, run
from metaflow_dagster.warehouse.sql.session import Session, TableLocks

_GET = "DECLARE @outcome int; EXEC @outcome = sp_getapplock {}, 'Exclusive', {}; SELECT @outcome"


def try_lock(session: Session, key: int) -> bool:
    return _get(session, key, "'Session', 0")


def release(session: Session, key: int) -> None:
    run(session, f"EXEC sp_releaseapplock {_resource(key)}, 'Session'")


def create_once(session: Session, definition: str, find: Callable[[], object]) -> None:
    """Creates what `find` does not find. If another process is creating it just now, this waits for its commit."""
    if find():
        return
    if not _get(session, definition.casefold()[:200], "'Transaction'"):
        raise Unavailable(f"Another connection is creating the {definition}, and has not committed. Run again.")
    if not find():
        run(session, f"CREATE {definition}")


def _get(session: Session, key: int | str, options: str) -> bool:
    return bool(run(session, _GET.format(_resource(key), options))[0][0] >= 0)


def _resource(key: int | str) -> str:
    return literal(f"metaflow_dagster {key}")


class ApplicationLocks(TableLocks):
    def _try_lock(self, key: int) -> bool:
        with self._session.operation():
            return try_lock(self._session, key)

    def _holder(self, key: int) -> str:
        """Names no process, since only an administrator may see who holds a lock."""
        return "another connection"

    def _unlock(self, keys: list[int]) -> None:
        if keys and not self._session.connection.invalidated:
            with self._session.operation():
                for key in keys:
                    release(self._session, key)
