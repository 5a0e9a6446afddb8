"""Scratch databases on the SQL Server that MFD_TEST_MSSQL names. No such server can be installed in CI."""

import os
import uuid
from contextlib import closing, contextmanager

import pytest
import sqlalchemy as sa


def sql_server():
    if not (url := os.environ.get("MFD_TEST_MSSQL")):
        pytest.skip("MFD_TEST_MSSQL is not set to a SQL Server on which the tests may create databases")
    return url


def run_tsql(url, *statements):
    """Runs each statement by itself, since CREATE VIEW must be alone, and gives the last one's rows."""
    import mssql_python
    from sqlalchemy.dialects.mssql.mssqlpython import dialect

    [address], _ = dialect().create_connect_args(sa.make_url(url))
    mssql_python.pooling(enabled=False)
    with closing(mssql_python.connect(address, autocommit=True)) as connection:
        for statement in statements:
            cursor = connection.execute(statement)
            rows = [tuple(row) for row in cursor.fetchall()] if cursor.description else None
        return rows


@contextmanager
def scratch_sql_server():
    """The URL of a new, empty database."""
    admin, name = sql_server(), f"mfd_{uuid.uuid4().hex[:12]}"
    snapshots = f"select is_read_committed_snapshot_on from sys.databases where name = '{name}'"
    if run_tsql(admin, f"create database {name}", snapshots) != [(True,)]:
        run_tsql(admin, f"alter database {name} set read_committed_snapshot on")
    try:
        yield sa.make_url(admin).set(database=name).render_as_string(hide_password=False)
    finally:
        run_tsql(admin, f"drop database {name}")
