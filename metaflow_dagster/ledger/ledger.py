"""Reads and writes the records of loads and holds."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import replace
from uuid import uuid4

import polars as pl

from metaflow_dagster.errors import Overtaken
from metaflow_dagster.ledger import format as stored
from metaflow_dagster.ledger.deferred import DeferredWrites
from metaflow_dagster.ledger.format import COLUMNS, COMMITS, FORMAT, HOLDS, LOADS, REJECTS
from metaflow_dagster.ledger.history import History
from metaflow_dagster.ledger.records import HoldRecord, Load, NotedSchema, drift_of, now, schema_of
from metaflow_dagster.ledger.upgrade import from_format_1
from metaflow_dagster.metadata.column_types import TEXT
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.warehouse.base import Condition, Warehouse
from metaflow_dagster.warehouse.errors import DuplicateKey

_BY_TABLE = [table for table, columns in COLUMNS.items() if "table_name" in columns]


def of_table(table: str) -> Condition:
    """Gives the condition for one table's rows in any of the ledger's tables."""
    return Condition("table_name", "=", table.casefold())


class Ledger:
    """Reads and writes the records of loads and holds.

    A run's threads share the histories, and each writes only to the tables that it has locked.
    """

    def __init__(self, warehouse: Warehouse, run_id: str = "") -> None:
        self.warehouse, self._run_id = warehouse, run_id or str(uuid4())
        self.deferred: DeferredWrites | None = None  # set within `shared_transaction`
        self._histories: dict[str, History] = {}
        self._holds: dict[str, HoldRecord] = {}
        self._unparsed: dict[str, pl.DataFrame] = {}
        self._stale: set[str] = set()  # tables whose records were rolled back
        self._written: dict[str, HoldRecord | None] = {}  # in this transaction, each with the hold that it had before
        self.written_tables: list[str] = []  # one name for each record that this run wrote, or found that others had
        self._format = stored.version(warehouse)
        self._read_holds()
        if self.exists and not warehouse.parallel_processes:  # nobody else writes, so one query serves all tables
            groups = warehouse.read(LOADS, COLUMNS[LOADS]).partition_by("table_name", as_dict=True)
            self._unparsed = {str(name): rows for (name,), rows in groups.items()}

    def on(self, warehouse: Warehouse) -> "Ledger":
        """The same ledger, through another thread's connection."""
        other = copy(self)
        other.warehouse, other._written = warehouse, {}
        return other

    @property
    def exists(self) -> bool:
        return self._format > 0

    def create(self) -> None:
        """Makes the ledger ready for writing: creates it, or upgrades an earlier format. Either is read as it is."""
        if self._format == stored.VERSION:
            return
        with self.warehouse.locked([LOADS], lambda _: None), self.transaction():
            if not (found := stored.version(self.warehouse)):
                stored.create(self.warehouse)
            elif found < stored.VERSION:
                self._upgrade()
        self._format = stored.VERSION

    def _upgrade(self) -> None:
        stored.add_format_2_tables(self.warehouse)
        for table in self.tables():
            if edited := from_format_1(self.history(table)):
                self.amend(table, edited)
        self.warehouse.delete(FORMAT)
        self.warehouse.insert(FORMAT, stored.frame(FORMAT, [(stored.VERSION,)]))

    def tables(self) -> list[str]:
        """Lists the tables that have records, in lower case, whether or not they are in the seeds."""
        self._write_deferred()
        names = self.warehouse.read(LOADS, {"table_name": TEXT}).to_series() if self.exists else ()
        return sorted(set(names))

    def rename(self, former: str, name: str) -> None:
        """Moves all that the ledger has of a table to another name."""
        self._write_deferred()
        hold = self.hold(former)
        self.release(former)
        self.release(name)
        names = pl.DataFrame({"table_name": [former.casefold()], "new": [name.casefold()]})
        for table in _BY_TABLE:
            self.warehouse.update(table, names, ["table_name"], {"new": "table_name"})
        self._stale.update([self._writing(former), self._writing(name)])
        self.amend(name, self.history(name).records[-1:])  # tells other processes
        if hold and hold.files:
            self.set_hold(replace(hold, table=name))

    def forget(self, name: str) -> None:
        """Deletes all that the ledger has of a table."""
        self._write_deferred()
        self.release(name)
        for table in _BY_TABLE:
            self.warehouse.delete(table, [of_table(name)])
        self._stale.add(self._writing(name))

    def refresh(self, tables: Iterable[str]) -> list[str]:
        """Takes in what other processes did before these tables were locked, and gives those that they changed."""
        if not self.warehouse.parallel_processes:
            return []
        self._format = self._format or stored.version(self.warehouse)
        self._read_holds()
        changed = [table for table in tables if self.exists and self._is_behind(table)]
        self._histories.update({table.casefold(): self._read_history(table.casefold()) for table in changed})
        self.written_tables += changed
        return changed

    def _is_behind(self, table: str) -> bool:
        """Whether another process has written the table's records since this one read them."""
        if (known := self._histories.get(table.casefold())) is None:
            self.history(table)
            return False
        revision = self.warehouse.maximum(LOADS, "revision", [of_table(table)])
        return revision > known.revision if isinstance(revision, int) else bool(known.records)

    def _read_holds(self) -> None:
        """Reads the holds into a new dictionary, so as not to overwrite what another thread has just held."""
        holds = stored.holds_of(self.warehouse.read(HOLDS, COLUMNS[HOLDS])) if self.exists else ()
        self._holds = {hold.table: hold for hold in holds}

    def history(self, table: str) -> History:
        """Gives the table's records. They are read once, and again after a rollback."""
        name = table.casefold()
        if name in self._stale:
            self._histories[name] = self._read_history(name)
            self._stale.discard(name)
        return self._histories.get(name) or self._histories.setdefault(name, self._read_history(name))

    def _read_history(self, name: str) -> History:
        rows, writes = self._unparsed.get(name), self._read_writes(name)  # first, so that it is never the newer
        if self.exists and (name in self._stale or self.warehouse.parallel_processes):
            self._write_deferred()
            rows = self.warehouse.read(LOADS, COLUMNS[LOADS], [of_table(name)])
        if rows is None:
            return History()
        return History(stored.loads_of(rows), max(rows["revision"].to_list(), default=0), writes)

    @property
    def _counts_writes(self) -> bool:
        return self.warehouse.parallel_processes and self._format == stored.VERSION

    def _read_writes(self, name: str) -> int:
        writes = self.warehouse.maximum(COMMITS, "writes", [of_table(name)]) if self._counts_writes else None
        return writes if isinstance(writes, int) else 0

    def _count_write(self, table: str, history: History) -> None:
        """Refuses to write a table's records if another run has done so since they were read.

        Locks should prevent that. But even without them, two runs cannot both commit one delivery: the count goes from
        the one that was read to the next, and the server lets only one transaction do that.
        """
        if not self._counts_writes:
            return
        row = pl.DataFrame({"table_name": [table.casefold()], "writes": [history.writes], "next": [history.writes + 1]})
        with suppress(DuplicateKey):
            if not history.writes:
                self.warehouse.insert(COMMITS, row.select("table_name", writes="next"))
            if not history.writes or self.warehouse.update(COMMITS, row, ["table_name", "writes"], {"next": "writes"}):
                history.writes += 1
                return
        raise Overtaken(f"Another run changed {table} at the same time, so nothing was committed. Run again.")

    @contextmanager
    def transaction(self, commit: bool = True) -> Iterator[None]:
        """Opens a transaction. If it fails, the records and holds in memory go back to what they were."""
        outer, self._written = self._written, {}
        try:
            with self.warehouse.transaction(commit):
                yield
        except BaseException:
            if self.deferred:
                self.deferred.spoilt = True
            self._stale.update(self._written)
            for name, hold in self._written.items():
                self._remember(name, hold)
            raise
        finally:
            self._written |= outer

    @contextmanager
    def shared_transaction(self) -> Iterator[DeferredWrites]:
        """A transaction for several loads, whose records and blobs are written together at its end."""
        with self.transaction():
            self.deferred = DeferredWrites(self.warehouse)
            try:
                yield self.deferred
                self._write_deferred()
            finally:
                self.deferred = None

    def _write_deferred(self) -> None:
        if self.deferred:
            self.deferred.write_records()
            self.deferred.write_blobs()

    def _writing(self, table: str) -> str:
        """Notes that this transaction writes the table's records, so that a rollback can undo that. Gives its key."""
        self._written.setdefault(table.casefold(), self.hold(table))
        return table.casefold()

    def record(self, load: Load) -> None:
        """Appends a record to its table's history. It is written at once, or when a shared transaction ends."""
        history = self.history(self._writing(load.table))
        self._count_write(load.table, history)
        previous = history.records[-1] if history.records else None
        history.add(load)
        self.written_tables.append(load.table)
        history.revision = max(history.revision, load.id)
        writes = self.deferred or DeferredWrites(self.warehouse)
        writes.records.append((load, previous, max((now() - load.loaded_at).total_seconds(), 0.0), self._run_id))
        if not self.deferred:
            writes.write_records()

    def amend(self, table: str, loads: Sequence[Load]) -> None:
        """Stores changes that were made to these records of the table."""
        with self.transaction():
            self._write_deferred()
            self._count_write(table, history := self.history(self._writing(table)))
            records, amended = history.records, {load.id for load in loads}
            revision, pairs = self.warehouse.next_id(), zip(records, [None, *records], strict=False)
            rows = [stored.load_row(load, previous, revision) for load, previous in pairs if load.id in amended]
            self.warehouse.update(LOADS, stored.frame(LOADS, rows), on=["load_id", "table_name"])
            self._histories[table.casefold()] = History(records, revision, history.writes)

    def complete(self, table: str, loads: Sequence[Load]) -> None:
        """Like `amend`, for records of this transaction, which may not have been written yet."""
        unwritten = {load.id for load, *_ in self.deferred.records} if self.deferred else set()
        if not unwritten.issuperset(load.id for load in loads):
            return self.amend(table, loads)
        history = self.history(table)
        self._histories[table.casefold()] = History(history.records, history.revision, history.writes)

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
        """Lifts the table's hold, if it has one."""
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
    for own in spec.by_source:
        yield from _noted_schemas(ledger, own, is_one_of_several=bool(spec.later_sources))


def _noted_schemas(ledger: Ledger, spec: TableSpec, is_one_of_several: bool) -> Iterator[NotedSchema]:
    dataset, before, history = spec.dataset.name if spec.dataset else None, None, ledger.history(spec.name)
    for load in history.records:
        is_own = load.source == spec.source_name and load.outcome in ("loaded", "undone")
        if load.schema and load.schema != before and (is_own or not is_one_of_several):
            columns, before = schema_of(load.schema), load.schema
            drift = drift_of(load.drift)
            yield NotedSchema(spec.name, dataset, load.delivery, load.loaded_at, columns, drift, False, load.source)
    if (hold := ledger.hold(spec.name)) and hold.source == spec.source_name and hold.schema and hold.schema != before:
        columns = schema_of(hold.schema)
        yield NotedSchema(
            spec.name, dataset, hold.delivery, hold.since, columns, drift_of(hold.drift), True, hold.source
        )
