"""Keeps each table's published copy equal to the table. It runs after the loads have committed, and can be repeated."""

import hashlib
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta

import polars as pl

from metaflow_dagster.datasets.delta.folder import DeltaFolder
from metaflow_dagster.datasets.stores.base import Store
from metaflow_dagster.errors import MetaflowError, Unavailable, command
from metaflow_dagster.ledger.copies import Copies, Copy
from metaflow_dagster.loading.loader import Loader
from metaflow_dagster.loading.results import Progress, RunResult, TableResult
from metaflow_dagster.metadata.column_types import TEXT, ColumnType
from metaflow_dagster.metadata.output_paths import copy_path, fixed_path
from metaflow_dagster.metadata.specs import DatasetSpec, TableSpec
from metaflow_dagster.warehouse.base import Condition, Where
from metaflow_dagster.warehouse.schema_changes import CreateIndex

_BETWEEN_VACUUMS = timedelta(days=1)


def publish(loader: Loader, tables: Collection[str]) -> dict[str, str]:
    """Brings the copies of these tables up to date, and of those that their loads wrote to. Gives failures by table.

    Call it with no table locked. Parents go first, so that a new fact never shows before its member.
    """
    published = [spec for spec in loader.catalog.tables.values() if is_published(spec)]
    reached = {name for table in tables for name in loader.lineage.locks(table)} if published else set()
    failures = {}
    for spec in published:
        if spec.name in tables or (spec.name in reached and _is_newly_behind(loader, spec)):
            with loader.locked([spec.name]):
                if is_stored(loader, spec) and (failure := _Publication(loader, spec).run()):
                    failures[spec.name] = failure
    return failures


def with_copies_published(loader: Loader, result: RunResult, also: Collection[str] = ()) -> RunResult:
    """Publishes after a run, and gives its result with what failed. A table's own trouble is told first."""
    started = time.perf_counter()
    failures = publish(loader, {*also, *(table.table for table in result.tables)})
    tables = {table.table: table for table in result.tables}
    for name, failure in failures.items():
        if (table := tables.get(name, TableResult(name))).ok:
            tables[name] = replace(table, failure=failure)
    return replace(result, tables=tuple(tables.values()), seconds=result.seconds + time.perf_counter() - started)


def is_published(spec: TableSpec) -> bool:
    return spec.publish is not None and spec.publish.connection.active


def is_stored(loader: Loader, spec: TableSpec) -> bool:
    return bool(loader.ledger.history(spec.name).layout) and loader.ledger.warehouse.describe(spec.name) is not None


def current_copy(loader: Loader, spec: TableSpec) -> Copy:
    """Gives the record of the copy that the seeds ask for, or a new one. It touches no store."""
    assert spec.publish
    dataset, parameters = spec.publish, dict(spec.target_parameters)
    place, form = _place(loader, dataset, parameters), dataset.format or "parquet"
    known = next((copy for copy in Copies(loader.ledger.warehouse).of(spec.name) if copy.place == place), None)
    way = dataset.connection.name, dataset.path, parameters
    return replace(known, connection=way[0], path=way[1], parameters=way[2]) if known else Copy(place, form, *way)


def _place(loader: Loader, dataset: DatasetSpec, parameters: Mapping[str, str]) -> str:
    return loader.connections.store(dataset).place(fixed_path(dataset, parameters)) + "/" * (dataset.format == "delta")


def _is_newly_behind(loader: Loader, spec: TableSpec) -> bool:
    """Whether the table has changed since its copy was written, and the copy has not failed.

    A copy that has failed before is left to the runs of its own table.
    """
    with suppress(Unavailable):
        copy = current_copy(loader, spec)
        return copy.is_behind and not copy.failure
    return False


