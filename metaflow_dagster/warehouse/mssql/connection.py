"""Connects to the server, runs statements on the driver itself, and reports its errors without secrets or values."""

import re
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, cast

import mssql_python
import sqlalchemy as sa

from metaflow_dagster.errors import Held, Unavailable
from metaflow_dagster.metadata.secrets import MASK, redact, safe_url
from metaflow_dagster.metadata.settings import Settings
from metaflow_dagster.warehouse.errors import CONSTRAINT_REMEDY, DuplicateKey, null_refused
from metaflow_dagster.warehouse.names import storable
from metaflow_dagster.warehouse.sql.session import Session

_LONGEST_NAME = 128
_LONGEST_TIMEOUT_MS = 2**31 - 1
_CONNECT_SECONDS = 30  # a paused Azure SQL database takes a while to wake
_READS_SNAPSHOTS = "SELECT name, is_read_committed_snapshot_on FROM sys.databases WHERE name = DB_NAME()"
_DRIVER_PREFIX = re.compile(r"^(?:\[[^\]]*\])+")
_SHOWN_VALUE = re.compile(r"(duplicate key value is |Truncated value: |converting the \w+ value ).*", re.DOTALL)
_NULL_REFUSED = re.compile(r"NULL into column '(.*)', table '[^.]*\.(.*)'; column does not allow")
_REMEDIES = {  # by the words of the message, since the driver gives no error number
    "lock request time out": "Another connection held a lock for longer than lock_timeout; sp_who2 shows which.",
    "deadlock": "Nothing was committed. Run again.",
    "truncated": "Declare a longer text in columns.csv; an emoji counts twice. A key may have 850 characters.",
    "index entry of length": "A key may have 850 characters in all. Key the table by an expression such as md5(...).",
    "one or more objects access this column": "Drop what depends on it, run again, and then create that anew.",
    "maximum of 1024 columns": "Audit columns count too. Map fewer columns, or spread them over several tables.",
    "permission": "Loading needs the roles db_ddladmin, db_datareader and db_datawriter. So does `mfd plan`.",
    "certificate": "Install the server's certificate on this machine, or add ?TrustServerCertificate=yes to the URL.",
    "constraint": CONSTRAINT_REMEDY,
}


def create_engine(settings: Settings) -> sa.Engine:
    """Makes the SQLAlchemy engine. The driver is told not to reconnect by itself, since that would lose the locks."""
    url = sa.make_url(settings.warehouse).set(drivername="mssql+mssqlpython")
    engine = sa.create_engine(
        url.update_query_dict({"ConnectRetryCount": "0"}),
        poolclass=sa.NullPool,
        enable_from_linting=False,  # a join on NULL alone looks to it like a mistake
        connect_args={"timeout": _CONNECT_SECONDS},
    )
    sa.event.listen(engine, "connect", partial(_configure, settings))
    return engine


def _configure(settings: Settings, connection: mssql_python.Connection, _: object) -> None:
    milliseconds = min(round(settings.lock_timeout.total_seconds() * 1000), _LONGEST_TIMEOUT_MS)
    with closing(connection.cursor()) as cursor:
        cursor.execute(f"SET NOCOUNT OFF; SET LOCK_TIMEOUT {milliseconds}")
        [(database, reads_snapshots)] = cursor.execute(_READS_SNAPSHOTS).fetchall()
    connection.commit()
    if not reads_snapshots:
        raise Unavailable(
            f"In the database {database}, loads and readers would block each other. Have an administrator run "
            f"ALTER DATABASE {quoted(database)} SET READ_COMMITTED_SNAPSHOT ON while nobody is connected."
        )


@contextmanager
def cursor_of(session: Session) -> Iterator[mssql_python.Cursor]:
    connection = cast(mssql_python.Connection, session.connection.connection.driver_connection)
    with closing(connection.cursor()) as cursor:
        yield cursor


def run(session: Session, sql: str, values: Sequence[object] = ()) -> list[tuple[Any, ...]]:
    """Runs a statement in the session's transaction, and gives its rows."""
    with cursor_of(session) as cursor:
        cursor.execute(sql, tuple(values))
        while not cursor.description:  # a later statement's error shows only when its result is reached
            if not cursor.nextset():
                return []
        return [tuple(row) for row in cursor.fetchall()]


def quoted(*parts: str) -> str:
    """Quotes the parts of a name and joins them with dots. Raises `Held` if one is too long."""
    for name in parts:
        if len(storable(name).encode("utf-16-le")) // 2 > _LONGEST_NAME:
            raise Held(f"SQL Server takes {_LONGEST_NAME} characters in a name. Shorten {name!r} in the seeds.")
    return ".".join(f"[{name.replace(']', ']]')}]" for name in parts)


def literal(text: str) -> str:
    """Quotes text for a statement that takes no parameters, such as a call of a system procedure."""
    return "N'" + text.replace("'", "''").replace("\0", "\N{REPLACEMENT CHARACTER}") + "'"


@contextmanager
def translate_errors(settings: Settings) -> Iterator[None]:
    """Turns the errors of the driver and SQLAlchemy into `Unavailable`, with a remedy and without secrets."""
    try:
        yield
    except (mssql_python.Error, sa.exc.DBAPIError, sa.exc.PendingRollbackError, sa.exc.ArgumentError) as error:
        text = message_of(getattr(error, "orig", None) or error)
        if column := _NULL_REFUSED.search(text):
            raise null_refused(f"{column[2]}.{column[1]}") from None
        remedy = next((remedy for words, remedy in _REMEDIES.items() if words in text.lower()), "")
        masked = _SHOWN_VALUE.sub(rf"\1{MASK}", text).rstrip(".")
        failure = DuplicateKey if "duplicate key" in text else Unavailable
        message = f"The warehouse {safe_url(settings.warehouse)} failed: {masked}. {remedy}"
        raise failure(redact(message.rstrip(), settings)) from None


def message_of(error: BaseException) -> str:
    """Gives the server's own words, on one line."""
    return " ".join(_DRIVER_PREFIX.sub("", getattr(error, "ddbc_error", "") or str(error)).split())
