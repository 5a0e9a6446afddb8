"""Connects to the server, and reports its errors without secrets."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import psycopg
import sqlalchemy as sa

from metaflow_dagster.errors import Unavailable
from metaflow_dagster.metadata.secrets import redact, safe_url
from metaflow_dagster.metadata.settings import Settings
from metaflow_dagster.warehouse.holders import this_process
from metaflow_dagster.warehouse.obstacles import CONSTRAINT_REMEDY, null_refused

_SESSION = {
    # How values are written as text, which `copy_out` relies on
    "TimeZone": "UTC",
    "DateStyle": "ISO, YMD",
    "extra_float_digits": "3",
    "bytea_output": "hex",
    "standard_conforming_strings": "on",
    "client_encoding": "UTF8",
    # Small deliveries should go by index, and large ones by a hash join in memory
    "random_page_cost": "1.1",
    "work_mem": "64MB",
    "jit": "off",
}
_LONGEST_TIMEOUT_MS = 2**31 - 1
_REMEDIES = {
    "55P03": "Another connection held a lock for longer than lock_timeout; pg_stat_activity shows which.",
    "53100": "Free some disk space on the server and run again.",
    "2BP01": "Drop what depends on it, run again, and then create that anew.",
    **dict.fromkeys(("23503", "23505", "23514", "23P01"), CONSTRAINT_REMEDY),
}


def create_engine(settings: Settings) -> sa.Engine:
    url = sa.make_url(settings.warehouse).set(drivername="postgresql+psycopg")
    url = url.update_query_dict({"connect_timeout": "10", **url.query})
    engine = sa.create_engine(
        url,
        poolclass=sa.NullPool,
        isolation_level="READ COMMITTED",
        enable_from_linting=False,  # a join on NULL alone looks to it like a mistake
        connect_args={"prepare_threshold": None},  # a prepared statement does not survive a change of a column's type
    )
    sa.event.listen(engine, "connect", partial(_configure, settings))
    return engine


def _configure(settings: Settings, connection: psycopg.Connection[Any], _: object) -> None:
    milliseconds = min(max(1, round(settings.lock_timeout.total_seconds() * 1000)), _LONGEST_TIMEOUT_MS)
    values = {**_SESSION, "lock_timeout": str(milliseconds), "application_name": this_process()}
    connection.execute(
        "SELECT set_config(name, value, false) FROM unnest(%s::text[], %s::text[]) AS settings (name, value)",
        [list(values), list(values.values())],
    )
    connection.commit()


@contextmanager
def reported(settings: Settings) -> Iterator[None]:
    try:
        yield
    except (psycopg.Error, sa.exc.DBAPIError, sa.exc.PendingRollbackError, sa.exc.ArgumentError) as error:
        cause = getattr(error, "orig", None) or error
        if isinstance(cause, psycopg.errors.NotNullViolation) and (place := cause.diag).column_name:
            raise null_refused(f"{place.schema_name}.{place.table_name}.{place.column_name}") from None
        message = f"The warehouse {safe_url(settings.warehouse)} failed: {reason(cause)}"
        raise Unavailable(redact(message, settings)) from None


def reason(error: BaseException) -> str:
    """The server's details are left out where they would repeat a row's values."""
    if not isinstance(error, psycopg.Error) or not error.diag.message_primary:
        return " ".join(str(error).split())
    detail = error.diag.message_detail if error.sqlstate in ("0A000", "2BP01") else None
    sentences = [error.diag.message_primary, detail, _REMEDIES.get(error.sqlstate or "")]
    return " ".join(f"{sentence.rstrip('.')}." for sentence in sentences if sentence)
