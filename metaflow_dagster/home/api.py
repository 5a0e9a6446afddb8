"""`Home` mirrors the commands. Each method imports what it needs, so that a command pays only for its own work."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from datetime import datetime
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING

from metaflow_dagster.errors import Refused, Unavailable
from metaflow_dagster.metadata.catalog import Catalog, build_catalog
from metaflow_dagster.metadata.seeds import read_seeds
from metaflow_dagster.metadata.settings import read_settings

if TYPE_CHECKING:
    import polars as pl

    from metaflow_dagster.datasets.stores.base import SourceFile
    from metaflow_dagster.home.adf.exporting import MappingExport
    from metaflow_dagster.home.adf.importing import MappingImport
    from metaflow_dagster.home.comparing import Comparison
    from metaflow_dagster.home.discovery.discover import Drafted
    from metaflow_dagster.home.exports.files import Exported
    from metaflow_dagster.home.harvest import Harvested
    from metaflow_dagster.home.history import SchemaEvent
    from metaflow_dagster.home.hooks import Hooks
    from metaflow_dagster.home.profile import ColumnProfile
    from metaflow_dagster.home.results import Compacted, Dropped, Erased, Reject, SkippedDelivery, Status
    from metaflow_dagster.ledger.records import NotedSchema
    from metaflow_dagster.loading.loader import Loader
    from metaflow_dagster.loading.results import Checked, OnProgress, RunResult
    from metaflow_dagster.metadata.specs import TableSpec
    from metaflow_dagster.repairs.migrate import Migrated

Params = Mapping[str, str]
Select = Sequence[str] | str
_NONE: Params = MappingProxyType({})


class Home:
    """A folder with seeds. They are read anew by every call. `progress` serves calls that are given none.

    It may be called from any thread.
    """

    def __init__(self, path: Path | str | None = None, progress: OnProgress | None = None) -> None:
        self._progress = progress
        self.path = Path(path or os.environ.get("MFD_HOME") or ".").expanduser().resolve()

    def __repr__(self) -> str:
        return f"Home({str(self.path)!r})"

    @classmethod
    def init(cls, path: Path | str | None = None) -> Home:
        """Writes the sample home."""
        from metaflow_dagster.home.sample import write_sample

        home = cls(path)
        write_sample(home.path)
        return home

    def catalog(self) -> Catalog:
        """The tables, with `schema.*` expanded as last harvested. Opens neither the warehouse nor a source."""
        return self._expanded(fresh=False)[0]

    def validate(self) -> Catalog:
        """Raises `MetadataError` with every problem in the seeds."""
        catalog = self.catalog()
        if any(column.check for table in catalog.tables.values() for column in table.columns):
            from metaflow_dagster.home.check_validation import require_known_columns  # Polars is slow to import

            require_known_columns(catalog)
        return catalog

    def compare(self, other: Path | str) -> Comparison:
        """Classifies how the seeds differ from another home's. Opens no warehouse, and needs no password."""
        from metaflow_dagster.home.comparing import compare_homes

        return compare_homes(Path(other).expanduser().resolve(), self.path)

    def run(self, select: Select = (), params: Params = _NONE, progress: OnProgress | None = None) -> RunResult:
        """Loads all that is pending. A held delivery is in the result, and raises nothing."""
        from metaflow_dagster.home import runs

        with runs.calling_failure_hooks(self.hooks()):
            catalog, failures = self._expanded(fresh=True)
            tables = _selected(catalog, select)
        return runs.with_hooks(
            catalog.settings,
            tables,
            lambda: runs.with_failures(
                runs.run(catalog, tables, params, progress or self._progress),
                runs.failures_of_selected(failures, tables, _listed(select)),
            ),
        )

    def plan(self, select: Select = (), params: Params = _NONE, progress: OnProgress | None = None) -> RunResult:
        """A run that is rolled back."""
        from metaflow_dagster.home import runs

        catalog, failures = self._expanded(fresh=True)
        tables = _selected(catalog, select)
        return runs.with_failures(
            runs.plan(catalog, tables, params, progress or self._progress),
            runs.failures_of_selected(failures, tables, _listed(select)),
        )

    def accept(self, table: str, progress: OnProgress | None = None, params: Params = _NONE) -> RunResult:
        """Loads the table's held delivery past the guard that held it."""
        from metaflow_dagster.home import runs

        return runs.accept(self.catalog(), table, params, progress or self._progress)

    def skip(self, table: str) -> SkippedDelivery:
        """Passes over the table's held delivery until it changes."""
        from metaflow_dagster.home.results import SkippedDelivery
        from metaflow_dagster.repairs.skip import skip

        with self._existing() as loader, loader.locked([name := loader.catalog.table(table).name]):
            return SkippedDelivery(name, skip(loader, loader.catalog.table(name)))

    def undo(self, table: str, delivery: str | None = None) -> SkippedDelivery:
        """Takes back the table's last load, or else the dated delivery that is named, and skips it."""
        from metaflow_dagster.home.results import SkippedDelivery
        from metaflow_dagster.loading.publishing import publish
        from metaflow_dagster.repairs.undo import undo
        from metaflow_dagster.repairs.undo_delivery import undo_delivery

        with self._existing() as loader:
            spec = loader.catalog.table(table)
            with loader.locked([spec.name]):
                loader.rename_tables([spec.name])
                place = loader.catalog, loader.ledger, spec
                if delivery is None and (last := loader.ledger.history(spec.name).last):
                    loader.sources.of(spec).require_undoable(last)
                load = undo(*place) if delivery is None else undo_delivery(*place, delivery)
            if failures := publish(loader, [spec.name]):
                done = f"The load of {load.delivery} was taken back, so do not undo it again."
                raise Unavailable("\n".join([done, *failures.values()]))
        dataset = spec.for_source(load.source).dataset
        is_skipped = load.files or load.upstream or (dataset and dataset.kind == "delta")
        return SkippedDelivery(spec.name, load.delivery, load.counts, read_again=not is_skipped)

    def reload(
        self, select: Select, since: datetime | None = None, params: Params = _NONE, progress: OnProgress | None = None
    ) -> RunResult:
        """Loads settled deliveries again under today's metadata. Raises `Refused`, changing nothing, if it cannot."""
        from metaflow_dagster.home.runs import open_loader, run_options
        from metaflow_dagster.repairs.reload import reload

        catalog = self.catalog()
        with open_loader(catalog, run_options(params, progress or self._progress, one_transaction=True)) as loader:
            return reload(loader, _selected(catalog, select), since)

    def rebuild(
        self, select: Select, lose_history: bool = False, params: Params = _NONE, progress: OnProgress | None = None
    ) -> RunResult:
        """Builds tables again from their sources, under any seeds. Raises `Refused`, changing nothing, if it cannot."""
        from metaflow_dagster.home.runs import open_loader, run_options
        from metaflow_dagster.ledger.records import now
        from metaflow_dagster.repairs.rebuild import rebuild

        catalog = self.catalog()
        how = run_options(params, progress or self._progress, read_databases_after=now(), one_transaction=True)
        with open_loader(catalog, how) as loader:
            return rebuild(loader, _selected(catalog, select), lose_history)

    def drop(self, table: str) -> Dropped:
        """Removes a table that is no longer in the seeds, with all that the ledger has of it."""
        from metaflow_dagster.home.harvest import forgetting_if_vanished
        from metaflow_dagster.home.results import Dropped
        from metaflow_dagster.home.runs import open_loader, run_options
        from metaflow_dagster.repairs.drop import drop

        with (
            forgetting_if_vanished(read_seeds(self.path), table) as catalog,
            open_loader(catalog, run_options(_NONE, self._progress), create=False) as loader,
        ):
            return Dropped(table, *drop(loader, table))

    def erase(self, table: str, key: Sequence[str] | str) -> Erased:
        """Blanks a member's sensitive columns for good. `key` has one value per part of the business key."""
        from metaflow_dagster.home.erasing import erase

        with self._existing() as loader:
            return erase(loader, loader.catalog.table(table), [key] if isinstance(key, str) else list(key))

    def compact(self) -> Compacted:
        """Rewrites a DuckDB warehouse compressed, without its free space, and in a format that DuckDB 1.2 opens."""
        from metaflow_dagster.home.results import Compacted

        with self._existing() as loader:
            if not loader.ledger.warehouse.tables():
                raise Refused("The warehouse has no tables yet, so there is nothing to compact.")
            return Compacted(*loader.ledger.warehouse.compact())

    def migrate(self, to: str, dry_run: bool = False, progress: OnProgress | None = None) -> Migrated:
        """Copies the warehouse to the empty database at this URL. It changes neither the origin nor settings.toml."""
        from metaflow_dagster.home.migrating import migrate

        return migrate(self.catalog(), to, dry_run, progress or self._progress)

    def status(self, select: Select = ()) -> Status:
        from metaflow_dagster.home.results import Status
        from metaflow_dagster.home.status import table_status
        from metaflow_dagster.sources.slots import slot_statuses

        with self._existing() as loader:
            names = _selected(loader.catalog, select) if select else loader.catalog.tables
            tables = tuple(table_status(loader, loader.catalog.table(name)) for name in names)
            return Status(tables, tuple(slot_statuses(loader.catalog, loader.ledger, loader.connections)))

    def check(self, select: Select = (), record: bool = False) -> Checked:
        """Runs checks.csv on what is stored. A failure is in the result, and raises nothing.

        It changes nothing, unless it is to `record` the results in the ledger, for `status` and Dagster to show.
        """
        from metaflow_dagster.home.checking import check

        with self._existing() as loader:
            return check(loader, loader.catalog.select(_listed(select)), record)

    def rejects(self, table: str | None = None, limit: int = 100) -> tuple[Reject, ...]:
        from metaflow_dagster.home.rejects import rejects

        with self._existing() as loader:
            return rejects(loader.catalog, loader.ledger, table, limit)

    def query(self, sql: str) -> pl.DataFrame:
        """The result of one SELECT on the warehouse."""
        import polars as pl

        from metaflow_dagster.home.runs import open_warehouse_or_empty

        with open_warehouse_or_empty(read_settings(self.path), self._progress, create=False) as warehouse:
            return pl.concat(warehouse.query(sql), how="vertical_relaxed")

    def profile(self, table: str) -> tuple[ColumnProfile, ...]:
        from metaflow_dagster.home.profile import profile
        from metaflow_dagster.tables.sensitivity import sensitivity

        with self._existing() as loader:
            spec, marks = loader.catalog.table(table), sensitivity(loader.catalog, loader.ledger)
            return profile(
                loader.ledger.warehouse, loader.catalog.settings, spec, lambda name: marks.of_column(spec.name, name)
            )

    def harvest(self) -> Harvested:
        """Records in the repository the seeds, what the connections hold, and the schemas that loads have seen."""
        from metaflow_dagster.home.harvest import harvest

        return harvest(read_seeds(self.path), self._noted_schemas())

    def history(self, table: str | None = None) -> tuple[SchemaEvent, ...]:
        """How the sources' columns have changed."""
        from metaflow_dagster.home.history import history

        return history(read_seeds(self.path), self._noted_schemas(), table)

    def discover(self, source: str, star: Select | bool = False, vault: bool = False) -> Drafted:
        """Adds draft seeds for a folder, a file, a database or a connection.

        From a database it can draft a `vault` or a `star`. That may name the tables that are to be facts.
        """
        from metaflow_dagster.home.discovery.discover import discover

        facts = None if star is False else () if star is True else _listed(star)
        return discover(self.path, source, facts, vault)

    def mapping(self, table: str) -> MappingExport:
        """The table's mapping as Azure Data Factory's TabularTranslator."""
        from metaflow_dagster.home.adf.exporting import export_mapping

        return export_mapping(self.catalog(), table)

    def import_mapping(self, table: str, file: Path | str) -> MappingImport:
        from metaflow_dagster.home.adf.importing import import_mapping

        return import_mapping(self.path, self.catalog(), table, file)

    def diagram(self, select: Select = ()) -> str:
        """Tables, references and lineage as Mermaid."""
        from metaflow_dagster.home.diagram import diagram

        return diagram(self.catalog(), _listed(select))

    def export_dbt(self, select: Select = (), to: Path | str | None = None, prefix: str = "") -> Exported:
        """Writes the tables as dbt sources, by default to the home's sources.yml. Opens no warehouse."""
        from metaflow_dagster.home.exports.dbt import export_dbt

        return export_dbt(self.catalog(), _listed(select), Path(to or self.path / "sources.yml"), prefix)

    def export_docs(self, select: Select = (), to: Path | str | None = None) -> Exported:
        """Writes a data dictionary in Markdown, by default to the home's dictionary.md."""
        from metaflow_dagster.home.exports.dictionary import export_dictionary

        with self._existing() as loader:
            path = Path(to or self.path / "dictionary.md")
            return export_dictionary(loader.catalog, loader.ledger, _listed(select), path)

    def files(self, table: TableSpec, params: Params = _NONE) -> list[SourceFile]:
        """The files that the table's dataset holds now, loaded or not. Needs no warehouse."""
        from metaflow_dagster.sources.connections import Connections

        with Connections(params) as connections:
            return [
                file
                for own in table.by_source
                if own.dataset and own.dataset.holds_files
                for file in connections.files(own)
            ]

    def loader(
        self, params: Params = _NONE, progress: OnProgress | None = None, read_databases_after: datetime | None = None
    ) -> AbstractContextManager[Loader]:
        """Holds the warehouse for an orchestrator, which calls `load(table)` for each step. That publishes nothing."""
        from metaflow_dagster.home.runs import open_loader, run_options

        return open_loader(
            self.catalog(), run_options(params, progress or self._progress, read_databases_after=read_databases_after)
        )

    def hooks(self) -> Hooks:
        from metaflow_dagster.home.hooks import Hooks

        return Hooks(read_settings(self.path))

    def _expanded(self, fresh: bool) -> tuple[Catalog, Mapping[str, str]]:
        if not (seeds := read_seeds(self.path)).wildcards:
            return build_catalog(seeds), {}
        from metaflow_dagster.home.harvest import expand_wildcards

        return expand_wildcards(seeds, fresh)

    def _existing(self) -> AbstractContextManager[Loader]:
        from metaflow_dagster.home.runs import open_loader, run_options

        return open_loader(self.catalog(), run_options(_NONE, self._progress), create=False)

    def _noted_schemas(self) -> list[NotedSchema]:
        from metaflow_dagster.ledger.ledger import noted_schemas

        with self._existing() as loader:
            return [seen for spec in loader.catalog.tables.values() for seen in noted_schemas(loader.ledger, spec)]


def _listed(select: Select) -> Sequence[str]:
    return [select] if isinstance(select, str) else select


def _selected(catalog: Catalog, select: Select) -> list[str]:
    return [table.name for table in catalog.select(_listed(select))]
