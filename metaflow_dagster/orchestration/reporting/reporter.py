"""Compares what Dagster has recorded of a table with the ledger, and writes the difference.

It keeps no state of its own. So a run, the sensor or both may call it at any time, and a call that was cut short is
made good by the next.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import dagster as dg

from metaflow_dagster.errors import MetaflowError
from metaflow_dagster.home.overview import Overview
from metaflow_dagster.loading.results import LoadResult
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.orchestration import dagster_internals
from metaflow_dagster.orchestration.asset_specs import source_keys, upstream_keys
from metaflow_dagster.orchestration.names import DagsterNames
from metaflow_dagster.orchestration.producers import producer_keys
from metaflow_dagster.orchestration.reporting import checks, materializations
from metaflow_dagster.orchestration.reporting.materializations import Metadata
from metaflow_dagster.orchestration.source_polling import StillRunning, has_files

KEYS_KEPT = 300  # partition keys: so many of a table's loaded deliveries, and of its pending ones

Emit = Callable[[Any], object]  # takes a materialization or a check's evaluation


class Reporter:
    """Reports tables to Dagster.

    Create it before the ledger is opened, so that it knows of no load in Dagster that the ledger has yet to show.
    """

    def __init__(
        self, instance: dg.DagsterInstance, emit: Emit, catalog: Catalog, names: DagsterNames, tables: Collection[str]
    ) -> None:
        self._instance, self._emit, self._catalog, self._names = instance, emit, catalog, names
        sources = {key for name in tables for key in source_keys(catalog.tables[name], catalog, names)}
        sources |= {key for name in tables for key in producer_keys(catalog.tables[name])}
        attempts = dagster_internals.last_attempts(instance, [*map(names.table_key, tables), *sources])
        self._events = {key: event for key, event, _ in attempts if event}
        latest = filter(None, (event.asset_materialization for event in self._events.values()))
        self._shown = {materialization.asset_key: materialization for materialization in latest}

    def report(
        self, table: Overview, loads: Sequence[LoadResult] = (), again: Collection[str] = (), trim: bool = True
    ) -> None:
        """Brings the table's partitions, materializations, source and checks up to date.

        `loads` are those that the caller has just made, and `again` are keys to report even if Dagster has them.
        If the table's source is slow, its loads are reported all the same, and then `StillRunning` is raised.
        """
        self._wipe_if_from_another_ledger(table)
        known = self._instance.get_dynamic_partitions(self._names.partitions(table.spec.name))
        loaded = list(table.loaded)[-KEYS_KEPT:]
        try:
            pending = table.pending[:KEYS_KEPT]
            self._report_source(table)
        except StillRunning:
            self._add_keys(table, loaded, known)
            self._report_loads(table, self._unreported(table, loaded, known, loads, again), loads)
            raise
        self._add_keys(table, [*loaded, *pending], known)
        materialized = self._report_loads(table, self._unreported(table, loaded, known, loads, again), loads)
        kept = {*loaded, *pending} if trim else {*table.loaded, *table.pending, *again}
        for key in set(known) - kept:
            self._instance.delete_dynamic_partition(self._names.partitions(table.spec.name), key)
        self._report_checks(table, materialized)

    def _wipe_if_from_another_ledger(self, table: Overview) -> None:
        """Wipes the asset if its last load was made in another warehouse, such as one that has since been deleted."""
        key = self._names.table_key(table.spec.name)
        if (shown := self._shown.get(key)) and materializations.is_of_another_ledger(shown.metadata, table):
            self._instance.wipe_assets([key])
            del self._shown[key]

    def _add_keys(self, table: Overview, keys: Sequence[str], known: Collection[str]) -> None:
        known = set(known)
        if new := [key for key in dict.fromkeys(keys) if key not in known]:
            self._instance.add_dynamic_partitions(self._names.partitions(table.spec.name), new)

    def _unreported(
        self,
        table: Overview,
        loaded: Sequence[str],
        known: Collection[str],
        loads: Sequence[LoadResult],
        again: Collection[str],
    ) -> list[str]:
        """Lists the partition keys to materialize, oldest first."""
        shown = self._shown.get(self._names.table_key(table.spec.name))
        last_shown, made = materializations.load_id(shown.metadata) if shown else 0, {load.load_id for load in loads}
        keys = {*again, *(set(loaded) - set(known))}
        keys |= {key for key in loaded if table.loaded[key].id > last_shown or table.loaded[key].id in made}
        if shown and materializations.has_newly_sensitive_column(shown.metadata, table):
            keys.update(loaded)  # without their samples
        undone = (load for load in table.history.settled if load.outcome == "undone")
        restored = {corrected for load in undone for corrected in load.corrects}
        keys |= {key for key in loaded if table.loaded[key].id in restored and not self._reported_before(table, key)}
        return [key for key in table.loaded if key in keys]

    def _report_loads(self, table: Overview, keys: list[str], loads: Sequence[LoadResult]) -> bool:
        """Materializes the keys, and gives whether anything was materialized.

        The UI shows a table by its latest materialization. So the last load always comes last, with the table's row
        count and columns as they are now, and it comes again whenever those have changed.
        """
        if not table.history.records:
            return False
        shown = self._shown.get(self._names.table_key(table.spec.name))
        newest = next(reversed(table.loaded), None)
        if not keys and shown and shown.partition == newest and materializations.is_current(shown.metadata, table):
            return False
        if newest is None and table.history.rows is None:
            return False
        results = {load.load_id: load for load in loads}
        for key in keys:
            if key != newest:
                self._materialize(table, key, self._load_metadata(table, key, results))
        metadata = self._load_metadata(table, newest, results) if newest else materializations.no_load_metadata(table)
        self._materialize(table, newest, metadata | materializations.table_metadata(table))
        return True

    def _load_metadata(self, table: Overview, key: str, results: dict[int, LoadResult]) -> Metadata:
        """Describes a partition's load. One that is reported again keeps its metadata, as the ledger has no sample."""
        load = table.loaded[key]
        earlier = {} if load.id in results else self._reported_before(table, key)
        return earlier or materializations.load_metadata(table, load, results.get(load.id))

    def _reported_before(self, table: Overview, key: str) -> Metadata:
        """Gives the partition's metadata in Dagster, if that is of the load that is now in force."""
        asset, load = self._names.table_key(table.spec.name), table.loaded[key]
        if asset not in self._shown:
            return {}
        found = self._instance.fetch_materializations(dg.AssetRecordsFilter(asset, asset_partitions=[key]), limit=1)
        events = filter(None, (record.asset_materialization for record in found.records))
        shown = next((each.metadata for each in events if materializations.load_id(each.metadata) == load.id), {})
        return materializations.without_unmasked_sample(shown, table)

    def _materialize(self, table: Overview, key: str | None, metadata: Metadata) -> None:
        parents = dict.fromkeys(upstream_keys(table.spec, self._catalog, self._names))
        tags = dagster_internals.in_sync_with(
            parents | {key: self._shown.get(key) for key in producer_keys(table.spec)}
        )
        asset = self._names.table_key(table.spec.name)
        self._emit(dg.AssetMaterialization(asset, partition=key, metadata=metadata, tags=tags))

    def _report_source(self, table: Overview) -> None:
        """Materializes the table's external assets, if their files or their last read have changed."""
        sources = ((own, key) for own in table.spec.by_source for key in source_keys(own, self._catalog, self._names))
        for own, key in sources:
            shown = self._shown.get(key)
            if (metadata := self._source_metadata(table, own, shown)) and (not shown or shown.metadata != metadata):
                self._shown[key] = dg.AssetMaterialization(key, metadata=metadata)
                self._emit(self._shown[key])

    def _source_metadata(self, table: Overview, own: TableSpec, shown: dg.AssetMaterialization | None) -> Metadata:
        if not has_files(own):
            return materializations.database_metadata(
                table.history.of_source(own.source_name), shown.metadata if shown else {}
            )
        try:
            files = table.loader.connections.files(own)
        except MetaflowError:
            return {}  # the table's check says why
        return materializations.files_metadata(files) if files or shown else {}

    def _report_checks(self, table: Overview, materialized: bool) -> None:
        """Reports the checks whose result has changed.

        After a materialization it reports them all, since the UI takes an older result for outdated.
        """
        for evaluation in checks.evaluations(table, self._names):
            if materialized or not checks.is_shown(evaluation, self._instance, self._events.get(evaluation.asset_key)):
                self._emit(evaluation)


def remove_batch_keys(instance: dg.DagsterInstance, names: DagsterNames) -> None:
    """Removes the one set of partitions that release 0.1.0 gave all tables. Its runs and their events stay."""
    for key in instance.get_dynamic_partitions(names.namespaced("batches")):
        instance.delete_dynamic_partition(names.namespaced("batches"), key)
