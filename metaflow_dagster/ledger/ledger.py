"""Reads and writes the records of loads and holds."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy

import polars as pl

from metaflow_dagster.ledger import format as stored
from metaflow_dagster.ledger.format import COLUMNS, HOLDS, LOADS, REJECTS
from metaflow_dagster.ledger.history import History
from metaflow_dagster.ledger.records import HoldRecord, Load, NotedSchema, drift_of, schema_of
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.warehouse.base import Condition, Warehouse


def of_table(table: str) -> Condition:
    return Condition("table_name", "=", table.casefold())


class Ledger:
    """Reads and writes the records of loads and holds.

    A run's threads share the histories, and each writes only to the tables that it has locked.
    """

    def __init__(self, warehouse: Warehouse) -> None:
        self.warehouse = warehouse
        self._histories: dict[str, History] = {}
        self._holds: dict[str, HoldRecord] = {}
        self._unparsed: dict[str, pl.DataFrame] = {}
        self._stale: set[str] = set()  # tables whose records were rolled back
        self._written: dict[str, HoldRecord | None] = {}  # in this transaction, each with the hold that it had before
        self.written_tables: list[
            str
        ] = []  # a table's name for each record that this run has written, or found others had
        self.exists = stored.exists(warehouse)
        self._read_holds()
        if self.exists and not warehouse.parallel_processes:  # nobody else writes, so one query serves all tables
            groups = warehouse.read(LOADS, COLUMNS[LOADS]).partition_by("table_name", as_dict=True)
            self._unparsed = {str(name): rows for (name,), rows in groups.items()}

    def on(self, warehouse: Warehouse) -> "Ledger":
        """The same ledger, through another thread's connection."""
        other = copy(self)
        other.warehouse, other._written = warehouse, {}
        return other

    def create(self) -> None:
        if not self.exists:
            with self.warehouse.locked([LOADS], lambda _: None), self.warehouse.transaction():
                if not stored.exists(self.warehouse):
                    stored.create(self.warehouse)
            self.exists = True

    def refresh(self, tables: Iterable[str]) -> list[str]:
        """Takes in what other processes did before these tables were locked, and gives those that they changed."""
        if not self.warehouse.parallel_processes:
            return []
        self.exists = self.exists or stored.exists(self.warehouse)
        self._read_holds()
        changed = [table for table in tables if self.exists and self._is_behind(table)]
        self._histories.update({table.casefold(): self._read_history(table.casefold()) for table in changed})
        self.written_tables += changed
        return changed

    def _is_behind(self, table: str) -> bool:
        if (known := self._histories.get(table.casefold())) is None:
            self.history(table)
            return False
        revision = self.warehouse.maximum(LOADS, "revision", [of_table(table)])
        return isinstance(revision, int) and revision > known.revision

    def _read_holds(self) -> None:
        """Into a dictionary of this thread's own, lest it overwrite what another has just held."""
        holds = stored.holds_of(self.warehouse.read(HOLDS, COLUMNS[HOLDS])) if self.exists else ()
        self._holds = {hold.table: hold for hold in holds}

    def history(self, table: str) -> History:
        name = table.casefold()
        if name in self._stale:
            self._histories[name] = self._read_history(name)
            self._stale.discard(name)
        return self._histories.get(name) or self._histories.setdefault(name, self._read_history(name))

    def _read_history(self, name: str) -> History:
        rows = self._unparsed.get(name)
        if self.exists and (name in self._stale or self.warehouse.parallel_processes):
            rows = self.warehouse.read(LOADS, COLUMNS[LOADS], [of_table(name)])
        if rows is None:
            return History()
        return History(stored.loads_of(rows.sort("load_id")), max(rows["revision"], default=0))

    @contextmanager
    def transaction(self, commit: bool = True) -> Iterator[None]:
        outer, self._written = self._written, {}
        try:
            with self.warehouse.transaction(commit):
                yield
        except BaseException:
            self._stale.update(self._written)
            for name, hold in self._written.items():
                self._remember(name, hold)
            raise
        finally:
            self._written |= outer

    def _writing(self, table: str) -> str:
        self._written.setdefault(table.casefold(), self.hold(table))
        return table.casefold()

    def record(self, load: Load) -> None:
        history = self.history(self._writing(load.table))
        previous = history.records[-1] if history.records else None
        history.add(load)
        self.written_tables.append(load.table)
        history.revision = max(history.revision, load.id)
        self.warehouse.insert(LOADS, stored.frame(LOADS, [stored.load_row(load, previous, load.id)]))

    def amend(self, table: str, loads: Sequence[Load]) -> None:
        """Stores changes that were made to these records of the table."""
        with self.transaction():
            records, amended = self.history(self._writing(table)).records, {load.id for load in loads}
            revision, pairs = self.warehouse.next_id(), zip(records, [None, *records], strict=False)
            rows = [stored.load_row(load, previous, revision) for load, previous in pairs if load.id in amended]
            self.warehouse.update(LOADS, stored.frame(LOADS, rows), on=["load_id", "table_name"])
            self._histories[table.casefold()] = History(records, revision)

    def clear_quarantine(self, table: str, load_ids: Sequence[int]) -> None:
        """Deletes the bad rows of these loads."""
        if load_ids:
            self.warehouse.delete(REJECTS, [of_table(table), Condition("load_id", "in", load_ids)])

    def hold(self, table: str) -> HoldRecord | None:
        return self._holds.get(table.casefold())

    def set_hold(self, hold: HoldRecord) -> None:
        with self.transaction():
            self.release(hold.table)
            self.warehouse.insert(HOLDS, stored.frame(HOLDS, [stored.hold_row(hold)]))
            self._remember(self._writing(hold.table), hold)

    def release(self, table: str) -> None:
        if self.hold(table):
            self.warehouse.delete(HOLDS, [of_table(table)])
            self._remember(self._writing(table), None)

    def _remember(self, name: str, hold: HoldRecord | None) -> None:
        if hold:
            self._holds[name] = hold
        else:
            self._holds.pop(name, None)


def noted_schemas(ledger: Ledger, spec: TableSpec) -> Iterator[NotedSchema]:
    """Lists each set of columns that the table's source has had."""
    dataset, before = spec.dataset.name if spec.dataset else None, None
    for load in ledger.history(spec.name).records:
        if load.schema and load.schema != before:
            columns, before = schema_of(load.schema), load.schema
            yield NotedSchema(spec.name, dataset, load.delivery, load.loaded_at, columns, drift_of(load.drift), False)
    if (hold := ledger.hold(spec.name)) and hold.schema and hold.schema != before:
        columns = schema_of(hold.schema)
        yield NotedSchema(spec.name, dataset, hold.delivery, hold.since, columns, drift_of(hold.drift), True)
