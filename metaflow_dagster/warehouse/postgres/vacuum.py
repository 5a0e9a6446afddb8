"""Clears old values from the files of the tables, and checks that they are gone.

A plain VACUUM would leave the bytes in the free space. VACUUM FULL writes a new file, but copies the old rows that
some transaction may still see, and passes over a table that the role does not own. It reports neither as an error.
All names of tables here are quoted.
"""

import time
from collections.abc import Sequence
from datetime import timedelta

from metaflow_dagster.errors import Unavailable
from metaflow_dagster.warehouse.postgres.connection import driver_connection, run
from metaflow_dagster.warehouse.sql.session import Session

_LONGEST_WAIT = timedelta(seconds=30)  # for older transactions to end
_POLL_SECONDS = 0.05
_STATISTICS = "pg_catalog.pg_statistic"  # it has sample values of every column
_OWNS_DATABASE = "SELECT pg_has_role(datdba, 'USAGE') FROM pg_database WHERE datname = current_database()"
_NEW_TRANSACTION_ID = "SELECT (txid_current() & 4294967295)::text"
# A transaction that has written counts in any database, since it is part of the vacuum's own snapshot.
_OLDER_TRANSACTIONS = """
    WITH mark AS (SELECT age(%s::xid))
    SELECT format('server process %%s (%%s)', pid, concat_ws(', ', usename, nullif(application_name, '')))
    FROM pg_stat_activity, mark
    WHERE pid <> pg_backend_pid() AND pid NOT IN (SELECT pid FROM pg_stat_progress_vacuum)
      AND (age(backend_xid) > age OR age(backend_xmin) > age AND coalesce(datname = current_database(), true))
    UNION ALL
    SELECT format('the prepared transaction %%L', gid) FROM pg_prepared_xacts, mark WHERE age(transaction) > age
    UNION ALL
    SELECT format('the replication slot %%I', slot_name) FROM pg_replication_slots, mark WHERE age(xmin) > age
"""
# VACUUM FULL sets relfrozenxid to the oldest transaction for which it had to keep rows.
_UNCLEARED = """
    SELECT c.oid::regclass::text, pg_get_userbyid(c.relowner), pg_has_role(c.relowner, 'USAGE')
    FROM unnest(%s::regclass[]) AS wanted LEFT JOIN pg_partition_tree(wanted) part ON true
    JOIN pg_class c ON c.oid = coalesce(part.relid, wanted)
    WHERE c.relkind = 'r' AND age(c.relfrozenxid) > age(%s::xid) ORDER BY 1
"""


def rewrite_tables(session: Session, tables: Sequence[str], timeout: timedelta) -> None:
    """Rewrites the tables' files without their old rows, or raises `Unavailable` and says what prevents that."""
    if not tables:
        return
    with session.operation():
        run(session, f"ANALYZE {', '.join(tables)}")
    with session.operation():
        [(mark,)] = run(session, _NEW_TRANSACTION_ID)
        [(owns_database,)] = run(session, _OWNS_DATABASE)
    _wait_for_older_transactions(session, mark, min(timeout, _LONGEST_WAIT))
    for table in [*tables, *[_STATISTICS] * owns_database]:
        _vacuum(session, table)
    with session.operation():
        uncleared = run(session, _UNCLEARED, [list(tables), mark])
    for table, owner, ours in uncleared:
        if not (ours or owns_database):
            raise Unavailable(
                f"PostgreSQL lets only its owner, {owner}, rewrite the file of {table}. Connect as that role, or "
                "make the loader's role the owner with ALTER TABLE ... OWNER TO."
            )
    if uncleared:
        raise Unavailable(f"PostgreSQL kept old rows of {uncleared[0][0]} for an older transaction. Let it end.")


def _wait_for_older_transactions(session: Session, mark: str, timeout: timedelta) -> None:
    deadline = time.monotonic() + timeout.total_seconds()
    while True:
        with session.operation():
            older = [name for (name,) in run(session, _OLDER_TRANSACTIONS, [mark])]
        if not older:
            return
        if time.monotonic() >= deadline:
            raise Unavailable(
                f"PostgreSQL keeps old rows for as long as an older transaction may read them: {', '.join(older)}. "
                "Let that finish, or end it."
            )
        time.sleep(_POLL_SECONDS)


def _vacuum(session: Session, table: str) -> None:
    """Runs VACUUM FULL on the table.

    VACUUM runs outside any transaction, where a pooler drops `lock_timeout`. So the lock is first tried inside one.
    """
    with session.operation():
        connection = driver_connection(session)
        if table != _STATISTICS:
            run(session, f"LOCK {table}")
        connection.commit()
        connection.autocommit = True
        try:
            run(session, f"VACUUM FULL {table}")
        finally:
            if not connection.closed:
                connection.autocommit = False
