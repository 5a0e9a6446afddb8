"""One table's step of one batch: lock, see what is pending, load it, and hold what cannot be loaded."""

import traceback
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from pathlib import Path
from threading import Lock

import polars as pl

from metaflow_dagster.errors import Held, MetaflowError, ShortOfMemory, StillChanging, Unavailable, command
from metaflow_dagster.ledger.ledger import Ledger
from metaflow_dagster.ledger.records import Counts, Load, Outcome, now
from metaflow_dagster.loading.combined_writer import CombinedWriter
from metaflow_dagster.loading.combining import Backfill, ReloadWriters
from metaflow_dagster.loading.holds import Holds, is_stale
from metaflow_dagster.loading.load import DeliveryLoad, new_record
from metaflow_dagster.loading.results import LoadResult, OnProgress, Progress, TableResult
from metaflow_dagster.loading.writer import DELETES_GUARD
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.relatives import Lineage
from metaflow_dagster.metadata.secrets import redact
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.sources.base import Delivery
from metaflow_dagster.sources.connections import Connections
from metaflow_dagster.sources.registry import Sources
from metaflow_dagster.sources.several import at_one_moment
from metaflow_dagster.sources.slots import release_slot
from metaflow_dagster.sources.staging import Staging
from metaflow_dagster.sources.targets import FileTargets, keeps_each_date
from metaflow_dagster.tables.assessment import assess
from metaflow_dagster.tables.definition import Definitions
from metaflow_dagster.tables.erasures import with_erased_masked
from metaflow_dagster.tables.layout import is_lost, refuse_if_lost
from metaflow_dagster.tables.migration import migrate, needs_migration
from metaflow_dagster.tables.renaming import follow_respelling, hold_if_misspelt, rename_table
from metaflow_dagster.tables.transaction import LoadTransaction
from metaflow_dagster.warehouse.base import Warehouse
from metaflow_dagster.warehouse.schema_changes import DefineView
from metaflow_dagster.warehouse.seed_queries import native_sql

_NEW_SEEDS = "new metadata"  # in place of a delivery's name
_ATTEMPTS = 3  # at files that keep changing, or with more memory
_VIEW_LOCK = Lock()  # a view's tables may load at the same time


@dataclass(frozen=True)
class RunOptions:
    """How one command loads."""

    parameters: Mapping[str, str] = field(default_factory=dict)  # from --param
    progress: OnProgress = lambda _: None
    read_databases_after: datetime | None = None  # a database is due unless it was read since; with None, none is
    one_transaction: bool = False  # `plan` and `reload` make all their loads in one
    accepting: str | None = None  # the table whose held delivery is to pass its guard
    run_id: str = ""  # Dagster's, for the ledger; by default a new one


