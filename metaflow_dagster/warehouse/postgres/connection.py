"""Connects to the server, runs statements on psycopg itself, and reports its errors without secrets or values."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import psycopg
import sqlalchemy as sa
from psycopg.sql import Identifier

from metaflow_dagster.errors import Held, Unavailable
from metaflow_dagster.metadata.secrets import redact, safe_url
from metaflow_dagster.metadata.settings import Settings
from metaflow_dagster.warehouse.errors import CONSTRAINT_REMEDY, DuplicateKey, null_refused
from metaflow_dagster.warehouse.lock_waits import describe_this_process
from metaflow_dagster.warehouse.names import storable
from metaflow_dagster.warehouse.sql.session import Session

_SESSION = {
    # How values are written as text, which `copy_out` relies on
    "TimeZone": "UTC",
    "DateStyle": "ISO, YMD",
    "extra_float_digits": "3",
    "bytea_output": "hex",
    "standard_conforming_strings": "on",
    # Small deliveries should go by index, and large ones by a hash join in memory
    "random_page_cost": "1.1",
    "work_mem": "64MB",
    "jit": "off",
    # A large table is read from its first page, and not from wherever the last scan stopped
    "synchronize_seqscans": "off",
}
_LONGEST_TIMEOUT_MS = 2**31 - 1
_CONFIGURE = """
    SELECT DISTINCT pooled FROM (SELECT pg_backend_pid() <> %s AS pooled) AS connection,
    unnest(%s::text[], %s::text[]) AS settings (name, value) WHERE set_config(name, value, pooled) IS NOT NULL
