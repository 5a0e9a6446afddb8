"""Each table's pending deliveries, whatever its kind of source."""

from dataclasses import replace
from datetime import datetime

from metaflow_dagster.datasets.stores.base import SourceFile
from metaflow_dagster.datasets.stores.roots import require_root
from metaflow_dagster.loading.deliveries import queries, upstream
from metaflow_dagster.loading.deliveries.delivery import Delivery
from metaflow_dagster.loading.deliveries.digests import digest_of
from metaflow_dagster.loading.deliveries.files import PendingFiles
from metaflow_dagster.loading.deliveries.lateness import hold_late
from metaflow_dagster.loading.deliveries.lineage import reach
from metaflow_dagster.loading.deliveries.redo import Redo
from metaflow_dagster.loading.deliveries.sources import Sources
from metaflow_dagster.loading.deliveries.twins import refuse_twins
from metaflow_dagster.loading.ledger.ledger import Ledger
from metaflow_dagster.loading.ledger.records import Load
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.specs import TableSpec


class Pending:
    """A database is due if it has not been read since `read_after`; with None, never."""

    def __init__(self, catalog: Catalog, ledger: Ledger, sources: Sources, read_after: datetime | None) -> None:
        self.catalog, self.ledger, self.sources = catalog, ledger, sources
        self.read_after = read_after
        self.redo = Redo()
        self.touched: dict[str, list[SourceFile]] = {}
        self._files: dict[str, tuple[object, list[Delivery]]] = {}
        self._polled: dict[str, str] = {}

    def of(self, spec: TableSpec) -> list[Delivery]:
        if upstream.takes_each_load(spec, self.catalog):
            return self._of_loads(spec)
        if self.catalog.sources(spec.name):
            return self._of_content(spec)
        assert spec.dataset
        if not spec.dataset.connection.active:
            return []
        refuse_twins(spec, self.sources)
        return self._of_files(spec) if spec.dataset.holds_files else self._of_database(spec)

    def is_behind(self, spec: TableSpec, source: str) -> bool:
        """Whether the table has yet to take something from this one of its sources."""
        if self.redo.tables or upstream.takes_each_load(spec, self.catalog):
            return bool(self.of(spec))
        version = upstream.version(self.loads_so_far(source))
        return bool(version) and not upstream.has_had(self.ledger.history(spec.name), {source: version}, self.redo)

    def loads_so_far(self, table: str) -> list[Load]:
        return self.redo.so_far(self.ledger.history(table))

    def _left(self, table: str) -> tuple[Load, ...]:
        return self.redo.left(self.ledger.history(table))

    def _of_loads(self, spec: TableSpec) -> list[Delivery]:
        (source,) = self.catalog.sources(spec.name)
        return upstream.pending_loads(source, self.ledger.history(source), self.ledger.history(spec.name), self.redo)

    def _of_content(self, spec: TableSpec) -> list[Delivery]:
        own = self.ledger.history(spec.name)
        sources = {name: self.ledger.history(name) for name in self.catalog.sources(spec.name)}
        delivery = upstream.content(sources, own, self.redo)
        delivery = delivery and replace(delivery, upstream={**delivery.upstream, **self._corrections(spec)})
        if not delivery or (upstream.has_had(own, delivery.upstream, self.redo) and not self._changed_unseen(spec)):
            return []
        if self.redo.tables and not self._is_redone(spec, delivery):
            return []
        if spec.watermark:
            return [self._by_watermark(spec, delivery)]
        undated_again = spec.name in self.redo.last_only and not delivery.date
        return [replace(delivery, corrects=self._left(spec.name)) if undated_again else delivery]

    def _corrections(self, spec: TableSpec) -> dict[str, int]:
        """A source also changes when a parent's load moves its references. To `append`, those are not new rows."""
        sources = () if spec.load == "append" or spec.watermark else self.catalog.sources(spec.name)
        return {
            f"{source} -> {parent}": upstream.last_correction(self.loads_so_far(parent))
            for source in sources
            for parent in self.catalog.parents(source)
            if parent not in (source, spec.name) and self.catalog.table(parent).versioned
        }

    def _is_redone(self, spec: TableSpec, delivery: Delivery) -> bool:
        """Staging tables first go back to what they held when the replay starts; of that, others take nothing."""
        left = [load for name in reach([spec.name], self.catalog.sources)[1:] for load in self._left(name)]
        if spec.name in self.redo.last_only:
            return not left
        if any(load.at < self.redo.since for load in left):
            return False
        in_range = delivery.date is not None and delivery.date >= self.redo.since
        return in_range or any(load.id in self.redo.loads for load in delivery.corrects)

    def _by_watermark(self, spec: TableSpec, delivery: Delivery) -> Delivery:
        """Rows that are read again are news to a merge, and take the place of those that `append` had."""
        left = self._left(spec.name)
        return replace(delivery, corrects=left if spec.load == "append" else (), rereads=left)

    def _changed_unseen(self, spec: TableSpec) -> bool:
        """Asks a query, as often as a database would be read, whether it now gives other rows."""
        due = not self.redo.tables and (self.ledger.hold(spec.name) or self._is_due(spec))
        if not (due and queries.changes_unseen(spec, self.catalog, self.sources.parameters)):
            return False
        if spec.name not in self._polled:
            rows = self.ledger.warehouse.query(queries.query_text(spec, self.sources.parameters))
            self._polled[spec.name] = digest_of(rows)
        return self._polled[spec.name] != self.ledger.history(spec.name).settled[-1].digest

    def _is_due(self, spec: TableSpec) -> bool:
        history, hold = self.ledger.history(spec.name), self.ledger.hold(spec.name)
        reads = [load.loaded_at for load in history.settled[-1:]] + ([hold.tried_at] if hold else [])
        return self.read_after is not None and all(read < self.read_after for read in reads)

    def _of_database(self, spec: TableSpec) -> list[Delivery]:
        assert spec.dataset
        delivery = Delivery(f"{spec.dataset.connection.name} ({spec.dataset.name})")
        if self.redo.tables:
            return [self._by_watermark(spec, delivery)] if self._left(spec.name) else []
        return [delivery] if self._is_due(spec) else []

    def _of_files(self, spec: TableSpec) -> list[Delivery]:
        history, files = self.ledger.history(spec.name), self.sources.files(spec)
        if not files and spec.dataset:
            require_root(spec.dataset.connection, self.catalog.tables.values())
        state = len(history.records), files, len(self.redo.loads)
        if spec.name not in self._files or self._files[spec.name][0] != state:
            pending = PendingFiles(spec, history, files, lambda file: self.sources.digest(spec, file), self.redo)
            self._files[spec.name], self.touched[spec.name] = (state, pending.deliveries()), pending.touched
        deliveries = self._files[spec.name][1]
        return deliveries if self.redo.tables else hold_late(spec, deliveries, self.catalog, self.ledger)
