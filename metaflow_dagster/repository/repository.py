"""Reads and writes the repository: what the rest of the product asks of it, and the database beneath."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Self

from sqlalchemy import Connection, Engine, create_engine, func, inspect, make_url, select
from sqlalchemy.exc import DBAPIError, SQLAlchemyError
from sqlalchemy.schema import CreateView

from metaflow_dagster.errors import Refused, Unavailable
from metaflow_dagster.metadata.catalog import Catalog, FoundTable
from metaflow_dagster.metadata.secrets import redact, safe_url
from metaflow_dagster.metadata.seeds import Seeds
from metaflow_dagster.metadata.settings import Settings
from metaflow_dagster.metadata.specs import ConnectionSpec, TableSpec
from metaflow_dagster.metadata.state_folder import private_state_folder
from metaflow_dagster.repository import vault, views
from metaflow_dagster.repository.rows import (
    HarvestedSource,
    SeenSchema,
    add_schema,
    add_source,
    columns_from_json,
    update_from_seeds,
)
from metaflow_dagster.repository.update import VaultUpdate, hash_of
from metaflow_dagster.repository.vault import FORMAT, FORMAT_VERSION, METADATA
from metaflow_dagster.repository.views import VIEWS

_ADVISORY_LOCK = int.from_bytes(b"mfd-repo")


class Repository:
    """The home's repository. Each `record_` call is one transaction, and adds rows only for what changed."""

    def __init__(self, settings: Settings) -> None:
        self._database = _Database(settings)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._database.close()

    def record_seeds(self, seeds: Seeds, catalog: Catalog) -> None:
        self._write(update_from_seeds(seeds, catalog))

    def record_sources(self, connection: ConnectionSpec, held: Iterable[HarvestedSource], complete: bool = True) -> int:
        """Records what a connection holds, and counts the sources that are new or changed."""
        update = VaultUpdate(f"harvest of {connection.name}", complete)
        keys = {add_source(update, connection, source) for source in held}
        return len(keys & self._write(update))

    def record_schemas(self, schemas: Iterable[SeenSchema]) -> None:
        """Records the source schemas that loads have seen."""
        update = VaultUpdate("ledger", complete=False)
        for seen in schemas:
            add_schema(update, seen)
        self._write(update)

    def record_found(self, wildcard: TableSpec, found: Iterable[FoundTable]) -> None:
        """Adds to what the wildcard has found. A name replaces one that differs from it only in case."""
        update = VaultUpdate(_record_source(wildcard), complete=False)
        key = update.add_key(vault.HUB_DATASET, role="wildcard", name=wildcard.name)
        alike: dict[str, list[FoundTable]] = defaultdict(list)
        for table in found:
            alike[table.name.casefold()].append(table)
        for name, tables in alike.items():
            exact = [{"name": table.name, "primary_key": table.primary_key} for table in tables]
            update.add_details(vault.SAT_FOUND, key, (_record_source(wildcard), name), name=tables[0].name, found=exact)
        self._write(update)

    def forget_found(self, wildcard: TableSpec, name: str) -> None:
        """Takes a table out of what the wildcard has found, until it finds it again."""
        update = VaultUpdate(_record_source(wildcard), complete=False)
        key = update.add_key(vault.HUB_DATASET, role="wildcard", name=wildcard.name)
        update.add_details(vault.SAT_FOUND, key, (_record_source(wildcard), name.casefold()), name=name, found=[])
        self._write(update)

    def found(self, wildcards: Sequence[TableSpec]) -> Mapping[str, Sequence[FoundTable]]:
        """Gives, by wildcard name, every table that it has ever found in the place where it now looks."""
        rows = views.current(vault.SAT_FOUND)
        by_search: dict[str, list[FoundTable]] = defaultdict(list)
        with self._database.reading() as connection:
            for search, tables in connection.execute(select(rows.c.record_source, rows.c.found)) if connection else ():
                by_search[search].extend(FoundTable(table["name"], tuple(table["primary_key"])) for table in tables)
        return {w.name: sorted(by_search[_record_source(w)], key=lambda table: table.name) for w in wildcards}

    def history(self) -> list[SeenSchema]:
        """Lists every schema that a load or a harvest has seen, oldest first."""
        with self._database.reading() as connection:
            rows = connection.execute(views.schema_history().order_by("version", "name")).all() if connection else []
        seen = (
            SeenSchema(
                row.name,
                row.delivery,
                row.seen_at or row.load_time,
                columns_from_json(row.source_columns),
                tuple(row.drift or ()),
                bool(row.held),
            )
            for row in rows
        )
        return sorted(seen, key=lambda schema: schema.at)

    def _write(self, update: VaultUpdate) -> set[str]:
        with self._database.writing() as connection:
            return update.write(connection)


def _record_source(wildcard: TableSpec) -> str:
    """Names a wildcard with the place where it looks, so that one pointed elsewhere starts afresh."""
    assert wildcard.dataset is not None
    place = hash_of(wildcard.dataset.connection.name, wildcard.dataset.path, dict(wildcard.parameters))
    return f"search {place[:16]} by {wildcard.name}"


class _Database:
    """Opens the repository's database, creates its tables, and lets one process write at a time."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._place = f"The repository at {safe_url(settings.repository)}"

    def close(self) -> None:
        if "_engine" in vars(self):
            self._engine.dispose()

    @contextmanager
    def reading(self) -> Iterator[Connection | None]:
        """Yields a connection, or None if nothing has been written yet. Reading creates nothing."""
        with self._translate_errors():
            if self._file and not self._file.exists():
                yield None
                return
            with self._engine.connect() as connection:
                yield connection if self._exists(connection) else None

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        """Yields a connection in one transaction, during which no other process writes."""
        with self._translate_errors():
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
        """Takes the write lock on SQLite and PostgreSQL. It needs no table, so it covers their creation too."""
        if connection.dialect.name == "sqlite":
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        elif connection.dialect.name == "postgresql":
            milliseconds = max(1, int(self._settings.lock_timeout.total_seconds() * 1000))
            connection.execute(select(func.set_config("lock_timeout", str(milliseconds), True)))
            connection.execute(select(func.pg_advisory_xact_lock(_ADVISORY_LOCK)))

    def _exists(self, connection: Connection) -> bool:
        """Whether the repository has been created. Raises `Refused` if a later release wrote it."""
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
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (SQLAlchemyError, OSError, ImportError) as error:
            cause = redact(str(error.orig if isinstance(error, DBAPIError) else error), self._settings).strip()
            remedy = "Check `repository` in metadata_seeds/settings.toml; a new one costs only its history."
            raise Unavailable(f"{self._place} cannot be used: {cause.rstrip('.')}. {remedy}") from None
