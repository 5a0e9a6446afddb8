"""Loads settled deliveries again, each as a correction of itself, all in one transaction."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime

from metaflow_dagster.errors import Refused
from metaflow_dagster.ledger.records import HoldRecord
from metaflow_dagster.loading.batches import run_batches
from metaflow_dagster.loading.load import writer_for
from metaflow_dagster.loading.loader import Loader
from metaflow_dagster.loading.results import RunResult, TableResult
from metaflow_dagster.merge.fields import LOAD_ID
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.repairs.reload_scope import ReloadScope
from metaflow_dagster.tables.children import reconnect_children
from metaflow_dagster.tables.journal import journal_name
from metaflow_dagster.tables.migration import migrate, migrate_relatives
from metaflow_dagster.warehouse.base import Condition
from metaflow_dagster.warehouse.schema_changes import DropTable


def reload(loader: Loader, selected: Sequence[str], since: datetime | None) -> RunResult:
    """Reloads the tables. `loader` makes all its loads in one transaction, so if one fails, nothing changes."""
    scope, warehouse = ReloadScope(loader, selected, since), loader.ledger.warehouse
    with loader.locked(scope.tables):
        loader.ledger.create()
        with loader.ledger.transaction():
            result = _Reload(loader, scope).run()
            staged = loader.targets.stage_drafts(warehouse)
        for spec in staged:
            loader.targets.publish(warehouse, spec)
    return result


class _Reload:
    def __init__(self, loader: Loader, scope: ReloadScope) -> None:
        self._loader, self._scope, self._ledger = loader, scope, loader.ledger
        self._warehouse = loader.ledger.warehouse
        self._specs = [loader.catalog.table(name) for name in scope.tables]
        self._reload = loader.sources.reload = scope.state()
        self._lost = {spec.name for spec in self._specs if self._is_lost(spec)}

    def run(self) -> RunResult:
        holds = [hold for spec in self._specs if (hold := self._ledger.hold(spec.name))]
        unjournalled = {spec.name for spec in self._specs if not self._has_journal(spec)}
        for spec in self._specs:
            self._clear(spec)
        result = run_batches(self._loader, self._scope.tables, lambda names: list(map(self._step, names)))
        self._require_done()
        for spec in self._specs:
            self._tidy(spec, spec.name in unjournalled)
        for hold in holds:
            self._hold_again(hold, result)
        return replace(result, tables=tuple(map(self._noted, result.tables)))

    def _is_lost(self, spec: TableSpec) -> bool:
        known = self._ledger.history(spec.name).layout and not spec.target
        return bool(known) and self._warehouse.describe(spec.name) is None

    def _has_journal(self, spec: TableSpec) -> bool:
        return self._warehouse.describe(journal_name(spec.name)) is not None

    def _clear(self, spec: TableSpec) -> None:
        self._ledger.release(spec.name)
        ids = [load.id for load in self._reload.left(self._ledger.history(spec.name))]
        self._ledger.clear_quarantine(spec.name, ids)
        if spec.name in self._lost:
            self._drop_journal(spec)
        elif ids and self._scope.is_staging(spec) and not spec.target:
            txn = self._loader.transaction_for(spec)
            table = migrate(txn, spec)
            table.rows -= table.stored.delete([Condition(LOAD_ID, "in", ids)])
            txn.finish()

    def _drop_journal(self, spec: TableSpec) -> None:
        if self._has_journal(spec):
            self._warehouse.alter(DropTable(journal_name(spec.name)))

    def _step(self, table: str) -> TableResult:
        spec = self._loader.catalog.table(table)
        self._skip_again(spec)
        result = self._loader.step(spec)
        if not result.ok:
            reason = result.hold.reason if result.hold else result.failure or f"It waits for {result.waits_for}."
            raise Refused(f"{table} cannot be reloaded, and nothing was changed.\n{reason}")
        return result

    def _skip_again(self, spec: TableSpec) -> None:
        """What a table skipped or undid comes to it anew when its sources are reloaded, and is still not wanted."""
        settled = self._ledger.history(spec.name).settled
        unwanted = {load.delivery for load in settled if load.outcome in ("skipped", "undone") and load.upstream}
        for delivery in self._loader.sources.pending(spec) if unwanted else ():
            if delivery.name in unwanted and not delivery.corrects and (delivery.date or delivery.one_load):
                self._loader.pass_over(spec, delivery, "skipped")

    def _require_done(self) -> None:
        for spec in self._specs:
            left = self._reload.left(self._ledger.history(spec.name))
            if left and (spec.name not in self._reload.last_only or self._loader.sources.pending(spec)):
                raise Refused(
                    f"{spec.name} cannot have {left[0].delivery} again, and nothing was changed. "
                    "Load what is pending with `mfd run`, and reload its sources with it."
                )

    def _tidy(self, spec: TableSpec, unjournalled: bool) -> None:
        dated = any(load.dated for load in self._ledger.history(spec.name).standing)
        if unjournalled and not (dated or spec.changed_at or spec.source_table):
            self._drop_journal(spec)
        if spec.name in self._lost:
            if self._is_lost(spec) and self._ledger.history(spec.name).last:
                raise Refused(f"{spec.name} is lost, and has no delivery that late to rebuild it. Leave out --from.")
            txn = self._loader.transaction_for(spec)
            migrate_relatives(txn, spec, children=True)
            migrate(txn, spec)
            reconnect_children(txn, spec)
            txn.finish()

    def _hold_again(self, hold: HoldRecord, result: RunResult) -> None:
        loaded = (
            load.delivery for table in result.tables for load in table.loads if load.table.casefold() == hold.table
        )
        if hold.files and hold.delivery not in loaded:
            self._ledger.set_hold(hold)

    def _noted(self, result: TableResult) -> TableResult:
        if not (result.loads and (note := self._shortfall(self._loader.catalog.table(result.table)))):
            return result
        last = replace(result.loads[-1], notes=(*result.loads[-1].notes, note))
        return replace(result, loads=(*result.loads[:-1], last))

    def _shortfall(self, spec: TableSpec) -> str | None:
        if not writer_for(spec).keeps_history:
            return None
        if not (self._scope.replays(spec.name) or (spec.watermark and spec.load == "append")):
            return "Its source cannot show what it held earlier, so only its present content was loaded again."
        earlier = [load for load in self._ledger.history(spec.name).standing if load.at < self._reload.since]
        if spec.name in self._lost and earlier:
            return f"It was lost, and still lacks what came before --from: {len(earlier):,} of its deliveries."
        return None
