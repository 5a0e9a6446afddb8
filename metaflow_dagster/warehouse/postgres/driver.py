"""Statements that go to psycopg directly, on the session's connection and in its transaction."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import psycopg
from psycopg.sql import Identifier

from metaflow_dagster.errors import Held
from metaflow_dagster.warehouse.names import storable
from metaflow_dagster.warehouse.sql.session import Session

_LONGEST_NAME = 63


def driver(session: Session) -> psycopg.Connection[Any]:
    return cast(psycopg.Connection[Any], session.connection.connection.driver_connection)


def run(session: Session, sql: str, values: Sequence[object] | None = None) -> list[tuple[Any, ...]]:
    """`%s` is special only if there are values, so give none with a statement that has a user's name in it."""
    cursor = driver(session).execute(sql, values)
    return cursor.fetchall() if cursor.description else []


@contextmanager
def savepoint(session: Session, keep: bool = True) -> Iterator[None]:
    """Lets the transaction go on after an error."""
    run(session, "SAVEPOINT attempt")
    try:
        yield
    except BaseException:
        keep = False
        raise
    finally:
        if not driver(session).closed:
            run(session, ("" if keep else "ROLLBACK TO attempt; ") + "RELEASE attempt")


def quoted(*parts: str) -> str:
    for name in parts:
        if len(storable(name).encode()) > _LONGEST_NAME:
            raise Held(
                f"The name {name!r} has {len(name.encode())} bytes, and PostgreSQL would cut it to {_LONGEST_NAME}. "
                "Give it a shorter name in the seeds."
            )
    return Identifier(*parts).as_string()
