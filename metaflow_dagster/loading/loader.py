"""One table's step of one batch: lock, see what is pending, load it, and hold what cannot be loaded."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from datetime import datetime

from metaflow_dagster.errors import Held, MetaflowError, StillChanging
from metaflow_dagster.loading.deliveries.delivery import Delivery
from metaflow_dagster.loading.deliveries.lineage import Lineage
from metaflow_dagster.loading.deliveries.pending import Pending
from metaflow_dagster.loading.deliveries.sources import Sources
from metaflow_dagster.loading.deliveries.staging import Staging
from metaflow_dagster.loading.holds import Holds
from metaflow_dagster.loading.ledger.ledger import Ledger
from metaflow_dagster.loading.ledger.records import Load, Outcome, now
from metaflow_dagster.loading.load import Loading, new_record
from metaflow_dagster.loading.outputs import Outputs
from metaflow_dagster.loading.results import Counts, LoadResult, OnProgress, Progress, TableResult
from metaflow_dagster.loading.tables.work import Work, design_is_current, refuse_if_lost
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.path_patterns import PathPattern
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.warehouse.base import Warehouse

_ATTEMPTS = 3  # at files that keep changing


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
        self.outputs = Outputs(sources, drafting)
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
            self.ledger.refresh(names)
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
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                result = self._step(spec, loads)
            except StillChanging as error:
                self.sources.forget(spec)
                if attempt < _ATTEMPTS:
                    continue
                self.holds.fail(spec, error)
            except Held as error:
                self.holds.hold(spec, Delivery(spec.name), error)
            except MetaflowError as error:
                if self.drafting:  # the one transaction is spoilt
                    raise
                self.holds.fail(spec, error)
            break
        return self._described(spec, replace(result, loads=tuple(loads)))

    def _step(self, spec: TableSpec, loads: list[LoadResult]) -> TableResult:
        self.outputs.publish(self.ledger.warehouse, spec)
        if spec.name not in self.pending.redo.tables:
            refuse_if_lost(spec, self.ledger)
            if self.holds.keep_if_gone(spec):
                return TableResult(spec.name, pending=len(self.pending.of(spec)))
        pending = self.pending.of(spec)
        self._trust_signatures(spec)
        if (blocker := self.holds.blocker(spec)) and (pending or spec.source_table):
            return TableResult(spec.name, waits_for=blocker, pending=len(pending))
        due, _ = Staging(self.pending, self.lineage).due(spec, pending)
        for done, delivery in enumerate(due):
            if not self._attempt(spec, delivery, loads):
                return TableResult(spec.name, pending=len(pending) - done - 1)
        if len(due) == len(pending) or due:
            self.holds.release(spec, retried=bool(due))
        if not pending and not design_is_current(spec, self.catalog, self.ledger):
            self._alter(spec, loads)
        return TableResult(spec.name, pending=len(pending) - len(due))

    def _attempt(self, spec: TableSpec, delivery: Delivery, loads: list[LoadResult]) -> bool:
        accepted = self.holds.lifted(spec, delivery, self.accepting == spec.name, bool(self.pending.redo.tables))
        self.progress(Progress("working", spec.name, delivery.name))
        loading = None
        try:
            with self.ledger.transaction():
                work = Work(self.catalog, self.ledger, spec.name, self.pending.redo)
                if delivery.outdated and not delivery.obstacle and not keeps_each_date(spec):
                    self.pass_over(work, spec, delivery, "outdated")
                    return True

                def progress(rows: int) -> None:
                    self.progress(Progress("working", spec.name, delivery.name, rows))

                loading = Loading(work, spec, delivery, accepted, self.sources, self.outputs, progress)
                result = loading.run()
        except Held as error:
            self.holds.hold(spec, delivery, error, accepted, loading.record if loading else None)
            return False
        loads.append(result)
        if self.pending.redo.loads:
            done = [*delivery.corrects, *delivery.rereads, *_passed(self.ledger, spec, delivery)]
            self.pending.redo.loads.difference_update(load.id for load in done)
        self.outputs.publish(self.ledger.warehouse, spec)
        return True

    def pass_over(self, work: Work, spec: TableSpec, delivery: Delivery, outcome: Outcome) -> None:
        record = replace(new_record(work, spec, delivery), outcome=outcome, rows=self.ledger.history(spec.name).rows)
        record.files = {file.path: self.sources.mark(spec, file) for file in delivery.files}
        work.finish(record)

    def _alter(self, spec: TableSpec, loads: list[LoadResult]) -> None:
        """New metadata takes effect without waiting for a delivery."""
        with self.ledger.transaction():
            work = Work(self.catalog, self.ledger, spec.name, self.pending.redo)
            work.table(spec.name)
            work.finish()
        if work.ddl:
            stamp = work.stamp
            loads.append(
                LoadResult(stamp.load_id, spec.name, "new metadata", stamp.time, Counts(), ddl=tuple(work.ddl))
            )

    def _trust_signatures(self, spec: TableSpec) -> None:
        """Spares later runs from hashing files that were only touched, or were too young to trust."""
        history, amended = self.ledger.history(spec.name), {}
        for file in self.pending.touched.pop(spec.name, ()):
            load, mark = history.by_path[file.path], self.sources.mark(spec, file)
            if mark[1] and isinstance(load.files, dict):
                load.files[file.path], amended[load.id] = mark, load
        if amended:
            self.ledger.amend(spec.name, list(amended.values()))

    def _described(self, spec: TableSpec, result: TableResult) -> TableResult:
        history, hold = self.ledger.history(spec.name), None if result.waits_for else self.ledger.hold(spec.name)
        stored = None if spec.target or self.drafting else self.ledger.warehouse.describe(spec.name)
        return replace(
            result,
            hold=hold.shown() if hold and not hold.failed else None,
            failure=hold.reason if hold and hold.failed else None,
            stale=is_stale(spec, self.ledger),
            rows=history.rows,
            columns={column.name: str(column.type or "other") for column in stored or ()},
        )


def is_stale(spec: TableSpec, ledger: Ledger) -> bool:
    """A reload does not count as a delivery."""
    if spec.max_age is None:
        return False
    arrivals = [
        load.loaded_at for load in ledger.history(spec.name).settled if load.outcome == "loaded" and not load.again
    ]
    return not arrivals or now() - max(arrivals) > spec.max_age


def keeps_each_date(spec: TableSpec) -> bool:
    return spec.target is not None and PathPattern(spec.target.path).dated


def _passed(ledger: Ledger, spec: TableSpec, delivery: Delivery) -> list[Load]:
    """The earlier records of the delivery's files that had passed them over as outdated."""
    paths = {file.path for file in delivery.files}
    return [load for load in ledger.history(spec.name).settled if load.outcome == "outdated" and paths & {*load.files}]