class Loader:
    """Loads tables, one step at a time. The command line, `Home` and Dagster all go through `load`."""

    def __init__(self, catalog: Catalog, warehouse: Warehouse, connections: Connections, options: RunOptions) -> None:
        self.catalog, self.connections, self.options, self.progress = catalog, connections, options, options.progress
        self.ledger = Ledger(warehouse, options.run_id)
        self.lineage = Lineage(catalog, self.definitions.is_versioned)
        self.targets = FileTargets(catalog, connections, options.one_transaction)
        self.sources = Sources(catalog, self.ledger, connections, self.targets, options.read_databases_after)
        self._reload_writers = ReloadWriters()

    def on(self, warehouse: Warehouse) -> "Loader":
        """The same run, for another thread."""
        other = copy(self)
        other.ledger = self.ledger.on(warehouse)
        other.sources = replace(self.sources, ledger=other.ledger)
        return other

    def limited_to(self, tables: Collection[str]) -> "Loader":
        """The same run, in which these tables neither wait for any other nor make one wait."""
        other = copy(self)
        other.lineage = Lineage(self.catalog, self.definitions.is_versioned, only=tables)
        return other

    @property
    def definitions(self) -> Definitions:
        return Definitions(self.catalog, self.ledger.history)

    @property
    def holds(self) -> Holds:
        return Holds(self.ledger, self.connections, self.lineage)

    @contextmanager
    def locked(self, tables: Collection[str]) -> Iterator[None]:
        """Locks all that loads of these tables may write, and reads what other runs did to them meanwhile."""
        names, first = sorted({name for table in tables for name in self.lineage.locks(table)}), min(tables, default="")
        if not self.options.one_transaction:
            self.ledger.create()
        formerly = [former for name in names if (former := self.catalog.table(name).renamed_from)]
        with self.ledger.warehouse.locked(
            names + formerly, lambda text: self.progress(Progress("waiting", first, text))
        ):
            changed = self.ledger.refresh(
                {relative for name in names for relative in self.lineage.family(name)}.union(formerly)
            )
            for name in set(changed) & set(names):  # another run may have loaded files that this one has not listed
                self.connections.forget(self.catalog.table(name))
            if self.options.one_transaction and self.ledger.exists:  # before the one transaction begins
                self._publish(names)
            yield

    def load(self, table: str) -> TableResult:
        """Takes the locks, and makes one step."""
        spec = self.catalog.table(table)
        with self.locked([spec.name]):
            result = self.step(spec)
        self.progress(Progress("finished", spec.name))
        return result

    def step(self, spec: TableSpec) -> TableResult:
        """Loads what is due for the table, and records a hold or a failure. The caller holds the locks."""
        loads: list[LoadResult] = []
        result = TableResult(spec.name)
        try:
            result = self._step_with_retries(spec, loads)
        except Held as error:
            self.holds.hold(spec, Delivery(spec.name), error)
        except MetaflowError as error:
            if self.options.one_transaction and not isinstance(error, StillChanging):  # the one transaction is spoilt
                raise
            self.holds.fail(spec, error)
        except (Exception, pl.exceptions.PanicException) as error:
            if self.options.one_transaction:
                raise
            self.holds.fail(spec, self._unexpected(spec, error))
        return self._with_views(self._described(spec, replace(result, loads=tuple(loads))))

    def _with_views(self, result: TableResult) -> TableResult:
        """Defines the views that read the table, and adds any failure to its result.

        A view that cannot be made fails the run, but makes no table wait.
        """
        try:
            _define_views(self.catalog, self.ledger.warehouse, result.table)
        except MetaflowError as error:
            if self.options.one_transaction:
                raise
            return replace(result, failure=str(error)) if result.ok else result
        return result

    def _unexpected(self, spec: TableSpec, error: BaseException) -> Unavailable:
        """Describes a fault of the program's own. A library's message may quote a secret, or a sensitive value."""
        *_, place = (
            frame for frame in traceback.extract_tb(error.__traceback__) if "metaflow_dagster" in frame.filename
        )
        hidden = any(
            column.sensitive for table in self.catalog.tables.values() for column in (*table.columns, *table.rules)
        )
        detail = "" if hidden else f": {redact(str(error), self.catalog.settings)}"
        return Unavailable(
            f"Unexpected {type(error).__name__} at {Path(place.filename).name}:{place.lineno}{detail}\n"
            f"That load changed nothing. `{command('--debug', 'plan', spec.name)}` shows more; please report it."
        )

    def _step_with_retries(self, spec: TableSpec, loads: list[LoadResult], attempts: int = _ATTEMPTS) -> TableResult:
        """Makes the step, and tries again if a file changed while it was read or memory ran short."""
        try:
            return self._step(spec, loads)
        except (StillChanging, ShortOfMemory):
            self.connections.forget(spec)
            if attempts == 1 or self.options.one_transaction:  # there, the first try cannot be taken back
                raise
        except OSError as error:
            raise Unavailable(f"A work file for {spec.name} failed: {error}. Check space and permissions.") from error
        return self._step_with_retries(spec, loads, attempts - 1)

    def _step(self, spec: TableSpec, loads: list[LoadResult]) -> TableResult:
        """Renames and migrates the table, and then loads its due deliveries unless it has to wait for another."""
        self.rename_tables([spec.name], loads)
        self._publish([spec.name])
        self._leave_slot(spec, loads)
        reloading = spec.name in self.sources.reload.tables
        if not reloading:
            refuse_if_lost(spec, self.ledger)
        if blocker := self._migrate(spec, loads, reloading):
            return TableResult(spec.name, waits_for=blocker, pending=len(self.sources.pending(spec)))
        if not reloading and (self.holds.keep_if_gone(spec) or self.holds.parameters_hide_held_file(spec)):
            return TableResult(spec.name, pending=len(self.sources.pending(spec)))
        pending, sources = self.sources.pending(spec), self.catalog.sources(spec.name)
        self.sources.of(spec).record_findings()
        if (blocker := self.holds.blocker(spec)) and (pending or sources):
            return TableResult(spec.name, waits_for=blocker, pending=len(pending))
        self._publish(sources)
        return self._load_due(spec, pending, loads)

    def _leave_slot(self, spec: TableSpec, loads: list[LoadResult]) -> None:
        """Gives up the replication slot of a table that no longer has changes=log."""
        if spec.changes or self.options.one_transaction or not self.ledger.history(spec.name).log:
            return
        note = release_slot(self.catalog, self.ledger, self.connections, spec.name)
        with self.ledger.transaction():
            txn = self.transaction_for(spec)
            txn.finish(replace(txn.event(spec.name, "altered"), log={}))
        if note:
            loads.append(LoadResult(txn.stamp.load_id, spec.name, _NEW_SEEDS, txn.stamp.time, Counts(), notes=(note,)))

    def _publish(self, tables: Collection[str]) -> None:
        """Gives the committed files of these tables' file targets their final names."""
        for name in tables:
            self.targets.publish(self.ledger.warehouse, self.catalog.table(name))

    def _load_due(self, spec: TableSpec, pending: list[Delivery], loads: list[LoadResult]) -> TableResult:
        """Loads the deliveries that are due, and tells how many are left, not counting one that is held."""
        due, first = Staging(self.sources, self.lineage).due(spec, pending)
        attempt = partial(self._attempt, spec, is_last=False)  # only checks ask, and none run on a combined merge
        done = self._reload_writers.load(spec, self.sources, attempt, due, loads)
        if done is None:
            done = self._load_in_turn(spec, due, len(pending), loads, Backfill(spec, self.sources, attempt))
        if done < len(due):
            return TableResult(spec.name, pending=len(pending) - done - 1)
        (self.holds.queue if len(due) < len(pending) else self.holds.release)(spec)
        left = len(pending) - len(due)
        return TableResult(spec.name, pending=left, pending_until=first if left else None)

    def _load_in_turn(
        self, spec: TableSpec, due: list[Delivery], pending: int, loads: list[LoadResult], backfill: Backfill
    ) -> int:
        """Loads the deliveries up to one that is held, and counts them."""
        first_record, done = len(self.ledger.history(spec.name).records), 0
        while done < len(due):
            if not self.options.one_transaction and (taken := backfill.load(due[done:], loads)):
                done += taken
                continue
            delivery = due[done]
            if spec.later_sources:
                delivery = at_one_moment(delivery, self.ledger.history(spec.name).records[first_record:])
            if not self._attempt_all_parts(spec, delivery, loads, is_last=done + 1 == pending):
                break
            done += 1
        return done

    def _attempt_all_parts(self, spec: TableSpec, delivery: Delivery, loads: list[LoadResult], is_last: bool) -> bool:
        """Loads a delivery and any further parts of it, as a log's backlog has. False if one is held."""
        while self._attempt(spec, delivery, loads, None, is_last):
            if not self.sources.of(spec).has_more:
                return True
            delivery = replace(delivery, rereads=())
        return False

    def _attempt(
        self,
        spec: TableSpec,
        delivery: Delivery,
        loads: list[LoadResult],
        combined: CombinedWriter | None,
        is_last: bool,
    ) -> bool:
        """Loads one delivery, or passes it over if it is outdated, and adds its result to `loads`. False if held."""
        accepted = self.holds.accepted_guards(
            spec, delivery, self.options.accepting == spec.name, bool(self.sources.reload.tables)
        )
        if spec.name in self.sources.reload.rekeyed:
            accepted.add(DELETES_GUARD)  # the members that the earlier seeds made are meant to go
        self.progress(Progress("working", spec.name, delivery.name))
        if delivery.outdated and not delivery.obstacle and not keeps_each_date(spec):
            self.pass_over(spec, delivery, "outdated")
            if delivery.note:
                last = self.ledger.history(spec.name).records[-1]
                loads.append(LoadResult(last.id, spec.name, last.delivery, last.at, Counts(), notes=(delivery.note,)))
            return True
        if not (result := self._load_or_hold(spec, delivery, accepted, is_last, combined)):
            return False
        loads.append(result)
        if self.sources.reload.loads:
            done = [*delivery.corrects, *delivery.rereads, *_outdated_records(self.ledger, spec, delivery)]
            self.sources.reload.loads.difference_update(load.id for load in done)
        self._publish([spec.name])
        return True

    def _load_or_hold(
        self, spec: TableSpec, delivery: Delivery, accepted: set[str], is_last: bool, combined: CombinedWriter | None
    ) -> LoadResult | None:
        """Loads one delivery in a transaction. If it is held, rolls back, records the hold and gives None."""

        def progress(rows: int) -> None:
            self.progress(Progress("working", spec.name, delivery.name, rows))

        history, loading = self.ledger.history(spec.name), None
        masked = with_erased_masked(spec, history)
        # Within one transaction a held delivery's writes would stay, and what was stopped before may well be again.
        write_before_validation = not (self.options.one_transaction or self.ledger.hold(spec.name))
        try:
            if not self.options.one_transaction:
                self.sources.of(spec).prepare(accepted)
            with self.ledger.transaction():
                txn = self.transaction_for(spec)
                loading = DeliveryLoad(
                    txn, masked, delivery, accepted, self.sources, progress, write_before_validation, is_last, combined
                )
                result = loading.run()
                self.holds.end(spec, delivery)
        except Held as error:
            self.holds.hold(spec, delivery, error, accepted, loading.record if loading else None)
            return None
        return result

    def transaction_for(self, spec: TableSpec) -> LoadTransaction:
        """Starts a load of the table. The caller opens the warehouse's transaction."""
        return LoadTransaction(self.catalog, self.ledger, spec.name, self.sources.reload)

    def pass_over(self, spec: TableSpec, delivery: Delivery, outcome: Outcome) -> None:
        """Records a delivery as dealt with, without loading it."""
        with self.ledger.transaction():
            txn, rows = self.transaction_for(spec), self.ledger.history(spec.name).rows
            files = {
                file.path: self.connections.mark(spec.for_source(delivery.source), file) for file in delivery.files
            }
            txn.finish(replace(new_record(txn, spec, delivery), outcome=outcome, rows=rows, files=dict(files)))
            self.holds.end(spec, delivery)

    def rename_tables(self, tables: Collection[str], loads: list[LoadResult] | None = None) -> None:
        """Makes the renamings that the seeds ask for, among these tables and all that is locked with them."""
        for name in sorted({name for table in tables for name in self.lineage.locks(table)}):
            spec = self.catalog.table(name)
            follow_respelling(self.ledger, spec, self.catalog.sources(name))
            if former := self.definitions.former_name(name):
                with self.ledger.transaction():
                    ddl = rename_table(self.ledger, former, spec)
                if loads is not None and name in tables:
                    last = self.ledger.history(name).records[-1]
                    loads.append(LoadResult(last.id, name, _NEW_SEEDS, now(), Counts(), ddl=tuple(ddl)))
            elif name in tables:
                hold_if_misspelt(self.ledger, spec, self.catalog.tables)

    def _migrate(self, spec: TableSpec, loads: list[LoadResult], reloading: bool) -> str | None:
        """Applies new seeds to a stored table, without waiting for a delivery. Gives the table that it waits for."""
        assessment = assess(self.definitions, spec.name)
        due = needs_migration(self.definitions, assessment)
        if (due or assessment.breaking) and (blocker := self.holds.blocker(spec)):
            return blocker
        assessment.require_loadable(reloading)
        if due and not is_lost(spec, self.ledger):
            loads += self._apply_seeds(spec)
        if self.definitions.is_versioned(spec.name):
            self.migrate_children(spec)
        return None

    def migrate_children(self, spec: TableSpec) -> None:
        """Migrates the tables whose references a write to this one corrects. One that is held catches up later."""
        for child in map(self.catalog.table, self.catalog.children(spec.name)):
            assessment = assess(self.definitions, child.name)
            if child.active and assessment.needs_migration and not (assessment.breaking or assessment.unapplied):
                with suppress(Held):
                    self._apply_seeds(child)

    def _apply_seeds(self, spec: TableSpec) -> list[LoadResult]:
        """Migrates the table to today's seeds in a transaction of its own. Gives a result if anything changed."""
        with self.ledger.transaction():
            txn = self.transaction_for(spec)
            if spec.target:
                txn.finish(txn.defined(txn.event(spec.name, "altered")))
                return []
            counts = Counts(corrected=migrate(txn, spec).moved_references)
            txn.finish()
        result = LoadResult(txn.stamp.load_id, spec.name, _NEW_SEEDS, txn.stamp.time, counts, ddl=tuple(txn.ddl))
        return [result] if result.ddl or counts.corrected else []

    def _described(self, spec: TableSpec, result: TableResult) -> TableResult:
        """Completes a step's result with the table's present hold, row count and columns."""
        hold = None if result.waits_for else self.holds.standing(spec.name)
        stored = None if spec.target or self.options.one_transaction else self.ledger.warehouse.describe(spec.name)
        return replace(
            result,
            hold=hold.shown() if hold and not hold.failed else None,
            failure=hold.reason if hold and hold.failed else None,
            stale=is_stale(spec, self.ledger),
            rows=self.ledger.history(spec.name).rows,
            columns={column.name: str(column.type or "other") for column in stored or ()},
        )


def _outdated_records(ledger: Ledger, spec: TableSpec, delivery: Delivery) -> list[Load]:
    """The earlier records of the delivery's files that had passed them over as outdated."""
    paths = {file.path for file in delivery.files}
    return [load for load in ledger.history(spec.name).settled if load.outcome == "outdated" and paths & {*load.files}]


def _define_views(catalog: Catalog, warehouse: Warehouse, table: str) -> None:
    """Creates or updates each view that reads the table, once all its tables exist."""
    for view in catalog.views_of(table):
        if all(warehouse.describe(name) is not None for name in view.reads):
            try:
                with _VIEW_LOCK, warehouse.locked([view.name], lambda _: None):
                    warehouse.alter(DefineView(view.name, native_sql(warehouse, catalog.settings, view.sql)))
            except MetaflowError as error:
                raise Unavailable(f"{view.place}: the view {view.name} cannot be made. {error}") from None
