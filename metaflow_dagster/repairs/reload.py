"""Loads settled deliveries again, each as a correction of itself, all in one transaction."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime

from metaflow_dagster.errors import Refused
from metaflow_dagster.ledger.ledger import Ledger
from metaflow_dagster.ledger.records import HoldRecord, Load
from metaflow_dagster.loading.batches import run_batches
from metaflow_dagster.loading.checks import TableChecks, as_recorded
from metaflow_dagster.loading.load import writer_for
from metaflow_dagster.loading.loader import Loader
from metaflow_dagster.loading.publishing import with_copies_published
from metaflow_dagster.loading.results import RunResult, TableResult
from metaflow_dagster.merge.fields import LOAD_ID
from metaflow_dagster.metadata.graph import reach
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.repairs.reload_scope import ReloadScope
from metaflow_dagster.sources.origins import has_same_files
from metaflow_dagster.tables.assessment import assess
from metaflow_dagster.tables.children import reconnect_children
from metaflow_dagster.tables.journal import journal_name
from metaflow_dagster.tables.layout import is_lost
from metaflow_dagster.tables.migration import migrate, migrate_relatives
from metaflow_dagster.tables.transaction import LoadTransaction
from metaflow_dagster.warehouse.base import Condition
from metaflow_dagster.warehouse.schema_changes import DropTable


def reload(loader: Loader, selected: Sequence[str], since: datetime | None) -> RunResult:
    """Reloads the tables. `loader` makes all its loads in one transaction, so if one fails, nothing changes."""
    scope = ReloadScope(loader, selected, since)
    with all_or_nothing(loader, scope.tables):
        result = checked(loader, _Reload(loader, scope).run())
    return with_copies_published(loader, result)


@contextmanager
def all_or_nothing(loader: Loader, tables: Sequence[str]) -> Iterator[None]:
    """Locks the tables, and runs in one transaction. File targets get their new files only once it has committed."""
    warehouse = loader.ledger.warehouse
    with loader.locked(tables):
        loader.ledger.create()
        for name in (name for name in tables if not loader.definitions.former_name(name)):
            loader.sources.of(loader.catalog.table(name)).prepare(None)
        with loader.ledger.transaction():
            loader.rename_tables(tables)
            yield
            staged = loader.targets.stage_drafts(warehouse)
        for spec in staged:
            loader.targets.publish(warehouse, spec)


def step_or_refuse(loader: Loader, spec: TableSpec, done: str) -> TableResult:
    """Makes one step, and ends the whole command if the table is held."""
    result = loader.step(spec)
    if not result.ok:
        reason = result.hold.reason if result.hold else result.failure or f"It waits for {result.waits_for}."
        if result.hold and result.hold.guard:
            reason += (
                "\n`mfd accept` works only on what `mfd run` has held. For a delivery that was loaded before, "
                "raise the limit or loosen the rule."
            )
        raise Refused(f"{spec.name} cannot be {done}, and nothing was changed.\n{reason}")
    return result


def checked(loader: Loader, result: RunResult) -> RunResult:
    """Runs checks.csv once all the loads have been made, and adds what it finds to each table's last."""
    ledger, tables = loader.ledger, []
    for table in result.tables:
        if table.loads and loader.catalog.checks(table.table):
            results = TableChecks(loader.catalog.table(table.table), loader.sources).of_reload()
            record = ledger.history(table.table).records[-1]
            record.checks = as_recorded(results)
            ledger.amend(table.table, [record])
            table = replace(table, loads=(*table.loads[:-1], replace(table.loads[-1], checks=tuple(results))))
        tables.append(table)
    return replace(result, tables=tuple(tables))


def replayed(txn: LoadTransaction, spec: TableSpec, other_members: bool) -> Load | None:
    """Makes the record which says that the table's rows go by today's seeds, as far back as was asked."""
    if not (txn.ledger.history(spec.name).layout or txn.is_open(spec.name)):
        return None
    return replace(txn.event(spec.name, "altered"), again=True, other_members=other_members)


class OtherMembers:
    """The tables to which today's seeds may give other members than their loads did. Make it before the replay."""

    def __init__(self, loader: Loader, tables: Sequence[str]) -> None:
        self._loader = loader
        assessments = {name: assess(loader.definitions, name) for name in tables}
        self._edited = {name: self._bad_rows(name) for name, each in assessments.items() if each.outdated}
        self._by_class = {
            name
            for name, each in assessments.items()
            if any(change.other_members or change.kind == "breaking" for change in each.changes)
        }

    def _bad_rows(self, table: str) -> bool:
        """Whether the table, or one that it feeds, has set rows aside."""
        histories = map(self._loader.definitions.history, reach([table], self._loader.lineage.dependents))
        return any(load.counts.rejected for history in histories for load in history.standing)

    def tables(self) -> set[str]:
        """Lists them once the loads are made again. Any edit may let a bad row in, or make a good one bad."""
        by_rows = [name for name, had_some in self._edited.items() if had_some or self._bad_rows(name)]
        return set(reach([*self._by_class, *by_rows], self._loader.lineage.dependents))


