"""The tables that one transaction has open: the one being loaded, and the parents and children that it reaches."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta

from metaflow_dagster.loading.deliveries.redo import Redo
from metaflow_dagster.loading.ledger.blobs import Blobs
from metaflow_dagster.loading.ledger.ledger import Ledger
from metaflow_dagster.loading.ledger.records import Load, now
from metaflow_dagster.loading.tables.adoption import adopt, adopt_keys, start_versions
from metaflow_dagster.loading.tables.evolution import Evolution
from metaflow_dagster.loading.tables.journal_table import Journal
from metaflow_dagster.loading.tables.layout import Layout
from metaflow_dagster.loading.tables.members import Members
from metaflow_dagster.loading.tables.standing import known_layout, refuse_if_lost
from metaflow_dagster.loading.tables.table import Table
from metaflow_dagster.loading.writing.buckets import rebuild_history
from metaflow_dagster.merge.fields import KEY
from metaflow_dagster.merge.shape import Stamp
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.specs import ColumnSpec, TableSpec
from metaflow_dagster.warehouse.schema_changes import CreateIndex


class Work:
    def __init__(self, catalog: Catalog, ledger: Ledger, table: str, redo: Redo | None = None) -> None:
        self.catalog, self.ledger, self.warehouse = catalog, ledger, ledger.warehouse
        earlier = ledger.history(table).records[-1:]
        time = max([now(), *(load.loaded_at + timedelta(microseconds=1) for load in earlier)])
        self.stamp = Stamp(self.warehouse.next_id(), time)
        self.redo = redo or Redo()
        self.reloading = self.redo.tables
        self.ddl: list[str] = []
        self._tables: dict[str, Table] = {}
        self._members: dict[str, Members] = {}
        self._journals: dict[str, Journal] = {}
        self._blobs: dict[str, Blobs] = {}
        self._indexes: list[CreateIndex] = []

    def evolution(self, spec: TableSpec) -> Evolution:
        if spec.name not in self.reloading:
            refuse_if_lost(spec, self.ledger)
        stored = None if spec.target else self.warehouse.describe(spec.name)
        return Evolution(spec, self.catalog.settings.audit_columns, stored, known_layout(spec.name, self.ledger))

    def table(self, name: str) -> Table:
        """The table, created or changed as far as its metadata alone says."""
        if name not in self._tables:
            evolution = self.evolution(self.catalog.table(name))
            self.open(evolution, evolution.declared_columns())
        return self._tables[name]

    def open(self, evolution: Evolution, columns: Sequence[ColumnSpec]) -> Table:
        spec, history = evolution.spec, self.ledger.history(evolution.spec.name)
        design = evolution.design(columns, self.stamp.time, spec.name in self.reloading)
        for change in () if spec.target else design.changes:
            self.warehouse.alter(change)
            self.ddl.append(str(change))
        table = self._tables[spec.name] = Table(
            spec, columns, design, history, self, self.warehouse, self.blobs(spec.name)
        )
        table.created = not evolution.exists
        if evolution.exists:
            table.rows = self.warehouse.count(spec.name) if history.rows is None else history.rows
            self._catch_up(table, evolution.old)
        if not spec.target and (table.created or not evolution.old):
            self._indexes += self._lookups(table)
        if spec.name in self.reloading and spec.load == "merge" and table.has_surrogate:
            spare = self.redo.spare_keys.get(spec.name)
            table.keys.offer(table.keys.unused() if spare is None else spare)
        return table

    def _catch_up(self, table: Table, old: Layout | None) -> None:
        if old is None:
            adopt(table)
            return
        if table.design.changes and self.journal(table.name).exists:
            self.journal(table.name).follow_table()
        if table.layout.versioned and not old.versioned:
            start_versions(table)
            table.undo_floor = self.stamp.load_id - 1
        if table.has_surrogate and not old.surrogate:
            adopt_keys(table)
        if (set(table.layout.tracked) - set(old.tracked)) & set(old.types):
            rebuild_history(self, table)
            table.undo_floor = self.stamp.load_id if self.journal(table.name).exists else self.stamp.load_id - 1

    def _lookups(self, table: Table) -> list[CreateIndex]:
        lookups = [table.layout.key] if table.spec.load == "merge" else []
        lookups += [[KEY]] if table.has_surrogate else []
        lookups += [[field] for field, column in table.columns.items() if column.as_of]
        return [CreateIndex(table.name, tuple(table.design.names[f] for f in fields)) for fields in lookups]

    def members(self, table: str) -> Members:
        if table not in self._members:
            self._members[table] = Members(self.table(table), self)
        return self._members[table]

    def key_parts(self, table: str) -> list[ColumnSpec]:
        """What a child supplies to find a member: the business key, its references replaced by their own parts."""
        key = [c for c in self.evolution(self.catalog.table(table)).declared_columns() if c.key == "business"]
        return [part for c in key for part in (self.key_parts(c.references) if c.references else [c])]

    def versions(self, table: str) -> Members | None:
        spec, layout = self.catalog.table(table), known_layout(table, self.ledger)
        versioned = spec.versioned or (layout and layout.versioned)
        return self.members(table) if spec.surrogate_key and versioned else None

    def blobs(self, table: str) -> Blobs:
        return self._blobs.setdefault(table, Blobs(self.warehouse, table, self.stamp.load_id))

    def journal(self, table: str) -> Journal:
        if table not in self._journals:
            self._journals[table] = Journal(self.table(table))
        return self._journals[table]

    @property
    def inferred(self) -> int:
        return sum(members.inferred for members in self._members.values())

    def finish(self, load: Load | None = None) -> None:
        """Records the load, and what it did to other tables."""
        for index in self._indexes:
            self.warehouse.alter(index)
        if load and load.table not in self._tables:
            self.ledger.record(load)
        for blobs in self._blobs.values():
            blobs.flush()
        for name, table in self._tables.items():
            if name in self.reloading and table.spec.load == "merge" and table.keys.spare is not None:
                self.redo.spare_keys[name] = table.keys.spare
            if load and load.table == name:
                self.ledger.record(_with_state(load, table))
            elif table.layout.stored() != table.history.layout or table.rows != table.history.rows or table.created:
                stamp = self.stamp
                self.ledger.record(_with_state(Load(stamp.load_id, name, "", "altered", stamp.time, stamp.time), table))


def _with_state(load: Load, table: Table) -> Load:
    last_key = table.keys.last if table.has_surrogate else 0
    load = replace(load, last_key=last_key, undo_floor=max(load.undo_floor, table.undo_floor))
    return replace(load, layout=table.layout.stored(), renamed=table.design.renamed, rows=table.rows)