"""
_NEEDS_TO_WRITE = (
    "Loading needs a role that owns its tables and those of the schema _mfd, and may create schemas and temporary "
    "tables, on a server that takes writes. So does `mfd plan`, which is a load that is rolled back. "
    "`mfd status` and `mfd query` need only USAGE on the schemas and SELECT on their tables."
)
_RECREATE_DEPENDENT = "Drop what depends on it, run again, and then create that anew."
_REMEDIES = {  # by SQLSTATE
    "55P03": "Another connection held a lock for longer than lock_timeout; pg_stat_activity shows which.",
    "53100": "Free some disk space on the server and run again.",
    "2BP01": _RECREATE_DEPENDENT,
    "25006": _NEEDS_TO_WRITE,
    "42501": _NEEDS_TO_WRITE,
    "54011": (
        "Audit columns count too, and so do columns that were dropped. Name the columns that you need in columns.csv "
        "instead of `*`, or spread them over several tables."
    ),
    **dict.fromkeys(("23503", "23505", "23514", "23P01"), CONSTRAINT_REMEDY),
}
_REMEDIES_BY_WORDS = {  # for errors that share their SQLSTATE with unrelated ones
    "cannot alter type of a column used": _RECREATE_DEPENDENT,
    "row is too big": "A row's short values must fit in 8 kB together. Spread the columns over several tables.",
    "index row": "A key may have about 2,700 bytes. Key the table by an expression such as md5(...) instead.",
    "does not have a replica identity": "Give it one with ALTER TABLE ... REPLICA IDENTITY FULL, and run again.",
    "query_wait_timeout": "The pooler had no free connection. Each table that is loading needs two.",
    "statement pooling": "Set the pooler's pool_mode to transaction or session.",
}

_LONGEST_NAME = 63


def create_engine(settings: Settings) -> sa.Engine:
    url = sa.make_url(settings.warehouse).set(drivername="postgresql+psycopg")
    url = url.update_query_dict({"connect_timeout": "10", **url.query, "client_encoding": "UTF8"})
    engine = sa.create_engine(
        url,
        poolclass=sa.NullPool,
        isolation_level="READ COMMITTED",
        enable_from_linting=False,  # a join on NULL alone looks to it like a mistake
        connect_args={"prepare_threshold": None},  # a prepared statement does not survive a change of a column's type
    )
    sa.event.listen(engine, "connect", partial(_on_connect, settings))
    return engine


def connect(settings: Settings, engine: sa.Engine) -> Session:
    """Opens a session. Behind a pooler, our settings are applied again in each transaction."""
    session = Session(engine, partial(translate_errors, settings))
    if is_pooled(session):
        session.after_begin = lambda: _configure(settings, driver_connection(session))
    return session


def is_pooled(session: Session) -> bool:
    """Whether the connection goes through a pooler such as PgBouncer, so that nothing outlasts a transaction."""
    return bool(session.connection.info["pooled"])


def _on_connect(settings: Settings, connection: psycopg.Connection[Any], entry: sa.pool.ConnectionPoolEntry) -> None:
    entry.info["pooled"] = _configure(settings, connection)
    connection.commit()


def _configure(settings: Settings, connection: psycopg.Connection[Any]) -> bool:
    """Applies our settings to the connection, or behind a pooler to this transaction alone, and tells if it is pooled.

    A pooler gives itself away by announcing a process id that is not the server's.
    """
    milliseconds = min(max(1, round(settings.lock_timeout.total_seconds() * 1000)), _LONGEST_TIMEOUT_MS)
    values = {**_SESSION, "lock_timeout": str(milliseconds), "application_name": describe_this_process()}
    [(pooled,)] = connection.execute(_CONFIGURE, [connection.info.backend_pid, list(values), list(values.values())])
    return bool(pooled)


@contextmanager
def translate_errors(settings: Settings) -> Iterator[None]:
    """Turns the errors of psycopg and SQLAlchemy into `Unavailable`, with a remedy and without secrets."""
    try:
        yield
    except (psycopg.Error, sa.exc.DBAPIError, sa.exc.PendingRollbackError, sa.exc.ArgumentError) as error:
        cause = getattr(error, "orig", None) or error
        if isinstance(cause, psycopg.errors.NotNullViolation) and (place := cause.diag).column_name:
            raise null_refused(f"{place.schema_name}.{place.table_name}.{place.column_name}") from None
        message = f"The warehouse {safe_url(settings.warehouse)} failed: {error_message(cause)}"
        failure = DuplicateKey if isinstance(cause, psycopg.errors.UniqueViolation) else Unavailable
        raise failure(redact(message, settings)) from None


def error_message(error: BaseException, remedy: bool = True) -> str:
    """Gives the server's message and a remedy. Its details are left out where they would show a row's values."""
    if not isinstance(error, psycopg.Error) or not error.diag.message_primary:
        return " ".join(str(error).split())
    detail = error.diag.message_detail if error.sqlstate in ("0A000", "2BP01") else None
    by_words = (remedy for words, remedy in _REMEDIES_BY_WORDS.items() if words in error.diag.message_primary)
    advice = _REMEDIES.get(error.sqlstate or "") or next(by_words, None)
    sentences = [error.diag.message_primary, detail, advice if remedy else None]
    return " ".join(f"{sentence.rstrip('.')}." for sentence in sentences if sentence)


def driver_connection(session: Session) -> psycopg.Connection[Any]:
    return cast(psycopg.Connection[Any], session.connection.connection.driver_connection)


def run(session: Session, sql: str, values: Sequence[object] | None = None) -> list[tuple[Any, ...]]:
    """Runs a statement in the session's transaction, and gives its rows.

    `%s` is special only if there are values, so give none with a statement that has a user's name in it.
    """
    cursor = driver_connection(session).execute(sql, values)
    return cursor.fetchall() if cursor.description else []


@contextmanager
def savepoint(session: Session, keep: bool = True) -> Iterator[None]:
    """Rolls the block back after an error, or if `keep` is false, so that the transaction can go on."""
    run(session, "SAVEPOINT attempt")
    try:
        yield
    except BaseException:
        keep = False
        raise
    finally:
        if not driver_connection(session).closed:
            run(session, ("" if keep else "ROLLBACK TO attempt; ") + "RELEASE attempt")


def quoted(*parts: str) -> str:
    """Quotes the parts of a name and joins them with dots. Raises `Held` if the server would cut one."""
    for name in parts:
        if len(storable(name).encode()) > _LONGEST_NAME:
            raise Held(
                f"The name {name!r} has {len(name.encode())} bytes, and PostgreSQL would cut it to {_LONGEST_NAME}. "
                "Give it a shorter name in the seeds."
            )
    return Identifier(*parts).as_string()
