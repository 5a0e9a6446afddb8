"""Reads the ledger for the sensor and reports it to Dagster, but only when something has changed."""

import time
from collections.abc import Collection, Sequence
from contextlib import suppress

import dagster as dg

from metaflow_dagster.errors import Unavailable
from metaflow_dagster.home.overview import Overview, ledger_version, open_ledger
from metaflow_dagster.loading.results import Progress
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.orchestration.names import DagsterNames
from metaflow_dagster.orchestration.reporting.reporter import Reporter, remove_batch_keys
from metaflow_dagster.orchestration.sensing import seeds
from metaflow_dagster.orchestration.sensing.cursor import TableState
from metaflow_dagster.orchestration.sensing.home_runs import HomeRun
from metaflow_dagster.orchestration.source_polling import (
    SOURCE_TIMEOUT_SECONDS,
    BackgroundTasks,
    ListedSources,
    StillRunning,
)

_SECONDS_TO_REPORT = 20  # of a tick's 60. The next tick goes on from there.
_LONGEST_SECONDS_PAST_MAX_AGE = 600


class WarehouseBusy(Exception):
    """Another process holds the warehouse. The sensor never waits for it."""


class LedgerWatch:
    """Caches the tables' states between ticks, with a digest of all that they depend on."""

    def __init__(self) -> None:
        self._background = BackgroundTasks()
        self._last_inputs = ""  # a digest of all that the last whole reading depended on
        self._states: dict[str, TableState] = {}

    def states(
        self,
        instance: dg.DagsterInstance,
        catalog: Catalog,
        names: DagsterNames,
        sources: ListedSources,
        busy: Collection[str],
        ended: Sequence[HomeRun],
        now: float,
    ) -> dict[str, TableState]:
        """Gives the state of each table, except those that are `busy` in a run or could not be read in time."""
        files = {name: str(each) if isinstance(each, Exception) else each for name, each in sources.listings.items()}
        inputs = seeds.digest(
            seeds.version(catalog), self._mark(catalog), files, sorted(busy), _staleness_period(catalog, now)
        )
        if inputs != self._last_inputs or ended:
            tables = [table.name for table in catalog.select(()) if table.name not in busy]
            self._last_inputs = ""
            self._states = _read_and_report(instance, catalog, names, sources, tables, ended) if tables else {}
            self._last_inputs = inputs if len(self._states) == len(tables) else ""
        return self._states

    def _mark(self, catalog: Catalog) -> object:
        try:
            return self._background.result("ledger", lambda: ledger_version(catalog.settings), SOURCE_TIMEOUT_SECONDS)
        except StillRunning:
            raise Unavailable("The warehouse has not answered yet.") from None


def _staleness_period(catalog: Catalog, now: float) -> float:
    """Gives a number that changes often enough for the sensor to notice a table that has passed its `max_age`."""
    ages = [table.max_age.total_seconds() for table in catalog.select(()) if table.max_age]
    return now // min(min(ages) / 10, _LONGEST_SECONDS_PAST_MAX_AGE) if ages else 0


def _read_and_report(
    instance: dg.DagsterInstance,
    catalog: Catalog,
    names: DagsterNames,
    sources: ListedSources,
    tables: Sequence[str],
    ended: Sequence[HomeRun],
) -> dict[str, TableState]:
    remove_batch_keys(instance, names)
    reporter = Reporter(instance, instance.report_runless_asset_event, catalog, names, tables)
    failed = {key for each in ended if each.run.is_failure for key in each.run.asset_selection or ()}
    states, deadline = {}, time.monotonic() + _SECONDS_TO_REPORT
    with open_ledger(catalog, sources, _refuse_to_wait) as loader:
        for name in tables:
            table = Overview(loader, catalog.tables[name])
            with suppress(StillRunning):
                reporter.report(
                    table, again=_failed_partitions(instance, name, names) if names.table_key(name) in failed else ()
                )
                states[name] = _state(table)
            if time.monotonic() > deadline:
                break
    return states


def _state(table: Overview) -> TableState:
    history = table.history
    lasts = (history.of_source(own.source_name).last for own in table.spec.by_source)
    last_reads = {load.source: load.loaded_at for load in lasts if load}
    return TableState(table.status, history.records[-1].id if history.records else 0, last_reads)


def _failed_partitions(instance: dg.DagsterInstance, table: str, names: DagsterNames) -> list[str]:
    """Lists the partitions that Dagster shows as failed.

    These include all that were picked for a run that died, even those that were loaded long ago.
    """
    partitions = dg.DynamicPartitionsDefinition(name=names.partitions(table))
    keys = instance.get_dynamic_partitions(names.partitions(table))
    statuses = instance.get_status_by_partition(names.table_key(table), keys, partitions) or {}
    return [key for key, status in statuses.items() if status == dg.AssetPartitionStatus.FAILED]


def _refuse_to_wait(progress: Progress) -> None:
    if progress.kind == "waiting":
        raise WarehouseBusy(progress.text)
