"""The repository's database: opening it, creating it, and letting one process write at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from sqlalchemy import Connection, Engine, create_engine, func, inspect, make_url, select
from sqlalchemy.exc import DBAPIError, SQLAlchemyError
from sqlalchemy.schema import CreateView

from metaflow_dagster.errors import Refused, Unavailable
from metaflow_dagster.metadata.secrets import redact, safe_url
from metaflow_dagster.metadata.settings import Settings
from metaflow_dagster.metadata.state_folder import private_state_folder
from metaflow_dagster.repository.vault import FORMAT, FORMAT_VERSION, METADATA
from metaflow_dagster.repository.views import VIEWS

_ADVISORY_LOCK = int.from_bytes(b"mfd-repo")


class Database:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._place = f"The repository at {safe_url(settings.repository)}"

    def close(self) -> None:
        if "_engine" in vars(self):
            self._engine.dispose()

    @contextmanager
    def reading(self) -> Iterator[Connection | None]:
        """None if nothing has been written yet. Reading creates nothing."""
        with self._explained():
            if self._file and not self._file.exists():
                yield None
                return
            with self._engine.connect() as connection:
                yield connection if self._exists(connection) else None

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        """One transaction, in which no other process writes."""
        with self._explained():
            if self._file:
                private_state_folder(self._settings.home)  # where the file is by default
                self._file.parent.mkdir(parents=True, exist_ok=True)
            with self._engine.begin() as connection:
                self._lock(connection)
                self._create_what_is_missing(connection)
                connection.execute(select(FORMAT).with_for_update()).all()  # the lock on other databases
                yield connection

    @cached_property
    def _file(self) -> Path | None:
        url = make_url(self._settings.repository)
        return Path(url.database) if url.get_backend_name() == "sqlite" and url.database else None

    @cached_property
    def _engine(self) -> Engine:
        options = {"timeout": self._settings.lock_timeout.total_seconds()} if self._file else {}
        return create_engine(self._settings.repository, connect_args=options, hide_parameters=True)

    def _lock(self, connection: Connection) -> None:
        """These two can be taken before any table exists, so they cover the creation too."""
        if connection.dialect.name == "sqlite":
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        elif connection.dialect.name == "postgresql":
            milliseconds = max(1, int(self._settings.lock_timeout.total_seconds() * 1000))
            connection.execute(select(func.set_config("lock_timeout", str(milliseconds), True)))
            connection.execute(select(func.pg_advisory_xact_lock(_ADVISORY_LOCK)))

    def _exists(self, connection: Connection) -> bool:
        if not inspect(connection).has_table(FORMAT.name):
            return False
        version = connection.scalar(select(func.max(FORMAT.c.version)))
        if version is not None and version > FORMAT_VERSION:
            raise Refused(
                f"{self._place} has format {version}, and this release reads up to {FORMAT_VERSION}. "
                "Upgrade metaflow_dagster, or name another repository in metadata_seeds/settings.toml."
            )
        return version is not None

    def _create_what_is_missing(self, connection: Connection) -> None:
        existed, inspector = self._exists(connection), inspect(connection)
        present = {*inspector.get_table_names(), *inspector.get_view_names()}
        if missing := [table for name, table in METADATA.tables.items() if name not in present]:
            METADATA.create_all(connection, missing, checkfirst=False)
        for name in VIEWS.keys() - present:
            connection.execute(CreateView(VIEWS[name](), name))
        if not existed:
            connection.execute(FORMAT.insert().values(version=FORMAT_VERSION))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (SQLAlchemyError, OSError, ImportError) as error:
            cause = redact(str(error.orig if isinstance(error, DBAPIError) else error), self._settings).strip()
            remedy = "Check `repository` in metadata_seeds/settings.toml; a new one costs only its history."
            raise Unavailable(f"{self._place} cannot be used: {cause.rstrip('.')}. {remedy}") from None
