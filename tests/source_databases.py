"""Scratch databases to read from: real SQLite, DuckDB, PostgreSQL, MariaDB and SQL Server."""

import sqlite3
import uuid
from contextlib import closing, contextmanager
from dataclasses import replace

import duckdb
import psycopg
import pymysql
import sqlalchemy as sa
from pymysql.constants import CLIENT

from metaflow_dagster.datasets.databases import Databases
from metaflow_dagster.metadata.specs import ConnectionSpec, DatasetSpec
from tests.servers import server
from tests.sql_server import run_tsql, scratch_sql_server

KINDS = ("sqlite", "duckdb", "postgres", "mariadb", "mssql")


class Erp:
    def __init__(self, kind, url, schema):
        self.kind, self.url, self.schema = kind, url, schema
        self.connection = ConnectionSpec("erp", "database", url)

    def run(self, script):
        """Names are quoted with double quotes in every kind."""
        url = sa.make_url(self.url)
        if self.kind == "sqlite":
            with closing(sqlite3.connect(url.database)) as database:
                database.executescript(script)
        elif self.kind == "mariadb":
            arguments = url.translate_connect_args(username="user")
            options = {"autocommit": True, "client_flag": CLIENT.MULTI_STATEMENTS, "sql_mode": "ANSI_QUOTES"}
            with pymysql.connect(**arguments, **options) as database, database.cursor() as cursor:
                cursor.execute(script)
        elif self.kind == "mssql":
            run_tsql(self.url, *script.split(";"))
        elif self.kind == "postgres":
            with psycopg.connect(self.url, autocommit=True) as database:
                database.execute(script)
        else:
            with duckdb.connect(url.database) as database:
                database.execute(script)

    def dataset(self, source):
        """A path, or a query."""
        if source.lower().startswith(("select ", "with ", ";")):
            return DatasetSpec("feed", "feed.sql", self.connection, query=source)
        return DatasetSpec("feed", source, self.connection)

    def read(self, source, where=None, since=None, columns=None, null_values=(), **parameters):
        """The columns, and the rows without their record numbers."""
        dataset = replace(self.dataset(source), null_values=null_values)
        with Databases() as databases, databases.read(dataset, parameters, where, since, columns) as reading:
            chunks = list(reading.chunks())
            assert all(chunk.schema == chunks[0].schema for chunk in chunks)
            return reading.columns, [row[1:] for chunk in chunks for row in chunk.rows()]

    def first_column(self, source, **options):
        return [row[0] for row in self.read(source, **options)[1]]


@contextmanager
def scratch_database(kind, folder):
    if kind in ("sqlite", "duckdb"):
        erp = Erp(kind, f"{kind}:///{(folder / 'erp source.db').as_posix()}", "main")
        erp.run("select 1")
        yield erp
        return
    if kind == "mssql":
        with scratch_sql_server() as url:
            yield Erp(kind, url, "dbo")
        return
    name = f"erp_{uuid.uuid4().hex}"
    url = sa.make_url(server(kind))
    url = url.set(drivername=url.get_backend_name())
    admin = Erp(kind, url.render_as_string(hide_password=False), "")
    admin.run(f"create database {name}")
    try:
        own = url.set(database=name).render_as_string(hide_password=False)
        yield Erp(kind, own, "public" if kind == "postgres" else name)
    finally:
        admin.run(f"drop database {name}" + (" with (force)" if kind == "postgres" else ""))
