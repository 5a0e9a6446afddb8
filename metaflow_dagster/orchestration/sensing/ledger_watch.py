"""Reads the ledger for the sensor and reports it to Dagster, but only when something has changed."""

import time
from collections.abc import Collection, Sequence
from contextlib import suppress

import dagster as dg

from metaflow_dagster.errors import Unavailable
from metaflow_dagster.home.overview import Overview, ledger_version, open_ledger
from metaflow_dagster.loading.results import Progress
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.orchestration.names import Names
from metaflow_dagster.orchestration.reporting.reporter import Reporter, remove_batch_keys
from metaflow_dagster.orchestration.sensing import seeds
from metaflow_dagster.orchestration.sensing.cursor import TableState
from metaflow_dagster.orchestration.sensing.home_runs import HomeRun
from metaflow_dagster.orchestration.slow_sources import PATIENCE, Background, ListedSources, Unanswered

_SECONDS_TO_REPORT = 20  # of a tick's 60. The next tick goes on from there.
_LONGEST_SECONDS_PAST_MAX_AGE = 600


class InUse(Exception):
    """Another process holds the warehouse. The sensor never waits for it."""


class LedgerWatch:
    def __init__(self) -> None:
        self._background = Background()
        self._read_when = ""  # a digest of all that the last whole reading depended on
        self._states: dict[str, TableState] = {}

    def states(
        self,
        instance: dg.DagsterInstance,
        catalog: Catalog,
        names: Names,
        sources: ListedSources,
        busy: Collection[str],
        ended: Sequence[HomeRun],
        now: float,
    ) -> dict[str, TableState]:
        """The state of each table, except those that are `busy` in a run, or that could not be looked at in time."""
        files = {name: str(each) if isinstance(each, Exception) else each for name, each in sources.listings.items()}
        when = seeds.digest(seeds.version(catalog), self._mark(catalog), files, sorted(busy), _period(catalog, now))
        if when != self._read_when or ended:
            tables = [table.name for table in catalog.select(()) if table.name not in busy]
            self._read_when = ""
            self._states = _read_and_report(instance, catalog, names, sources, tables, ended) if tables else {}
            self._read_when = when if len(self._states) == len(tables) else ""
        return self._states

    def _mark(self, catalog: Catalog) -> object:
        try:
            return self._background.result("ledger", lambda: ledger_version(catalog.settings), PATIENCE)
        except Unanswered:
            raise Unavailable("The warehouse has not answered yet.") from None


def _period(catalog: Catalog, now: float) -> float:
    """Changes often enough to notice that a table has gone stale."""
    ages = [table.max_age.total_seconds() for table in catalog.select(()) if table.max_age]
    return now // min(min(ages) / 10, _LONGEST_SECONDS_PAST_MAX_AGE) if ages else 0


def _read_and_report(
    instance: dg.DagsterInstance,
    catalog: Catalog,
    names: Names,
    sources: ListedSources,
    tables: Sequence[str],
    ended: Sequence[HomeRun],
) -> dict[str, TableState]:
    remove_batch_keys(instance, names)
    reporter = Reporter(instance, instance.report_runless_asset_event, catalog, names, tables)
    failed = {key for each in ended if each.run.is_failure for key in each.run.asset_selection or ()}
    states, deadline = {}, time.monotonic() + _SECONDS_TO_REPORT
    with open_ledger(catalog, sources, _give_way) as loader:
        for name in tables:
            table = Overview(loader, catalog.tables[name])
            with suppress(Unanswered):
                reporter.report(
                    table, again=_red_keys(instance, name, names) if names.table_key(name) in failed else ()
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


def _red_keys(instance: dg.DagsterInstance, table: str, names: Names) -> list[str]:
    """Dagster shows the keys that were picked for a run that died as failed, even those that were loaded long ago."""
    partitions = dg.DynamicPartitionsDefinition(name=names.partitions(table))
    keys = instance.get_dynamic_partitions(names.partitions(table))
    statuses = instance.get_status_by_partition(names.table_key(table), keys, partitions) or {}
    return [key for key, status in statuses.items() if status == dg.AssetPartitionStatus.FAILED]


def _give_way(progress: Progress) -> None:
    if progress.kind == "waiting":
        raise InUse(progress.text)
