"""What the ledger says of each table and its deliveries, for an orchestrator to show."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import cached_property
from pathlib import Path

from metaflow_dagster.errors import MetaflowError
from metaflow_dagster.home.results import TableStatus
from metaflow_dagster.home.runs import open_warehouse_or_empty
from metaflow_dagster.home.status import table_status
from metaflow_dagster.ledger import format as stored
from metaflow_dagster.ledger.copies import Copies
from metaflow_dagster.ledger.history import History
from metaflow_dagster.ledger.records import Load, drift_of
from metaflow_dagster.loading.loader import Loader, RunOptions
from metaflow_dagster.loading.rebinding import rebind
from metaflow_dagster.loading.results import OnProgress
from metaflow_dagster.merge.fields import UNKNOWN_HASH, UNKNOWN_KEY
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.path_patterns import PathPattern
from metaflow_dagster.metadata.settings import Settings
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.sources.connections import Connections
from metaflow_dagster.tables.sensitivity import sensitivity
from metaflow_dagster.warehouse.base import Condition

RECENT = timedelta(minutes=10)  # loads this close to a table's last one count as having come with it
_NOT_IN_A_LABEL = re.compile(r'[\x00-\x1f\[\]|,"]|\.{3,}')  # lists and ranges of labels are written with these


@contextmanager
def open_ledger(catalog: Catalog, connections: Connections, progress: OnProgress) -> Iterator[Loader]:
    """Opens a loader for making an `Overview`. It creates no warehouse, and reads no database source."""
    with open_warehouse_or_empty(catalog.settings, progress, create=False) as warehouse:
        yield Loader(catalog, warehouse, connections, RunOptions())


def ledger_version(settings: Settings) -> object:
    """Returns a value that changes whenever the ledger does.

    A DuckDB file is judged by its size and time, since opening it would lock others out.
    """
    if file := settings.warehouse.partition("duckdb:///")[2]:
        return [_signature(Path(file)), _signature(Path(f"{file}.wal"))]
    with open_warehouse_or_empty(settings, None, create=False) as warehouse:
        if warehouse.describe(stored.LOADS) is None:
            return None
        holds = warehouse.count(stored.HOLDS), warehouse.maximum(stored.HOLDS, "tried_at")
        loads = warehouse.count(stored.LOADS), warehouse.maximum(stored.LOADS, "revision")
        return loads, holds, Copies(warehouse).mark()


def _signature(path: Path) -> tuple[int, int, int] | None:
    with suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None


@dataclass
class Overview:
    """One table's state and deliveries, valid while its loader is open. Only `status` and `pending` open its source.

    Each delivery has a label: its name without the dataset's folder, such as `2026-03-01.csv`. The label is the same
    while the delivery is pending, once it is loaded, and after a correction. When a name comes again, as that of a
    database or an overwritten file does, it is numbered: `region.csv #2`.
    """

    loader: Loader
    spec: TableSpec

    @property
    def history(self) -> History:
        return self.loader.ledger.history(self.spec.name)

    @cached_property
    def status(self) -> TableStatus:
        return table_status(self.loader, self.spec)

    @cached_property
    def loaded(self) -> dict[str, Load]:
        """The loads that are still in effect, by label, oldest first."""
        labels, _ = self._labels
        return {labels[load.id]: load for load in self.history.standing}

    @cached_property
    def pending(self) -> list[str]:
        """The labels of the deliveries that are yet to load, a held one included."""
        labels, seen = self._labels[0], self._labels[1].copy()
        sources = self.loader.sources
        if not self.loader.catalog.sources(self.spec.name) and (self.status.hold or not self.loaded):
            sources = replace(sources, read_databases_after=datetime.max)  # a database's next read is then pending
        try:
            deliveries = sources.pending(self.spec)
        except MetaflowError:
            return []
        return [labels[each.corrects[0].id] if each.corrects else self._label(each.name, seen) for each in deliveries]

    @cached_property
    def recent(self) -> dict[str, Load]:
        """The last load and those that came with it, by label."""
        last = self.history.last
        return {label: load for label, load in self.loaded.items() if last and last.loaded_at - load.loaded_at < RECENT}

    @cached_property
    def left_out(self) -> list[str]:
        """The columns that the source has gained since its first delivery, and that nothing maps."""
        drift = (change for load in self.history.settled for change in drift_of(load.drift))
        gained = {change.column for change in drift if change.kind in ("added", "renamed")}
        lasts = ((own, self.history.of_source(own.source_name).last) for own in self.spec.by_source if gained)
        mappings = (rebind(self.loader.catalog, own, last.schema) for own, last in lasts if last and last.schema)
        return [column for mapping in mappings if mapping for column in mapping.unmapped if column in gained]

    @cached_property
    def columns(self) -> dict[str, str]:
        """The type of each stored column, by name. Empty for a file target, and for a table that does not exist."""
        columns = None if self.spec.target else self.loader.ledger.warehouse.describe(self.spec.name)
        return {column.name: str(column.type or "other") for column in columns or ()}

    @cached_property
    def sensitive_columns(self) -> set[str]:
        """The columns that are marked sensitive, or are made from one that is. In lower case."""
        marks, name = sensitivity(self.loader.catalog, self.loader.ledger), self.spec.name
        fields = (self.history.layout or {}).get("types", ()) if marks.may_reach(name) else ()
        return {field[1:] for field in fields if marks.of_column(name, field[1:])}

    @property
    def last_change(self) -> int:
        """The id of the last ledger record that changed the table's rows: a load, a repair or an inferred member."""
        records = reversed(self.history.records)
        return next((each.id for each in records if each.changed or each.erased or each.counts.corrected), 0)

    def current_members(self) -> int | None:
        """Counts a merged table's members, without old versions, deleted members and the unknown member."""
        if self.spec.load != "merge" or not self.columns:
            return None
        audit = self.loader.catalog.settings.audit_columns
        where = [Condition(audit["is_deleted"], "=", False), Condition(audit["is_current"], "=", True)]
        if key := self.spec.surrogate_key:
            where.append(Condition(key.name, "!=", UNKNOWN_HASH if key.hashed else UNKNOWN_KEY))
        where = [condition for condition in where if condition.column in self.columns]
        return self.loader.ledger.warehouse.count(self.spec.name, where) if where else None

    @cached_property
    def _labels(self) -> tuple[dict[int, str], Counter[str]]:
        """The label of every load that was ever made, by id; and how often each name has come."""
        labels: dict[int, str] = {}
        seen: Counter[str] = Counter()
        for load in self.history.settled:
            if load.outcome in ("loaded", "undone"):
                corrected = next((labels[earlier] for earlier in load.corrects if earlier in labels), None)
                labels[load.id] = corrected or self._label(load.delivery, seen)
        return labels, seen

    def _label(self, name: str, seen: Counter[str]) -> str:
        """Makes a delivery's label, and counts its name in `seen`."""
        for folder in self._folders:
            name = name.replace(folder, "", 1)
        name = " ".join(_NOT_IN_A_LABEL.sub(" ", name).replace(" #", " ").split())
        seen[name] += 1
        return name if seen[name] == 1 else f"{name} #{seen[name]}"

    @cached_property
    def _folders(self) -> list[str]:
        """The folders to drop from labels: those of its own datasets, and of the tables that feed it."""
        roots = map(self.loader.catalog.table, self.loader.lineage.roots(self.spec.name))
        single = (root for root in roots if not root.later_sources)  # with several, the folder tells them apart
        paths = ((root.dataset.path, root.parameters) for root in single if root.dataset and root.dataset.holds_files)
        folders = {PathPattern(path).matcher(parameters).folder for path, parameters in paths}
        return sorted(folders, key=lambda folder: (-len(folder), folder))
