"""A PostgreSQL database whose log can be read, and a home that follows it."""

import os
from contextlib import contextmanager

import psycopg
import pytest

from tests.homes import scratch_postgres

TRACKED = [{"table": "dw.*", "column": "*", "scd": "2"}]


def large(seed):
    """SQL for a text that does not compress, and that the server therefore keeps out of line."""
    return f"(select string_agg(md5('{seed}' || n), '') from generate_series(1, 150) n)"


class Shop:
    def __init__(self, url, connection):
        self.url, self.connection = url, connection

    def run(self, *transactions):
        for sql in transactions:
            self.connection.execute(sql)

    def rows(self, sql):
        return self.connection.execute(sql).fetchall()

    def followed_by(self, home, *tables, columns=TRACKED, url=None, **cells):
        """Writes seeds in which dw.NAME follows each table."""
        home.settings(f'[connections.shop]\nurl = "{url or self.url}"')
        home.seeds(
            datasets=[{"dataset": "shop", "path": "public.{table}", "connection": "shop"}],
            tables=[{"table": f"dw.{name}", "source": "shop", "changes": "log", **cells} for name in tables],
            columns=columns,
        )

    @property
    def slots(self):
        """How far each of the database's slots has moved, by name."""
        sql = "select slot_name, confirmed_flush_lsn - '0/0' from pg_replication_slots"
        return dict(self.rows(f"{sql} where database = current_database()"))

    @property
    def lsn(self):
        return self.rows("select pg_current_wal_flush_lsn() - '0/0'")[0][0]


@contextmanager
def open_shop():
    with scratch_postgres() as url, psycopg.connect(url, autocommit=True) as connection:
        if connection.execute("show wal_level").fetchone() != ("logical",):
            (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("PostgreSQL needs wal_level=logical")
        yield Shop(url, connection)


def current(home, columns="id, town", table="dw.part"):
    return home.rows(columns, f"{table}_current")


def history(home, columns="id, town", table="dw.part"):
    """Each version in the order of time, with whether it ended in a delete."""
    return home.query(f"select {columns}, _is_deleted from {table} order by id, _valid_from").rows()
