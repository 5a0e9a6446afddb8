"""Databases on the PostgreSQL server, all named `mfd_bench_*`. Sources and set-up states stay for later runs."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from benchmarks.specs import Job


@dataclass(frozen=True)
class Database:
    server: str
    label: str

    @property
    def name(self) -> str:
        return f"mfd_bench_{self.label}"

    @property
    def url(self) -> str:
        return urlsplit(self.server)._replace(path=f"/{self.name}").geturl()

    def create(self, template: "Database | None" = None) -> None:
        self.drop()
        self._ask(
            f"create database {self.name} template {template.name if template else 'template0'} strategy file_copy"
        )

    def drop(self) -> None:
        self._ask(f"drop database if exists {self.name}")

    def stamp(self) -> object:
        return self._ask(f"select shobj_description(oid, 'pg_database') from pg_database where datname = '{self.name}'")

    def fill(self, stamp: str, build: Callable[[], object]) -> None:
        """Makes the database anew, and leaves it as autovacuum would by the next day."""
        self.create()
        build()
        with _connect(self.url) as connection:
            connection.execute("vacuum analyze")
        self._ask(f"comment on database {self.name} is '{stamp}'")

    def run(self, *statements: str) -> None:
        with _connect(self.url) as connection:
            for statement in statements:
                connection.execute(statement)

    def megabytes(self) -> float:
        return float(self._ask(f"select pg_database_size('{self.name}')")) / 1e6

    def _ask(self, statement: str) -> Any:
        with _connect(self.server) as connection:
            cursor = connection.execute(statement)
            return next(iter(cursor), [None])[0] if cursor.description else None


def source_database(server: str, folder: Path, job: Job) -> Database:
    """The job's tables, filled from an input folder."""
    database = Database(server, f"source_{folder.name}")
    if database.stamp() != folder.name:
        database.fill(folder.name, lambda: _copy_in(database, folder, job))
    return database


def _copy_in(database: Database, folder: Path, job: Job) -> None:
    columns = ", ".join(f"{name} {kind}" for name, kind in job.columns.items())
    with _connect(database.url) as connection:
        for table in job.tables:
            connection.execute(f"create table {table} ({columns})")
            for file in (folder / table).iterdir():
                with connection.cursor().copy(f"copy {table} from stdin (format csv, header)") as copy:
                    copy.write(file.read_bytes())


def _connect(url: str) -> Any:
    import psycopg

    return psycopg.connect(url, autocommit=True)
