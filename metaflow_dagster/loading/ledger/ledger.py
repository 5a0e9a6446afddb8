"""Reads and writes the records of loads and holds."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from metaflow_dagster.loading.ledger import format as stored
from metaflow_dagster.loading.ledger.format import COLUMNS, HOLDS, LOADS
from metaflow_dagster.loading.ledger.history import History
from metaflow_dagster.loading.ledger.records import HoldRecord, Load
from metaflow_dagster.warehouse.base import Condition, Warehouse


def of_table(table: str) -> Condition:
    return Condition("table_name", "=", table.casefold())


@dataclass
class _Memory:
    """Shared by a run's threads, each of which touches only the tables that it has locked."""

    histories: dict[str, History] = field(default_factory=dict)
    holds: dict[str, HoldRecord] = field(default_factory=dict)
    stale: set[str] = field(default_factory=set)


class Ledger:
    def __init__(self, warehouse: Warehouse, memory: _Memory | None = None) -> None:
        self.warehouse = warehouse
        self._memory = memory or _Memory()
        self._written: set[str] = set()
        self.exists = True
        if memory is None:
            self.exists = stored.exists(warehouse)
            if self.exists:
                self._read(None)

    def on(self, warehouse: Warehouse) -> "Ledger":
        """The same ledger, through another thread's connection."""
        return Ledger(warehouse, self._memory)

    def create(self) -> None:
        if not self.exists:
            with self.warehouse.locked([LOADS], lambda _: None), self.warehouse.transaction():
                if not stored.exists(self.warehouse):
                    stored.create(self.warehouse)
            self.exists = True

    def refresh(self, tables: Sequence[str]) -> None:
        """Takes in what other processes did before these tables were locked."""
        if self.warehouse.parallel_processes and self.exists:
            self._read([table.casefold() for table in tables])

    def _read(self, tables: list[str] | None) -> None:
        where = [] if tables is None else [Condition("table_name", "in", tables)]
        histories = {table: History() for table in tables or ()}
        for load in stored.loads_of(self.warehouse.read(LOADS, COLUMNS[LOADS], where).sort("load_id")):
            (histories.get(load.table) or histories.setdefault(load.table, History())).add(load)
        self._memory.histories.update(histories)
        self._memory.stale.difference_update(histories)
        if tables is None or self.warehouse.parallel_processes:
            holds = stored.holds_of(self.warehouse.read(HOLDS, COLUMNS[HOLDS]))
            self._memory.holds = {hold.table: hold for hold in holds}

    def history(self, table: str) -> History:
        name = table.casefold()
        if name in self._memory.stale:
            self._read([name])
        return self._memory.histories.get(name) or self._memory.histories.setdefault(name, History())

    @contextmanager
    def transaction(self, commit: bool = True) -> Iterator[None]:
        outer, self._written = self._written, set()
        try:
            with self.warehouse.transaction(commit):
                yield
        except BaseException:
            self._memory.stale.update(self._written)
            raise
        finally:
            self._written |= outer

    def record(self, load: Load) -> None:
        history = self.history(load.table)
        previous = history.records[-1] if history.records else None
        self._written.add(load.table.casefold())
        history.add(load)
        self.warehouse.insert(LOADS, stored.frame(LOADS, [stored.load_row(load, previous)]))

    def amend(self, table: str, loads: Sequence[Load]) -> None:
        """Stores changes that were made to these records of the table."""
        records, amended = self.history(table).records, {load.id for load in loads}
        pairs = zip(records, [None, *records], strict=False)
        rows = [stored.load_row(load, previous) for load, previous in pairs if load.id in amended]
        self._memory.stale.add(table.casefold())
        self.warehouse.update(LOADS, stored.frame(LOADS, rows), on=["load_id", "table_name"])

    def hold(self, table: str) -> HoldRecord | None:
        return self._memory.holds.get(table.casefold())

    def set_hold(self, hold: HoldRecord) -> None:
        with self.warehouse.transaction():
            self.release(hold.table)
            self.warehouse.insert(HOLDS, stored.frame(HOLDS, [stored.hold_row(hold)]))
        self._memory.holds[hold.table.casefold()] = hold

    def release(self, table: str) -> None:
        if self.hold(table):
            self.warehouse.delete(HOLDS, [of_table(table)])
            self._memory.holds.pop(table.casefold(), None)
