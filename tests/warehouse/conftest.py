import uuid
from contextlib import contextmanager
from datetime import timedelta

import duckdb
import pytest

from metaflow_dagster.metadata.settings import Settings
from metaflow_dagster.warehouse import open_warehouse
from tests.servers import server, through_pgbouncer
from tests.sql_server import run_tsql, scratch_sql_server


class Site:
    """A scratch warehouse, as the product opens it and as another program does."""

    def __init__(self, home, url):
        self.home, self.url, self.products_url = home, url, url
        self.is_duckdb, self.is_sql_server = url.startswith("duckdb"), url.startswith("mssql")
        self.messages, self.opened = [], []

    def open(self, timeout=5, create=True, url=None):
        url = url or self.products_url
        settings = Settings(self.home, url, "sqlite://", lock_timeout=timedelta(seconds=timeout))
        warehouse = open_warehouse(settings, self.messages.append, create)
        self.opened.append(warehouse)
        return warehouse

    def close(self):
        while self.opened:
            if warehouse := self.opened.pop():
                warehouse.close()

    def sql(self, statements):
        """Closes the product's connections first."""
        self.close()
        if self.is_sql_server:
            return run_tsql(self.url, *statements.split(";"))
        with self.connect() as connection:
            result = connection.execute(statements)
            return result.fetchall() if result.description else None

    def connect(self):
        if self.is_duckdb:
            return duckdb.connect(self.home / "warehouse.duckdb")
        import psycopg

        return psycopg.connect(self.url, autocommit=True)


@contextmanager
def scratch_database():
    address = server("postgres")
    import psycopg
    from sqlalchemy import make_url

    url, name = make_url(address).set(drivername="postgresql"), f"mfd_{uuid.uuid4().hex}"
    with psycopg.connect(url.render_as_string(hide_password=False), autocommit=True) as admin:
        admin.execute(f"create database {name} encoding 'UTF8' template template0")
        try:
            yield url.set(database=name).render_as_string(hide_password=False)
        finally:
            admin.execute(f"drop database {name} with (force)")


@pytest.fixture
def duck(tmp_path):
    site = Site(tmp_path, f"duckdb:///{tmp_path / 'warehouse.duckdb'}")
    yield site
    site.close()


@pytest.fixture
def postgres(tmp_path):
    with scratch_database() as url:
        site = Site(tmp_path, url)
        yield site
        site.close()


@pytest.fixture
def mssql(tmp_path):
    with scratch_sql_server() as url:
        site = Site(tmp_path, url)
        yield site
        site.close()


@pytest.fixture
def pooled(postgres):
    """The product goes through PgBouncer in transaction mode, and other programs straight to the server."""
    postgres.products_url = through_pgbouncer(postgres.url)
    return postgres


@pytest.fixture(params=["postgres", "pooled"])
def any_server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["duck", "postgres", "mssql"])
def site(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["duck", "postgres"])
def ansi_site(request):
    """For tests whose own SQL is not T-SQL. test_sql_server.py has their counterparts."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def warehouse(site):
    return site.open()
