"""The tables that one transaction has open: the one being loaded, and the parents and children that it reaches."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Protocol

import polars as pl

from metaflow_dagster.errors import Held, command
from metaflow_dagster.ledger.blobs import Blobs
from metaflow_dagster.ledger.ledger import Ledger
from metaflow_dagster.ledger.records import Counts, Load, Outcome, now
from metaflow_dagster.merge.spec import Stamp
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.specs import ColumnSpec, TableSpec
from metaflow_dagster.tables.definition import Definitions
from metaflow_dagster.tables.hash_keys import HashKeys
from metaflow_dagster.tables.journal import Journal
from metaflow_dagster.tables.layout import StoredLayout, refuse_if_lost
from metaflow_dagster.tables.members import Members
from metaflow_dagster.tables.schema import SchemaPlan, SchemaPlanner
from metaflow_dagster.tables.table import Table
from metaflow_dagster.warehouse.schema_changes import SchemaChange


class Reloading(Protocol):
    """What the transactions of one reload or rebuild share."""

    tables: frozenset[str]
    keeping_keys: frozenset[str]
    spare_keys: dict[str, pl.DataFrame]


class LoadTransaction:
    """The tables that one transaction has open: the one being loaded, and the parents and children that it reaches.

    It changes no table's columns: `migration.migrate` does that first.
    """

    def __init__(self, catalog: Catalog, ledger: Ledger, table: str, reloading: Reloading | None = None) -> None:
        self.catalog, self.ledger, self.warehouse = catalog, ledger, ledger.warehouse
        earlier = ledger.history(table).records[-1:]
        time = max([now(), *(load.loaded_at + timedelta(microseconds=1) for load in earlier)])
        self.stamp = Stamp(self.warehouse.next_id(), time)
        self.reloading = reloading.tables if reloading else frozenset()
        self.keeping_keys = reloading.keeping_keys if reloading else frozenset()
        self.definitions = Definitions(catalog, ledger.history)
        self.migrating: set[str] = set()  # the tables that take new seeds in this transaction
        self.ddl: list[str] = []  # the schema changes made, for the report
        self.indexes: list[SchemaChange] = []  # and keys, made last, when the rows are in
        self._spare_keys = reloading.spare_keys if reloading else {}
        self._tables: dict[str, Table] = {}
        self._members: dict[str, Members] = {}
        self._journals: dict[str, Journal] = {}
        self._blobs: dict[str, Blobs] = {}

    def planner(self, spec: TableSpec, layout: StoredLayout | None = None) -> SchemaPlanner:
        """Starts to plan the table's columns, from the ledger's layout unless another is given."""
        if spec.name not in self.reloading:
            refuse_if_lost(spec, self.ledger)
        stored = None if spec.target else self.warehouse.describe(spec.name)
        return SchemaPlanner(spec, self.definitions, stored, layout or self.definitions.stored_layout(spec.name))

    def table(self, name: str) -> Table:
        """Gives a table that has been migrated, in this transaction or an earlier one."""
        if name not in self._tables:
            planner = self.planner(self.catalog.table(name))
            columns = planner.declared_columns()
            schema = planner.schema(columns, self.stamp.time)
            if schema.changes:
                raise Held(f"{name} is not yet as the seeds describe it. Run `{command('run', name)}` first.")
            self.open(planner, columns, schema)
        return self._tables[name]

    def is_open(self, name: str) -> bool:
        return name in self._tables

    def open(self, planner: SchemaPlanner, columns: Sequence[ColumnSpec], schema: SchemaPlan) -> Table:
        """Opens a table whose columns in the warehouse are as `schema` has them."""
        spec, history = planner.spec, self.ledger.history(planner.spec.name)
        table = Table(spec, columns, schema, history, self, self.warehouse, self.blobs(spec.name))
        table.created = not planner.exists
        if planner.exists:
            table.rows = self.warehouse.count(spec.name) if history.rows is None else history.rows
        elif spec.target:
            table.rows = history.rows or 0
        if spec.name in self.keeping_keys and spec.load == "merge" and table.layout.has_numbered_key:
            spare = self._spare_keys.get(spec.name)
            table.keys.offer(table.keys.unused() if spare is None else spare)
        self._tables[spec.name] = table
        return table

    def members(self, table: str) -> Members:
        """Gives the look-up of a table's members, which remembers what it has read in this transaction."""
        if table not in self._members:
            self._members[table] = Members(self.table(table), self)
        return self._members[table]

    def key_parts(self, table: str) -> list[ColumnSpec]:
        """What a child supplies to find a member: the business key, its references replaced by their own parts."""
        key = [c for c in self.planner(self.catalog.table(table)).declared_columns() if c.key == "business"]
        return [part for c in key for part in (self.key_parts(c.references) if c.references else [c])]

    def hash_keys(self, table: str) -> HashKeys:
        return HashKeys(self.members(table), self.key_parts(table))

    def with_hash_keys(self, table: str, rows: pl.DataFrame) -> pl.DataFrame:
        return self.hash_keys(table).assign(rows)

    def versions(self, table: str) -> Members | None:
        return self.members(table) if self.definitions.has_version_keys(table) else None

    def blobs(self, table: str) -> Blobs:
        return self._blobs.setdefault(table, Blobs(self.warehouse, table, self.stamp.load_id, self.ledger.deferred))

    def journal(self, table: str) -> Journal:
        if table not in self._journals:
            self._journals[table] = Journal(self.table(table))
        return self._journals[table]

    @property
    def inferred(self) -> int:
        """How many members this transaction has inferred, in all tables."""
        return sum(members.inferred for members in self._members.values())

    def finish(self, load: Load | None = None) -> None:
        """Records the load, and what it did to other tables."""
        for index in self.indexes:
            self.warehouse.alter(index)
        if load and load.table not in self._tables:
            self.ledger.record(load)
        self.save_blobs_and_keys()
        for name, table in self._tables.items():
            if load and load.table == name:
                self.ledger.record(self.defined(_with_state(load, table)))
            elif name in self.migrating or _has_changed(table):
                moved = replace(self.event(name, "altered"), counts=Counts(corrected=table.moved_references))
                self.ledger.record(self.defined(_with_state(moved, table)))

    def save_blobs_and_keys(self) -> None:
        """Writes the blobs, unless a shared commit will, and hands the spare keys on to the next load."""
        for blobs in () if self.ledger.deferred else self._blobs.values():
            blobs.flush()
        for name, table in self._tables.items():
            if name in self.keeping_keys and table.spec.load == "merge" and table.keys.spare is not None:
                self._spare_keys[name] = table.keys.spare

    def event(self, table: str, outcome: Outcome) -> Load:
        """Starts the record of something that happened to a table, and is not a delivery."""
        time = self.stamp.time
        return Load(self.stamp.load_id, table, "", outcome, time, time, rows=self.ledger.history(table).rows)

    def defined(self, load: Load) -> Load:
        """Gives the record with today's definition of its table."""
        history, spec = self.ledger.history(load.table), self.catalog.table(load.table)
        follows_format_1 = history.layout and not history.records[-1].definition
        mapping = self.definitions.format_1_fingerprint(spec) if follows_format_1 else ""
        return replace(load, definition=self.definitions.of(load.table).settings, mapping=mapping)


def _has_changed(table: Table) -> bool:
    altered = table.layout.stored() != table.history.layout or table.rows != table.history.rows
    return altered or table.created or bool(table.moved_references) or table.referrers is not None


def _with_state(load: Load, table: Table) -> Load:
    """Gives the record with the state that the table is left in: its layout, row count and last key."""
    last_key = table.keys.last if table.layout.has_numbered_key else 0
    load = replace(
        load, referrers=table.referrers, last_key=last_key, undo_floor=max(load.undo_floor, table.undo_floor)
    )
    return replace(load, layout=table.layout.stored(), renamed=table.schema.renamed, rows=table.rows)