@dataclass
class _Publication:
    """Brings one table's copy up to date, while the table is locked."""

    loader: Loader
    spec: TableSpec

    def __post_init__(self) -> None:
        assert self.spec.publish
        self._dataset: DatasetSpec = self.spec.publish
        self._warehouse = self.loader.ledger.warehouse
        self._copies = Copies(self._warehouse)
        layout = self.loader.ledger.history(self.spec.name).layout
        assert layout
        load_id = layout["audit"]["load_id"].casefold()
        described = self._warehouse.describe(self.spec.name) or ()
        self._columns: Mapping[str, ColumnType] = {column.name: column.type or TEXT for column in described}
        self._load_id = next(name for name in self._columns if name.casefold() == load_id)
        self._last_load = 0  # the highest among the rows that the copy is getting

    @property
    def _store(self) -> Store:
        return self.loader.connections.store(self._dataset)

    def run(self) -> str:
        """Writes the copy if it is behind. Gives why that failed, or an empty text."""
        self._copies.create()
        try:
            self._copy = self._saved = current_copy(self.loader, self.spec)
        except MetaflowError as error:  # its store's library is not installed, which `status` finds for itself
            return self._failure(error)
        try:
            if not self._copy.version:  # so that an erasure knows of the place, even if this is killed
                self._copies.save(self.spec.name, self._copy)
            self._as_delta() if self._copy.format == "delta" else self._as_parquet()
            self._save(failure="", erased=False)
        except (MetaflowError, OSError) as error:
            self._save(failure=self._failure(error))
        return self._copy.failure

    def _failure(self, error: Exception) -> str:
        name = self.spec.name
        return f"{name} is loaded, but its published copy is not up to date. {error}\n`{command('run', name)}` retries."

    def _save(self, **changes: object) -> None:
        self._copy = replace(self._copy, **changes)  # type: ignore[arg-type]
        if self._copy != self._saved:
            self._copies.save(self.spec.name, self._copy)
            self._saved = self._copy

    def _rows(self, where: Where = ()) -> Iterator[pl.DataFrame]:
        """Streams the table's rows, and notes the highest load id among them."""
        count = 0
        for chunk in self._warehouse.stream(self.spec.name, self._columns, where):
            highest = chunk.get_column(self._load_id).max()
            self._last_load = max(self._last_load, highest if isinstance(highest, int) else 0)
            count += chunk.height
            self.loader.progress(Progress("working", self.spec.name, f"publishing {self._copy.place}", count))
            yield chunk

    def _as_parquet(self) -> None:
        """Writes the copy as one file, which takes the old one's place once it is whole.

        The next try overwrites what a kill has left.
        """
        from metaflow_dagster.datasets.writers import write_file

        if self._copy.is_behind or self._signature() != self._copy.version:
            path = copy_path(self.spec)
            hidden = f".mfd-{hashlib.sha256(path.encode()).hexdigest()[:32]}.tmp"
            with self._store.stage(path, hidden) as local:
                write_file(local, path, replace(self._dataset, format="parquet"), self._columns, self._rows())
            self._store.publish(path, hidden)
            self._save(version=self._signature(), added=0, changed=False)

    def _signature(self) -> str:
        files = self._store.files(self._dataset, self.spec.target_parameters)
        return next((file.signature for file in files), "none")

    def _as_delta(self) -> None:
        """Appends the new rows to the Delta table, or writes it again, and vacuums it when that is due."""
        folder, copy = DeltaFolder(self._store, self._dataset, self.spec.target_parameters), self._copy
        version = int(copy.version or -1)
        is_untouched = not copy.is_behind and folder.has_version(version) and not folder.has_version(version + 1)
        if is_untouched and not (copy.failure or self._is_vacuum_due()):
            return
        from metaflow_dagster.datasets.delta.writing import DeltaWriter

        with folder.explaining_errors("write"):
            writer = DeltaWriter(folder, self._dataset.retention)
            is_intact = not copy.changed and writer.is_as_left(version, copy.commit)
            if copy.added or not is_intact:
                new = self._only_the_new_rows() if is_intact else ()
                self._last_load = copy.last_load if new else 0
                commit = writer.write(self._columns, self._rows(new), append=bool(new))
                self._copy = replace(copy, commit=commit, last_load=self._last_load, added=0, changed=False)
                self._save(version=str(writer.version), written_at=time.time(), has_old_files=True)
                if new:
                    writer.join_small_files()
                elif self.spec.load == "append":
                    self._index_load_ids()
            if copy.erased or self._is_vacuum_due():
                writer.vacuum(at_once=copy.erased)
                too_young = time.time() - self._copy.written_at <= writer.retention.total_seconds()
                self._copy = replace(self._copy, vacuumed_at=time.time(), has_old_files=too_young and not copy.erased)
            self._copy = replace(self._copy, version=str(writer.version))

    def _only_the_new_rows(self) -> Where:
        """Gives the condition for the added rows. It gives none if some have old load ids, as after an undo."""
        self._index_load_ids()
        new = [Condition(self._load_id, ">", self._copy.last_load)]
        return new if self._warehouse.count(self.spec.name, new) == self._copy.added else ()

    def _index_load_ids(self) -> None:
        """Indexes the load id, or a server would read the whole table to find the new rows."""
        with self._warehouse.transaction():
            self._warehouse.alter(CreateIndex(self.spec.name, (self._load_id,)))

    def _is_vacuum_due(self) -> bool:
        pause = min(self._dataset.retention, _BETWEEN_VACUUMS).total_seconds()
        return self._copy.has_old_files and abs(time.time() - self._copy.vacuumed_at) >= pause


def former_copies(loader: Loader, spec: TableSpec) -> list[Copy]:
    """Lists the table's copies that are no longer kept up to date, less those that are known to have been deleted."""
    copies = Copies(loader.ledger.warehouse)
    kept = current_copy(loader, spec).place if is_published(spec) else None
    former = [copy for copy in copies.of(spec.name) if copy.place != kept]
    for copy in [copy for copy in former if is_there(loader, copy) is False]:
        copies.forget(spec.name, copy.place)
        former.remove(copy)
    return former


def is_there(loader: Loader, copy: Copy) -> bool | None:
    """Whether any of the copy's files exist. None if settings.toml no longer has an active connection to its place."""
    connection = loader.catalog.settings.all_connections.get(copy.connection)
    if not (connection and connection.active):
        return None
    dataset = DatasetSpec("copy", copy.path, connection, format="delta" if copy.format == "delta" else "parquet")
    if _place(loader, dataset, copy.parameters) != copy.place:
        return None
    store = loader.connections.store(dataset)
    if copy.format == "delta":
        return bool(DeltaFolder(store, dataset, copy.parameters).files())
    return store.exists(fixed_path(dataset, copy.parameters))