def keep_holds(ledger: Ledger, holds: Sequence[HoldRecord], result: RunResult) -> None:
    """Holds again the files that were held before, unless they have now been loaded."""
    loaded = {(load.table.casefold(), load.delivery) for table in result.tables for load in table.loads}
    for hold in holds:
        if hold.files and (hold.table.casefold(), hold.delivery) not in loaded:
            ledger.set_hold(replace(hold, queued=hold.queued or hold.delivery.casefold() == hold.table.casefold()))


class _Reload:
    """One reload: counts the chosen loads as pending again, and runs batches until each has been corrected."""

    def __init__(self, loader: Loader, scope: ReloadScope) -> None:
        self._loader, self._scope, self._ledger = loader, scope, loader.ledger
        self._warehouse = loader.ledger.warehouse
        self._specs = [loader.catalog.table(name) for name in scope.tables]
        self._reload = loader.sources.reload = scope.state()
        self._other_members = OtherMembers(loader, scope.tables)
        self._lost = {spec.name for spec in self._specs if is_lost(spec, self._ledger)}

    def run(self) -> RunResult:
        holds = [hold for spec in self._specs if (hold := self._ledger.hold(spec.name))]
        unjournalled = {spec.name for spec in self._specs if not self._has_journal(spec)}
        for spec in self._specs:
            self._clear(spec)
        result = run_batches(self._loader, self._scope.tables, lambda names: list(map(self._step, names)))
        self._require_done()
        other_members = self._other_members.tables()
        for spec in self._specs:
            self._tidy(spec, spec.name in unjournalled, spec.name in other_members)
        keep_holds(self._ledger, holds, result)
        return replace(result, tables=tuple(map(self._noted, result.tables)))

    def _has_journal(self, spec: TableSpec) -> bool:
        return self._warehouse.describe(journal_name(spec.name)) is not None

    def _clear(self, spec: TableSpec) -> None:
        """Lifts the table's hold, and removes the quarantine and the staged rows of the loads to be made again."""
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
        return step_or_refuse(self._loader, spec, "reloaded")

    def _skip_again(self, spec: TableSpec) -> None:
        """Skip what the table skipped or undid, which comes anew with its reloaded sources, unless it has changed."""
        settled = self._ledger.history(spec.name).settled
        passed_over = (load for load in settled if load.is_unwanted and load.upstream)
        unwanted = {load.delivery: load for load in passed_over}
        for delivery in self._loader.sources.pending(spec) if unwanted else ():
            load = unwanted.get(delivery.name)
            is_that_one = load and not delivery.corrects and (delivery.date or delivery.one_load)
            if delivery.unwanted or (load and is_that_one and has_same_files(self._ledger, load, delivery)):
                self._loader.pass_over(spec, delivery, "skipped")

    def _require_done(self) -> None:
        """Refuses the reload if a load that it was to make again never came."""
        for spec in self._specs:
            left = self._reload.left(self._ledger.history(spec.name))
            if left and (spec.name not in self._reload.last_only or self._loader.sources.pending(spec)):
                raise Refused(
                    f"{spec.name} cannot have {left[0].delivery} again, and nothing was changed. "
                    "Load what is pending with `mfd run`, and reload its sources with it."
                )

    def _tidy(self, spec: TableSpec, unjournalled: bool, other_members: bool) -> None:
        """Ends a table's reload: drops a journal that only the reload needed, corrects references, and records it."""
        dated = any(load.dated for load in self._ledger.history(spec.name).standing)
        if unjournalled and not (dated or spec.changed_at or spec.source_table or spec.later_sources):
            self._drop_journal(spec)
        txn = self._loader.transaction_for(spec)
        if spec.name in self._lost:
            if is_lost(spec, self._ledger) and self._ledger.history(spec.name).last:
                raise Refused(f"{spec.name} is lost, and has no delivery that late to rebuild it. Leave out --from.")
            migrate_relatives(txn, spec)
            reconnect_children(txn, migrate(txn, spec))
        record = replayed(txn, spec, other_members)
        is_partial = self._scope.is_for_late_files or self._scope.parameters_left(spec.name)
        txn.finish(record and replace(record, again=not (is_partial or self._scope.leaves_as_it_is(spec.name))))

    def _noted(self, result: TableResult) -> TableResult:
        if not (result.loads and (note := self._shortfall(self._loader.catalog.table(result.table)))):
            return result
        last = replace(result.loads[-1], notes=(*result.loads[-1].notes, note))
        return replace(result, loads=(*result.loads[:-1], last))

    def _shortfall(self, spec: TableSpec) -> str | None:
        """Words a note on what the reload could not do for the table, if there is anything."""
        if not writer_for(spec).keeps_history:
            return None
        if left := self._scope.parameters_left(spec.name):
            return f"It stays held until it is reloaded with {len(left):,} more of its --param values."
        if not (self._scope.replays(spec.name) or (spec.watermark and spec.load == "append")):
            which = "One of its sources" if spec.later_sources else "Its source"
            return f"{which} cannot show what it held earlier, so only its present content was loaded again."
        earlier = [load for load in self._ledger.history(spec.name).standing if load.at < self._reload.since]
        if spec.name in self._lost and earlier:
            return f"It was lost, and still lacks what came before --from: {len(earlier):,} of its deliveries."
        return None
