"""One table's step of one batch: lock, see what is pending, load it, and hold what cannot be loaded."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from datetime import datetime

from metaflow_dagster.errors import Held, MetaflowError, ShortOfMemory, StillChanging, Unavailable
from metaflow_dagster.loading.deliveries.delivery import Delivery
from metaflow_dagster.loading.deliveries.lineage import Lineage
from metaflow_dagster.loading.deliveries.pending import Pending
from metaflow_dagster.loading.deliveries.sources import Sources
from metaflow_dagster.loading.deliveries.staging import Staging
from metaflow_dagster.loading.holds import Holds
from metaflow_dagster.loading.ledger.ledger import Ledger
from metaflow_dagster.loading.ledger.records import Load, Outcome
from metaflow_dagster.loading.ledger.retention import prune
from metaflow_dagster.loading.load import Loading, new_record
from metaflow_dagster.loading.outputs import Outputs
from metaflow_dagster.loading.results import Counts, LoadResult, OnProgress, Progress, TableResult
from metaflow_dagster.loading.signatures import trust_signatures
from metaflow_dagster.loading.staleness import is_stale
from metaflow_dagster.loading.tables.standing import design_is_current, refuse_if_lost
from metaflow_dagster.loading.tables.work import Work
from metaflow_dagster.loading.writing.erasures import with_erased_masked
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.path_patterns import PathPattern
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.warehouse.base import Warehouse

_ATTEMPTS = 3  # at files that keep changing, or with more memory


class Loader:
    def __init__(
        self,
        catalog: Catalog,
        warehouse: Warehouse,
        sources: Sources,
        progress: OnProgress | None = None,
        read_databases_after: datetime | None = None,
        drafting: bool = False,
    ) -> None:
        self.catalog, self.sources, self.progress = catalog, sources, progress or (lambda _: None)
        self.ledger = Ledger(warehouse)
        self.lineage = Lineage(catalog)
        self.outputs = Outputs(catalog, sources, drafting)
        self.pending = Pending(catalog, self.ledger, sources, read_databases_after)
        self.drafting = drafting
        self.accepting: str | None = None  # the table whose held delivery is to pass its guard

    def on(self, warehouse: Warehouse) -> "Loader":
        """The same run, for another thread."""
        other = copy(self)
        other.ledger, other.pending = self.ledger.on(warehouse), copy(self.pending)
        other.pending.ledger = other.ledger
        return other

    @property
    def holds(self) -> Holds:
        return Holds(self.ledger, self.sources, self.lineage)

    @contextmanager
    def locked(self, tables: Collection[str]) -> Iterator[None]:
        names, first = sorted({name for table in tables for name in self.lineage.locks(table)}), min(tables, default="")
        if not self.drafting:
            self.ledger.create()
        with self.ledger.warehouse.locked(names, lambda text: self.progress(Progress("waiting", first, text))):
            changed = self.ledger.refresh({relative for name in names for relative in self.lineage.family(name)})
            for name in set(changed) & set(names):  # another run may have loaded files that this one has not listed
                self.sources.forget(self.catalog.table(name))
            if self.drafting and self.ledger.exists:  # before the one transaction begins
                self._publish(names)
            yield

    def load(self, table: str) -> TableResult:
        spec = self.catalog.table(table)
        with self.locked([spec.name]):
            result = self.step(spec)
        self.progress(Progress("finished", spec.name))
        return result

    def step(self, spec: TableSpec) -> TableResult:
        """The caller holds the locks."""
        loads: list[LoadResult] = []
        result = TableResult(spec.name)
        try:
            result = self._persisting(spec, loads)
        except Held as error:
            self.holds.hold(spec, Delivery(spec.name), error)
        except MetaflowError as error:
            if self.drafting and not isinstance(error, StillChanging):  # the one transaction is spoilt
                raise
            self.holds.fail(spec, error)
        return self._described(spec, replace(result, loads=tuple(loads)))

    def _persisting(self, spec: TableSpec, loads: list[LoadResult], attempts: int = _ATTEMPTS) -> TableResult:
        try:
            return self._step(spec, loads)
        except (StillChanging, ShortOfMemory):
            self.sources.forget(spec)
            if attempts == 1 or self.drafting:  # within one transaction, the first try cannot be taken back
                raise
        except OSError as error:
            raise Unavailable(f"A work file for {spec.name} failed: {error}. Check space and permissions.") from error
        return self._persisting(spec, loads, attempts - 1)

    def _step(self, spec: TableSpec, loads: list[LoadResult]) -> TableResult:
        self._publish([spec.name])
        if spec.name not in self.pending.redo.tables:
            refuse_if_lost(spec, self.ledger)
            if self.holds.keep_if_gone(spec) or self.holds.is_out_of_sight(spec):
                return TableResult(spec.name, pending=len(self.pending.of(spec)))
        pending, sources = self.pending.of(spec), self.catalog.sources(spec.name)
        trust_signatures(self.ledger, self.sources, spec, self.pending.touched.pop(spec.name, ()))
        if (blocker := self.holds.blocker(spec)) and (pending or sources):
            return TableResult(spec.name, waits_for=blocker, pending=len(pending))
        self._publish(sources)
        return self._take(spec, pending, loads)

    def _publish(self, tables: Collection[str]) -> None:
        for name in tables:
            self.outputs.publish(self.ledger.warehouse, self.catalog.table(name))

    def _take(self, spec: TableSpec, pending: list[Delivery], loads: list[LoadResult]) -> TableResult:
        """Tells how many deliveries are left, not counting one that is held."""
        due, first = Staging(self.pending, self.lineage).due(spec, pending)
        for done, delivery in enumerate(due, 1):
            if not self._attempt(spec, delivery, loads):
                return TableResult(spec.name, pending=len(pending) - done)
        if not pending and not design_is_current(spec, self.catalog, self.ledger):
            self._alter(spec, loads)
        (self.holds.queue if len(due) < len(pending) else self.holds.release)(spec)
        left = len(pending) - len(due)
        return TableResult(spec.name, pending=left, pending_until=first if left else None)

    def _attempt(self, spec: TableSpec, delivery: Delivery, loads: list[LoadResult]) -> bool:
        accepted = self.holds.lifted(spec, delivery, self.accepting == spec.name, bool(self.pending.redo.tables))
        self.progress(Progress("working", spec.name, delivery.name))
        if delivery.outdated and not delivery.obstacle and not keeps_each_date(spec):
            self.pass_over(spec, delivery, "outdated")
            return True
        if not (result := self._load_or_hold(spec, delivery, accepted)):
            return False
        loads.append(result)
        if self.pending.redo.loads:
            done = [*delivery.corrects, *delivery.rereads, *_passed(self.ledger, spec, delivery)]
            self.pending.redo.loads.difference_update(load.id for load in done)
        self._publish([spec.name])
        return True

    def _load_or_hold(self, spec: TableSpec, delivery: Delivery, accepted: set[str]) -> LoadResult | None:
        def progress(rows: int) -> None:
            self.progress(Progress("working", spec.name, delivery.name, rows))

        history, loading = self.ledger.history(spec.name), None
        floor, masked = history.undo_floor, with_erased_masked(spec, history)
        # Within one transaction a held delivery's writes would stay, and what was stopped before may well be again.
        hurries = not (self.drafting or self.ledger.hold(spec.name))
        try:
            with self.ledger.transaction():
                work = self._work(spec)
                loading = Loading(work, masked, delivery, accepted, self.sources, self.outputs, progress, hurries)
                result = loading.run()
                prune(self.ledger, spec, floor)
                self.holds.settle(spec, delivery)
        except Held as error:
            self.holds.hold(spec, delivery, error, accepted, loading.record if loading else None)
            return None
        return result

    def _work(self, spec: TableSpec) -> Work:
        return Work(self.catalog, self.ledger, spec.name, self.pending.redo)

    def pass_over(self, spec: TableSpec, delivery: Delivery, outcome: Outcome) -> None:
        with self.ledger.transaction():
            work, rows = self._work(spec), self.ledger.history(spec.name).rows
            files = {file.path: self.sources.mark(spec, file) for file in delivery.files}
            work.finish(replace(new_record(work, spec, delivery), outcome=outcome, rows=rows, files=dict(files)))
            self.holds.settle(spec, delivery)

    def _alter(self, spec: TableSpec, loads: list[LoadResult]) -> None:
        """New metadata takes effect without waiting for a delivery."""
        with self.ledger.transaction():
            work = self._work(spec)
            work.table(spec.name)
            work.finish()
        if ddl := tuple(work.ddl):
            loads.append(LoadResult(work.stamp.load_id, spec.name, "new metadata", work.stamp.time, Counts(), ddl=ddl))

    def _described(self, spec: TableSpec, result: TableResult) -> TableResult:
        hold = None if result.waits_for else self.holds.standing(spec.name)
        stored = None if spec.target or self.drafting else self.ledger.warehouse.describe(spec.name)
        return replace(
            result,
            hold=hold.shown() if hold and not hold.failed else None,
            failure=hold.reason if hold and hold.failed else None,
            stale=is_stale(spec, self.ledger),
            rows=self.ledger.history(spec.name).rows,
            columns={column.name: str(column.type or "other") for column in stored or ()},
        )


def keeps_each_date(spec: TableSpec) -> bool:
    return spec.target is not None and PathPattern(spec.target.path).dated


def _passed(ledger: Ledger, spec: TableSpec, delivery: Delivery) -> list[Load]:
    """The earlier records of the delivery's files that had passed them over as outdated."""
    paths = {file.path for file in delivery.files}
    return [load for load in ledger.history(spec.name).settled if load.outcome == "outdated" and paths & {*load.files}]
