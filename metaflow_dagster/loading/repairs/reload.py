"""Loads settled deliveries again, each as a correction of itself, all in one transaction."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime

import polars as pl

from metaflow_dagster.errors import Refused
from metaflow_dagster.loading.batches import run_batches
from metaflow_dagster.loading.ledger.format import REJECTS
from metaflow_dagster.loading.ledger.ledger import of_table
from metaflow_dagster.loading.ledger.records import HoldRecord
from metaflow_dagster.loading.loader import Loader
from metaflow_dagster.loading.repairs.reload_scope import ReloadScope
from metaflow_dagster.loading.results import RunResult, TableResult
from metaflow_dagster.loading.tables.journal_table import journal_name
from metaflow_dagster.loading.tables.work import Work
from metaflow_dagster.merge.fields import BEGINNING, KEY, LOAD_ID, UNKNOWN_KEY, VALID_FROM
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.warehouse.base import Condition
from metaflow_dagster.warehouse.schema_changes import DropTable


def reload(loader: Loader, selected: Sequence[str], since: datetime | None) -> RunResult:
    """`loader` is drafting. If anything cannot be loaded, nothing changes."""
    scope, warehouse = ReloadScope(loader, selected, since), loader.ledger.warehouse
    with loader.locked(scope.tables):
        loader.ledger.create()
        with loader.ledger.transaction():
            result = _Reload(loader, scope).run()
            staged = loader.outputs.stage_drafts(warehouse)
        for spec in staged:
            loader.outputs.publish(warehouse, spec)
    return result


class _Reload:
    def __init__(self, loader: Loader, scope: ReloadScope) -> None:
        self._loader, self._scope, self._ledger = loader, scope, loader.ledger
        self._warehouse = loader.ledger.warehouse
        self._specs = [loader.catalog.table(name) for name in scope.tables]
        self._redo = loader.pending.redo = scope.redo()

    def run(self) -> RunResult:
        holds = [hold for spec in self._specs if (hold := self._ledger.hold(spec.name))]
        lost = [spec for spec in self._specs if self._is_lost(spec)]
        unjournalled = [spec for spec in self._specs if self._warehouse.describe(journal_name(spec.name)) is None]
        for spec in self._specs:
            self._clear(spec, spec in lost)
        result = run_batches(self._loader, self._scope.tables, lambda names: list(map(self._step, names)))
        self._require_done()
        for spec in self._specs:
            self._tidy(spec, spec in lost, spec in unjournalled)
        for hold in holds:
            self._hold_again(hold, result)
        return replace(result, tables=tuple(map(self._noted, result.tables)))

    def _is_lost(self, spec: TableSpec) -> bool:
        known = self._ledger.history(spec.name).layout and not spec.target
        return bool(known) and self._warehouse.describe(spec.name) is None

    def _clear(self, spec: TableSpec, lost: bool) -> None:
        self._ledger.release(spec.name)
        loads = [load for load in self._ledger.history(spec.name).standing if load.id in self._redo.loads]
        ids = [load.id for load in loads]
        self._warehouse.delete(REJECTS, [of_table(spec.name), Condition("load_id", "in", ids)])
        if lost:
            self._drop_journal(spec)
        elif loads and self._scope.is_staging(spec) and not spec.target:
            work = Work(self._loader.catalog, self._ledger, spec.name, self._redo)
            table = work.table(spec.name)
            table.rows -= table.stored.delete([Condition(LOAD_ID, "in", ids)])
            work.finish()

    def _drop_journal(self, spec: TableSpec) -> None:
        if self._warehouse.describe(journal_name(spec.name)) is not None:
            self._warehouse.alter(DropTable(journal_name(spec.name)))

    def _step(self, table: str) -> TableResult:
        result = self._loader.step(self._loader.catalog.table(table))
        if not result.ok:
            reason = result.hold.reason if result.hold else result.failure or f"It waits for {result.waits_for}."
            raise Refused(f"{table} cannot be reloaded, and nothing was changed.\n{reason}")
        return result

    def _require_done(self) -> None:
        for spec in self._specs:
            left = [load for load in self._ledger.history(spec.name).standing if load.id in self._redo.loads]
            if left and (spec.name not in self._redo.last_only or self._loader.pending.of(spec)):
                raise Refused(
                    f"{spec.name} cannot have {left[0].delivery} again, and nothing was changed. "
                    "Load what is pending with `mfd run`, and reload its sources with it."
                )

    def _tidy(self, spec: TableSpec, lost: bool, unjournalled: bool) -> None:
        dated = any(load.dated for load in self._ledger.history(spec.name).standing)
        if unjournalled and not (dated or spec.changed_at or spec.source_table):
            self._drop_journal(spec)
        if lost:
            work = Work(self._loader.catalog, self._ledger, spec.name, self._redo)
            _reconnect_children(work, spec)
            work.finish()

    def _hold_again(self, hold: HoldRecord, result: RunResult) -> None:
        loaded = (
            load.delivery for table in result.tables for load in table.loads if load.table.casefold() == hold.table
        )
        if hold.files and hold.delivery not in loaded:
            self._ledger.set_hold(hold)

    def _noted(self, result: TableResult) -> TableResult:
        spec = self._loader.catalog.table(result.table)
        if not (result.loads and spec.load == "merge" and not self._scope.replays(spec.name)):
            return result
        note = "Its source cannot show what it held earlier, so only its present content was loaded again."
        last = replace(result.loads[-1], notes=(*result.loads[-1].notes, note))
        return replace(result, loads=(*result.loads[:-1], last))


def _reconnect_children(work: Work, spec: TableSpec) -> None:
    """After a lost table is rebuilt, children may hold keys that no delivery brought back: inferred members' mostly."""
    table = work.table(spec.name)
    for child, field in work.children(spec.name):
        members = work.members(spec.name)
        held = pl.concat(chunk.unique() for chunk in child.stored.stream([field]))[field].drop_nulls().unique()
        if held.dtype.is_integer() and UNKNOWN_KEY in held:
            members.add_unknown()
            held = held.filter(held != UNKNOWN_KEY)
        if not table.has_surrogate:
            members.resolve(held.to_frame(), infer=True)
            continue
        unused = table.keys.unused().filter(pl.col(KEY).is_in(held.cast(pl.Int64).implode())).unique(KEY)
        absent = unused.filter(members.find(unused.select(members.key)).is_null()).sort(KEY)
        first = absent.unique(members.key, keep="first", maintain_order=True)
        table.keys.offer(first.with_columns(pl.lit(BEGINNING).alias(VALID_FROM)))
        members.infer(first.select(members.key))
    if table.has_surrogate and table.layout.versioned:
        table.keys.retire(table.keys.unused())
        work.correct_references(spec.name, table.keys.given())
