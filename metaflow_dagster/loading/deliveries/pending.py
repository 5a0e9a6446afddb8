"""Each table's pending deliveries, whatever its kind of source."""

from collections.abc import Collection
from dataclasses import replace
from datetime import datetime

from metaflow_dagster.datasets.stores.base import SourceFile
from metaflow_dagster.errors import Held
from metaflow_dagster.loading.deliveries.delivery import Delivery
from metaflow_dagster.loading.deliveries.files import PendingFiles
from metaflow_dagster.loading.deliveries.lineage import reach
from metaflow_dagster.loading.deliveries.redo import Redo
from metaflow_dagster.loading.deliveries.sources import Sources
from metaflow_dagster.loading.deliveries.upstream import has_had, pending_content, pending_loads, takes_each_load
from metaflow_dagster.loading.ledger.ledger import Ledger
from metaflow_dagster.loading.ledger.records import Load
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.specs import TableSpec


class Pending:
    def __init__(self, catalog: Catalog, ledger: Ledger, sources: Sources, read_after: datetime | None) -> None:
        self.catalog, self.ledger, self.sources = catalog, ledger, sources
        self.read_after = read_after
        self.redo = Redo()
        self.touched: dict[str, list[SourceFile]] = {}
        self._files: dict[str, tuple[object, list[Delivery]]] = {}

    @property
    def _redo(self) -> Collection[int]:
        return self.redo.loads

    def of(self, spec: TableSpec) -> list[Delivery]:
        if self.catalog.sources(spec.name):
            return self._of_tables(spec)
        assert spec.dataset
        return self._of_files(spec) if spec.dataset.holds_files else self._of_database(spec)

    def is_behind(self, spec: TableSpec, source: str) -> bool:
        """Whether the table has yet to take something from this one of its sources."""
        if self.redo.tables or takes_each_load(spec, self.catalog.table(source)):
            return bool(self._of_tables(spec))
        version = next((load.id for load in reversed(self.loads_so_far(source)) if load.changed), 0)
        return bool(version) and not has_had(self.ledger.history(spec.name), {source: version}, self._redo)

    def loads_so_far(self, table: str) -> list[Load]:
        loads = self.ledger.history(table).standing
        return [load for load in loads if load.id not in self._redo] if self._redo else loads

    def _of_tables(self, spec: TableSpec) -> list[Delivery]:
        own, names = self.ledger.history(spec.name), self.catalog.sources(spec.name)
        histories = {name: self.ledger.history(name) for name in names}
        if takes_each_load(spec, self.catalog.table(names[0])):
            deliveries = pending_loads(names[0], histories[names[0]], own, self._redo)
            return [delivery for delivery in deliveries if delivery.upstream[names[0]] not in self._redo]
        deliveries = pending_content({name: self.loads_so_far(name) for name in names}, histories, own, self._redo)
        return self._content_to_redo(spec, deliveries) if self.redo.tables else deliveries

    def _content_to_redo(self, spec: TableSpec, deliveries: list[Delivery]) -> list[Delivery]:
        if spec.name not in self.redo.last_only:
            since = self.redo.since or datetime.min
            return [d for d in deliveries if (d.date >= since if d.date else d.corrects)]
        if any(self._left(name) for name in reach([spec.name], self.catalog.sources)[1:]):
            return []
        return [d if d.date else replace(d, corrects=self._left(spec.name)) for d in deliveries]

    def _left(self, table: str) -> tuple[Load, ...]:
        return tuple(load for load in self.ledger.history(table).standing if load.id in self._redo)

    def _of_database(self, spec: TableSpec) -> list[Delivery]:
        assert spec.dataset
        history, hold = self.ledger.history(spec.name), self.ledger.hold(spec.name)
        name = f"{spec.dataset.connection.name} ({spec.dataset.name})"
        if self.redo.tables:  # a database has only its present rows, which are news to all but `append`
            left = self._left(spec.name)
            return [Delivery(name, corrects=left if spec.load == "append" else (), rereads=left)] if left else []
        reads = [load.loaded_at for load in history.settled[-1:]] + ([hold.tried_at] if hold else [])
        due = self.read_after and spec.dataset.connection.active and all(read < self.read_after for read in reads)
        return [Delivery(name)] if due else []

    def _of_files(self, spec: TableSpec) -> list[Delivery]:
        assert spec.dataset
        if not spec.dataset.connection.active:
            return []
        history, files = self.ledger.history(spec.name), self.sources.files(spec)
        state = len(history.records), id(files), len(self._redo)
        if spec.name not in self._files or self._files[spec.name][0] != state:
            pending = PendingFiles(spec, history, files, lambda file: self.sources.digest(spec, file), self._redo)
            self._files[spec.name] = state, [self._checked(spec, delivery) for delivery in pending.deliveries()]
            self.touched[spec.name] = pending.touched
        return self._only_redone(spec, self._files[spec.name][1])

    def _only_redone(self, spec: TableSpec, deliveries: list[Delivery]) -> list[Delivery]:
        """A reload takes no new file, but for those that are older than what it loads again."""
        if not self.redo.tables:
            return deliveries
        history = self.ledger.history(spec.name)
        until = max((load.at for load in history.standing if load.dated and load.id in self._redo), default=None)

        def is_due(delivery: Delivery) -> bool:
            again = (history.by_path.get(file.path) for file in delivery.files)
            late = until and delivery.date and delivery.date <= until and not delivery.outdated
            return bool(late) or any(load and load.id in self._redo for load in again)

        return list(filter(is_due, deliveries))

    def _checked(self, spec: TableSpec, delivery: Delivery) -> Delivery:
        dependents = [name for name in self.catalog.dependents(spec.name) if self.catalog.table(name).active]
        if not (delivery.outdated and any(self.ledger.history(name).last for name in dependents)):
            return delivery
        message = (
            f"{delivery.name} is older than a delivery that {', '.join(dependents)} has had from {spec.name}. "
            f"Work it in with `mfd reload {spec.name} --from {delivery.date:%Y-%m-%d}`, or `mfd skip {spec.name}`."
        )
        return replace(delivery, obstacle=Held(message))
