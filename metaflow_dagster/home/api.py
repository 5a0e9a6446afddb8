"""`Home`, the Python API. It has a method for each `mfd` command.

Each method imports what it needs, so that a command's start-up pays only for its own work.
"""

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
_NO_PARAMS: Params = MappingProxyType({})


class Home:
    """A project folder with a `metadata_seeds/` in it. Every call reads the seeds again, and may come from any thread.

    `path` defaults to MFD_HOME, or else the current folder. `progress` is the callback for calls that are given none. A
    `select` argument takes what SELECT does on the command line, and `params` what `--param` does.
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
        """Returns the validated seeds, with `schema.*` as last harvested. Opens neither the warehouse nor a source."""
        return self._expanded_catalog(fresh=False)[0]

    def validate(self) -> Catalog:
        """Returns the catalog, or raises `MetadataError` with every problem in the seeds."""
        catalog = self.catalog()
        if any(column.check for table in catalog.tables.values() for column in table.columns):
            from metaflow_dagster.home.check_validation import require_known_columns  # Polars is slow to import

            require_known_columns(catalog)
        return catalog

    def compare(self, other: Path | str) -> Comparison:
        """Classifies how the seeds differ from another home's. Opens no warehouse, and needs no password."""
        from metaflow_dagster.home.comparing import compare_homes

        return compare_homes(Path(other).expanduser().resolve(), self.path)

    def run(self, select: Select = (), params: Params = _NO_PARAMS, progress: OnProgress | None = None) -> RunResult:
        """Loads all that is pending. A held delivery is in the result, and raises nothing."""
        from metaflow_dagster.home import runs

        with runs.calling_failure_hooks(self.hooks()):
            catalog, failures = self._expanded_catalog(fresh=True)
            tables = _selected(catalog, select)
        return runs.with_hooks(
            catalog.settings,
            tables,
            lambda: runs.with_failures(
                runs.run(catalog, tables, params, progress or self._progress),
                runs.failures_of_selected(failures, tables, _as_list(select)),
            ),
        )

    def plan(self, select: Select = (), params: Params = _NO_PARAMS, progress: OnProgress | None = None) -> RunResult:
        """Does a run and rolls it back, to show what it would change."""
        from metaflow_dagster.home import runs

        catalog, failures = self._expanded_catalog(fresh=True)
        tables = _selected(catalog, select)
        return runs.with_failures(
            runs.plan(catalog, tables, params, progress or self._progress),
            runs.failures_of_selected(failures, tables, _as_list(select)),
        )

    def accept(self, table: str, progress: OnProgress | None = None, params: Params = _NO_PARAMS) -> RunResult:
        """Loads the table's held delivery past the guard that held it."""
        from metaflow_dagster.home import runs

        return runs.accept(self.catalog(), table, params, progress or self._progress)

    def skip(self, table: str) -> SkippedDelivery:
        """Skips the table's held delivery, until that delivery changes."""
        from metaflow_dagster.home.results import SkippedDelivery
        from metaflow_dagster.repairs.skip import held_delivery, skip

        with self._open_existing() as loader, loader.locked([name := loader.catalog.table(table).name]):
            spec = loader.catalog.table(name)
            dataset = spec.for_source(held_delivery(loader, spec).source).dataset
            read_again = bool(dataset and dataset.kind in ("database", "python"))
            return SkippedDelivery(name, skip(loader, spec), read_again=read_again)

    def undo(self, table: str, delivery: str | None = None) -> SkippedDelivery:
        """Undoes the table's last load, or that of the dated `delivery`, and skips that delivery from then on."""
        from metaflow_dagster.home.results import SkippedDelivery
        from metaflow_dagster.loading.publishing import publish
        from metaflow_dagster.repairs.undo import undo
        from metaflow_dagster.repairs.undo_delivery import undo_delivery

        with self._open_existing() as loader:
            spec = loader.catalog.table(table)
            with loader.locked([spec.name]):
                loader.rename_tables([spec.name])
                if delivery is None and (last := loader.ledger.history(spec.name).last):
                    loader.sources.of(spec).require_undoable(last)
                if delivery is None:
                    load = undo(loader.catalog, loader.ledger, spec)
                else:
                    load = undo_delivery(loader.catalog, loader.ledger, spec, delivery)
            if failures := publish(loader, [spec.name]):
                done = f"The load of {load.delivery} was taken back, so do not undo it again."
                raise Unavailable("\n".join([done, *failures.values()]))
        dataset = spec.for_source(load.source).dataset
        is_skipped = load.files or load.upstream or (dataset and dataset.kind == "delta")
        return SkippedDelivery(spec.name, load.delivery, load.counts, read_again=not is_skipped)

    def reload(
        self,
        select: Select,
        since: datetime | None = None,
        params: Params = _NO_PARAMS,
        progress: OnProgress | None = None,
    ) -> RunResult:
        """Loads past deliveries again under the current seeds. Raises `Refused`, changing nothing, if it cannot."""
        from metaflow_dagster.home.runs import open_loader, run_options
        from metaflow_dagster.repairs.reload import reload

        catalog = self.catalog()
        with open_loader(catalog, run_options(params, progress or self._progress, one_transaction=True)) as loader:
            return reload(loader, _selected(catalog, select), since)

    def rebuild(
        self,
        select: Select,
        lose_history: bool = False,
        params: Params = _NO_PARAMS,
        progress: OnProgress | None = None,
    ) -> RunResult:
        """Builds tables again from their sources, under any seeds. Raises `Refused`, changing nothing, if it cannot."""
        from metaflow_dagster.home.runs import open_loader, run_options
        from metaflow_dagster.ledger.records import now
        from metaflow_dagster.repairs.rebuild import rebuild

        catalog = self.catalog()
        options = run_options(params, progress or self._progress, read_databases_after=now(), one_transaction=True)
        with open_loader(catalog, options) as loader:
            return rebuild(loader, _selected(catalog, select), lose_history)

    def drop(self, table: str) -> Dropped:
        """Removes a table that is no longer in the seeds, with all that the ledger has of it."""
        from metaflow_dagster.home.harvest import forgetting_if_vanished
        from metaflow_dagster.home.results import Dropped
        from metaflow_dagster.home.runs import open_loader, run_options
        from metaflow_dagster.repairs.drop import drop

        with (
            forgetting_if_vanished(read_seeds(self.path), table) as catalog,
            open_loader(catalog, run_options(_NO_PARAMS, self._progress), create=False) as loader,
        ):
            return Dropped(table, *drop(loader, table))

    def erase(self, table: str, key: Sequence[str] | str) -> Erased:
        """Blanks a member's sensitive columns for good. `key` has one value per part of the business key."""
        from metaflow_dagster.home.erasing import erase

        with self._open_existing() as loader:
            return erase(loader, loader.catalog.table(table), [key] if isinstance(key, str) else list(key))

    def compact(self) -> Compacted:
        """Rewrites a DuckDB warehouse compressed, without its free space, and in a format that DuckDB 1.2 opens."""
        from metaflow_dagster.home.results import Compacted

        with self._open_existing() as loader:
            if not loader.ledger.warehouse.tables():
                raise Refused("The warehouse has no tables yet, so there is nothing to compact.")
            return Compacted(*loader.ledger.warehouse.compact())

    def migrate(self, to: str, dry_run: bool = False, progress: OnProgress | None = None) -> Migrated:
        """Copies the warehouse to the empty database at this URL. It changes neither the origin nor settings.toml."""
        from metaflow_dagster.home.migrating import migrate

        return migrate(self.catalog(), to, dry_run, progress or self._progress)

    def status(self, select: Select = ()) -> Status:
        """Says for each table whether it is loaded, pending, held or stale, and what to do about it."""
        from metaflow_dagster.home.results import Status
        from metaflow_dagster.home.status import table_status
        from metaflow_dagster.sources.slots import slot_statuses

        with self._open_existing() as loader:
            names = _selected(loader.catalog, select) if select else loader.catalog.tables
            tables = tuple(table_status(loader, loader.catalog.table(name)) for name in names)
            return Status(tables, tuple(slot_statuses(loader.catalog, loader.ledger, loader.connections)))

    def check(self, select: Select = (), record: bool = False) -> Checked:
        """Runs checks.csv on what is stored. A failure is in the result, and raises nothing.

        It changes nothing, unless it is to `record` the results in the ledger, for `status` and Dagster to show.
        """
        from metaflow_dagster.home.checking import check

        with self._open_existing() as loader:
            return check(loader, loader.catalog.select(_as_list(select)), record)

    def rejects(self, table: str | None = None, limit: int = 100) -> tuple[Reject, ...]:
        """Returns the quarantined rows, newest load first, with sensitive values masked."""
        from metaflow_dagster.home.rejects import rejects

        with self._open_existing() as loader:
            return rejects(loader.catalog, loader.ledger, table, limit)

    def query(self, sql: str) -> pl.DataFrame:
        """Runs one SELECT on the warehouse."""
        import polars as pl

        from metaflow_dagster.home.runs import open_warehouse_or_empty

        with open_warehouse_or_empty(read_settings(self.path), self._progress, create=False) as warehouse:
            return pl.concat(warehouse.query(sql), how="vertical_relaxed")

    def profile(self, table: str) -> tuple[ColumnProfile, ...]:
        """Returns each column's share of NULLs, distinct count and range."""
        from metaflow_dagster.home.profile import profile
        from metaflow_dagster.tables.sensitivity import sensitivity

        with self._open_existing() as loader:
            spec, marks = loader.catalog.table(table), sensitivity(loader.catalog, loader.ledger)
            return profile(
                loader.ledger.warehouse, loader.catalog.settings, spec, lambda name: marks.of_column(spec.name, name)
            )

    def harvest(self) -> Harvested:
        """Records in the repository the seeds, what the connections hold, and the schemas that loads have seen."""
        from metaflow_dagster.home.harvest import harvest

        return harvest(read_seeds(self.path), self._noted_schemas())

    def history(self, table: str | None = None) -> tuple[SchemaEvent, ...]:
        """Lists how the sources' columns have changed, oldest first."""
        from metaflow_dagster.home.history import history

        return history(read_seeds(self.path), self._noted_schemas(), table)

    def discover(self, source: str, star: Select | bool = False, vault: bool = False) -> Drafted:
        """Adds draft seeds for a folder, a file, a database or a connection.

        From a database it can draft a `vault` or a `star`. `star` is True, or the names of the tables to make facts of.
        """
        from metaflow_dagster.home.discovery.discover import discover

        facts = None if star is False else () if star is True else _as_list(star)
        return discover(self.path, source, facts, vault)

    def mapping(self, table: str) -> MappingExport:
        """Returns the table's column mapping as an Azure Data Factory TabularTranslator."""
        from metaflow_dagster.home.adf.exporting import export_mapping

        return export_mapping(self.catalog(), table)

    def import_mapping(self, table: str, file: Path | str) -> MappingImport:
        """Writes the mapping in an Azure Data Factory JSON file into columns.csv."""
        from metaflow_dagster.home.adf.importing import import_mapping

        return import_mapping(self.path, self.catalog(), table, file)

    def diagram(self, select: Select = ()) -> str:
        """Draws the tables, references and lineage as Mermaid."""
        from metaflow_dagster.home.diagram import diagram

        return diagram(self.catalog(), _as_list(select))

    def export_dbt(self, select: Select = (), to: Path | str | None = None, prefix: str = "") -> Exported:
        """Writes the tables as dbt sources, by default to the home's sources.yml. Opens no warehouse."""
        from metaflow_dagster.home.exports.dbt import export_dbt

        return export_dbt(self.catalog(), _as_list(select), Path(to or self.path / "sources.yml"), prefix)

    def export_docs(self, select: Select = (), to: Path | str | None = None) -> Exported:
        """Writes a data dictionary in Markdown, by default to the home's dictionary.md."""
        from metaflow_dagster.home.exports.dictionary import export_dictionary

        with self._open_existing() as loader:
            path = Path(to or self.path / "dictionary.md")
            return export_dictionary(loader.catalog, loader.ledger, _as_list(select), path)

    def files(self, table: TableSpec, params: Params = _NO_PARAMS) -> list[SourceFile]:
        """Lists the files that the table's datasets hold now, loaded or not. Needs no warehouse."""
        from metaflow_dagster.sources.connections import Connections

        with Connections(params) as connections:
            return [
                file
                for own in table.by_source
                if own.dataset and own.dataset.holds_files
                for file in connections.files(own)
            ]

    def loader(
        self,
        params: Params = _NO_PARAMS,
        progress: OnProgress | None = None,
        read_databases_after: datetime | None = None,
    ) -> AbstractContextManager[Loader]:
        """Opens the warehouse for an orchestrator, which calls `load(table)` for each step. That publishes no copy."""
        from metaflow_dagster.home.runs import open_loader, run_options

        return open_loader(
            self.catalog(), run_options(params, progress or self._progress, read_databases_after=read_databases_after)
        )

    def hooks(self) -> Hooks:
        """Returns the hooks of settings.toml, for an orchestrator to call around its runs."""
        from metaflow_dagster.home.hooks import Hooks

        return Hooks(read_settings(self.path))

    def _expanded_catalog(self, fresh: bool) -> tuple[Catalog, Mapping[str, str]]:
        """Returns the catalog, and the failure of each wildcard that has one. `fresh` searches the sources again."""
        if not (seeds := read_seeds(self.path)).wildcards:
            return build_catalog(seeds), {}
        from metaflow_dagster.home.harvest import expand_wildcards

        return expand_wildcards(seeds, fresh)

    def _open_existing(self) -> AbstractContextManager[Loader]:
        """Opens a loader without creating a warehouse that is not there."""
        from metaflow_dagster.home.runs import open_loader, run_options

        return open_loader(self.catalog(), run_options(_NO_PARAMS, self._progress), create=False)

    def _noted_schemas(self) -> list[NotedSchema]:
        """Lists the source schemas that loads have recorded in the ledger."""
        from metaflow_dagster.ledger.ledger import noted_schemas

        with self._open_existing() as loader:
            return [seen for spec in loader.catalog.tables.values() for seen in noted_schemas(loader.ledger, spec)]


def _as_list(select: Select) -> Sequence[str]:
    return [select] if isinstance(select, str) else select


def _selected(catalog: Catalog, select: Select) -> list[str]:
    return [table.name for table in catalog.select(_as_list(select))]
