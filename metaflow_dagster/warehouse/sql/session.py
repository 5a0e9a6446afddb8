"""One connection to a server, and its transaction."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import sqlalchemy as sa

from metaflow_dagster.errors import Unavailable
from metaflow_dagster.warehouse.streams import OpenStream

Reporter = Callable[[], AbstractContextManager[None]]  # turns the driver's errors into ours

LOCKS_LOST = "The connection to the warehouse was lost, and this load's locks with it. Run again."


class Session:
    def __init__(self, engine: sa.Engine, reported: Reporter) -> None:
        self.engine, self.reported = engine, reported
        self.after_begin: Callable[[], object] = lambda: None
        self.before_commit: list[Callable[[], None]] = []
        self.after_transaction: list[Callable[[bool], None]] = []  # told whether it committed
        self.holds_locks = False
        self.in_transaction = False
        self._spoilt = False
        self.stream = OpenStream()
        with reported():
            self.connection = engine.connect()

    def close(self) -> None:
        self.stream.abandon()
        with self.reported():
            self.connection.close()

    def execute(self, statement: sa.Executable) -> sa.CursorResult[Any]:
        return self.connection.execute(statement)

    @contextmanager
    def working(self) -> Iterator[None]:
        """Surrounds each use of the connection."""
        with self.transaction():
            try:
                with self.reported():
                    yield
            except (Exception, KeyboardInterrupt):
                self._spoilt = True
                raise

    @contextmanager
    def transaction(self, commit: bool = True) -> Iterator[None]:
        self.stream.abandon()
        if self.in_transaction:
            yield
            return
        self._begin()
        committed = False
        try:
            with self.reported():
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
        with self.reported():
            self.connection.begin()
        self.in_transaction, self._spoilt = True, False

    def _commit(self) -> bool:
        if self._spoilt:  # the server would roll back and report success
            raise Unavailable("The warehouse committed nothing, because an earlier statement failed.")
        with self.reported():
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
