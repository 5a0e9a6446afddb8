"""One table's step of one batch: lock, see what is pending, load it, and hold what cannot be loaded."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field, replace
from datetime import datetime

from metaflow_dagster.errors import Held, MetaflowError, ShortOfMemory, StillChanging, Unavailable
from metaflow_dagster.ledger.ledger import Ledger
from metaflow_dagster.ledger.records import Counts, Load, Outcome
from metaflow_dagster.loading.holds import Holds, is_stale
from metaflow_dagster.loading.load import DeliveryLoad, new_record
from metaflow_dagster.loading.results import LoadResult, OnProgress, Progress, TableResult
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.relatives import Lineage
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.sources.base import Delivery
from metaflow_dagster.sources.connections import Connections
from metaflow_dagster.sources.registry import Sources
from metaflow_dagster.sources.staging import Staging
from metaflow_dagster.sources.targets import FileTargets, keeps_each_date
from metaflow_dagster.tables.erasures import with_erased_masked
from metaflow_dagster.tables.layout import design_is_current, refuse_if_lost
from metaflow_dagster.tables.migration import migrate, migrate_relatives
from metaflow_dagster.tables.transaction import LoadTransaction
from metaflow_dagster.warehouse.base import Warehouse

_ATTEMPTS = 3  # at files that keep changing, or with more memory


@dataclass(frozen=True)
class RunOptions:
    """How one command loads."""

    parameters: Mapping[str, str] = field(default_factory=dict)  # from --param
    progress: OnProgress = lambda _: None
    read_databases_after: datetime | None = None  # a database is due unless it was read since; with None, none is
    one_transaction: bool = False  # `plan` and `reload` make all their loads in one
    accepting: str | None = None  # the table whose held delivery is to pass its guard


class Loader:
    """Loads tables, one step at a time. The command line, `Home` and Dagster all go through `load`."""

    def __init__(self, catalog: Catalog, warehouse: Warehouse, connections: Connections, options: RunOptions) -> None:
        self.catalog, self.connections, self.options, self.progress = catalog, connections, options, options.progress
        self.ledger = Ledger(warehouse)
        self.lineage = Lineage(catalog)
        self.targets = FileTargets(catalog, connections, options.one_transaction)
        self.sources = Sources(catalog, self.ledger, connections, self.targets, options.read_databases_after)

    def on(self, warehouse: Warehouse) -> "Loader":
        """The same run, for another thread."""
        other = copy(self)
        other.ledger = self.ledger.on(warehouse)
        other.sources = replace(self.sources, ledger=other.ledger)
        return other

    @property
    def holds(self) -> Holds:
        return Holds(self.ledger, self.connections, self.lineage)

    @contextmanager
    def locked(self, tables: Collection[str]) -> Iterator[None]:
        """Locks all that loads of these tables may write, and reads what other runs did to them meanwhile."""
        names, first = sorted({name for table in tables for name in self.lineage.locks(table)}), min(tables, default="")
        if not self.options.one_transaction:
            self.ledger.create()
        with self.ledger.warehouse.locked(names, lambda text: self.progress(Progress("waiting", first, text))):
            changed = self.ledger.refresh({relative for name in names for relative in self.lineage.family(name)})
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
        return self._described(spec, replace(result, loads=tuple(loads)))

    def _step_with_retries(self, spec: TableSpec, loads: list[LoadResult], attempts: int = _ATTEMPTS) -> TableResult:
        try:
            return self._step(spec, loads)
        except (StillChanging, ShortOfMemory):
            self.connections.forget(spec)
            if (
                attempts == 1 or self.options.one_transaction
            ):  # within one transaction, the first try cannot be taken back
                raise
        except OSError as error:
            raise Unavailable(f"A work file for {spec.name} failed: {error}. Check space and permissions.") from error
        return self._step_with_retries(spec, loads, attempts - 1)

    def _step(self, spec: TableSpec, loads: list[LoadResult]) -> TableResult:
        self._publish([spec.name])
        if spec.name not in self.sources.reload.tables:
            refuse_if_lost(spec, self.ledger)
            if self.holds.keep_if_gone(spec) or self.holds.is_out_of_sight(spec):
                return TableResult(spec.name, pending=len(self.sources.pending(spec)))
        pending, sources = self.sources.pending(spec), self.catalog.sources(spec.name)
        self.sources.of(spec).record_findings()
        if (blocker := self.holds.blocker(spec)) and (pending or sources):
            return TableResult(spec.name, waits_for=blocker, pending=len(pending))
        self._publish(sources)
        return self._take(spec, pending, loads)

    def _publish(self, tables: Collection[str]) -> None:
        for name in tables:
            self.targets.publish(self.ledger.warehouse, self.catalog.table(name))

    def _take(self, spec: TableSpec, pending: list[Delivery], loads: list[LoadResult]) -> TableResult:
        """Loads the deliveries that are due, and tells how many are left, not counting one that is held."""
        due, first = Staging(self.sources, self.lineage).due(spec, pending)
        for done, delivery in enumerate(due, 1):
            if not self._attempt(spec, delivery, loads):
                return TableResult(spec.name, pending=len(pending) - done)
        if not pending and not design_is_current(spec, self.catalog, self.ledger):
            self._migrate_alone(spec, loads)
        (self.holds.queue if len(due) < len(pending) else self.holds.release)(spec)
        left = len(pending) - len(due)
        return TableResult(spec.name, pending=left, pending_until=first if left else None)

    def _attempt(self, spec: TableSpec, delivery: Delivery, loads: list[LoadResult]) -> bool:
        accepted = self.holds.lifted(
            spec, delivery, self.options.accepting == spec.name, bool(self.sources.reload.tables)
        )
        self.progress(Progress("working", spec.name, delivery.name))
        if delivery.outdated and not delivery.obstacle and not keeps_each_date(spec):
            self.pass_over(spec, delivery, "outdated")
            return True
        if not (result := self._load_or_hold(spec, delivery, accepted)):
            return False
        loads.append(result)
        if self.sources.reload.loads:
            done = [*delivery.corrects, *delivery.rereads, *_passed(self.ledger, spec, delivery)]
            self.sources.reload.loads.difference_update(load.id for load in done)
        self._publish([spec.name])
        return True

    def _load_or_hold(self, spec: TableSpec, delivery: Delivery, accepted: set[str]) -> LoadResult | None:
        def progress(rows: int) -> None:
            self.progress(Progress("working", spec.name, delivery.name, rows))

        history, loading = self.ledger.history(spec.name), None
        masked = with_erased_masked(spec, history)
        # Within one transaction a held delivery's writes would stay, and what was stopped before may well be again.
        write_before_validation = not (self.options.one_transaction or self.ledger.hold(spec.name))
        try:
            with self.ledger.transaction():
                txn = self.transaction_for(spec)
                loading = DeliveryLoad(txn, masked, delivery, accepted, self.sources, progress, write_before_validation)
                result = loading.run()
                self.holds.end(spec, delivery)
        except Held as error:
            self.holds.hold(spec, delivery, error, accepted, loading.record if loading else None)
            return None
        return result

    def transaction_for(self, spec: TableSpec) -> LoadTransaction:
        return LoadTransaction(self.catalog, self.ledger, spec.name, self.sources.reload)

    def pass_over(self, spec: TableSpec, delivery: Delivery, outcome: Outcome) -> None:
        """Records a delivery as dealt with, without loading it."""
        with self.ledger.transaction():
            txn, rows = self.transaction_for(spec), self.ledger.history(spec.name).rows
            files = {file.path: self.connections.mark(spec, file) for file in delivery.files}
            txn.finish(replace(new_record(txn, spec, delivery), outcome=outcome, rows=rows, files=dict(files)))
            self.holds.end(spec, delivery)

    def _migrate_alone(self, spec: TableSpec, loads: list[LoadResult]) -> None:
        """Applies new seeds without waiting for a delivery."""
        with self.ledger.transaction():
            txn = self.transaction_for(spec)
            migrate_relatives(txn, spec)
            migrate(txn, spec)
            txn.finish()
        if ddl := tuple(txn.ddl):
            loads.append(LoadResult(txn.stamp.load_id, spec.name, "new metadata", txn.stamp.time, Counts(), ddl=ddl))

    def _described(self, spec: TableSpec, result: TableResult) -> TableResult:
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


def _passed(ledger: Ledger, spec: TableSpec, delivery: Delivery) -> list[Load]:
    """The earlier records of the delivery's files that had passed them over as outdated."""
    paths = {file.path for file in delivery.files}
    return [load for load in ledger.history(spec.name).settled if load.outcome == "outdated" and paths & {*load.files}]
