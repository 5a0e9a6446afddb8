"""What the ledger knows of each published copy: what it holds, and what has happened to its table since.

Every write to a published table is noted here in the write's own transaction. So however a run ends, the next one
knows whether the copy is current, lacks only some new rows, or has to be written again.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace

import polars as pl

from metaflow_dagster.ledger.format import LOADS
from metaflow_dagster.ledger.ledger import of_table
from metaflow_dagster.metadata.column_types import TEXT
from metaflow_dagster.warehouse.base import BOOKKEEPING_SCHEMA, Condition, Warehouse
from metaflow_dagster.warehouse.schema_changes import CreateTable, SetPrimaryKey

COPIES = f"{BOOKKEEPING_SCHEMA}.copies"  # made by the first table that is published
_COLUMNS = {"table_name": TEXT, "place": TEXT, "detail": TEXT}


@dataclass(frozen=True)
class Copy:
    """One table's copy in one place. The field names are part of the stored format."""

    place: str  # as a message shows it; a Delta table's ends in a slash
    format: str
    connection: str
    path: str  # as in datasets.csv
    parameters: Mapping[str, str]

    # What it holds
    version: str = ""  # changes with its content: a Delta table's version, or a file's signature. Empty if unwritten.
    commit: int = 0  # the number by which a Delta table knows our last commit
    last_load: int = 0  # the highest load id in its rows

    # What has happened to the table since
    added: int = 0  # rows
    changed: bool = True  # in any other way than by added rows
    erased: bool = False  # so the copy's old files must go at once

    failure: str = ""

    # For a Delta table
    has_old_files: bool = False  # or may have
    written_at: float = 0  # seconds since the epoch
    vacuumed_at: float = 0

    @property
    def is_behind(self) -> bool:
        return self.changed or self.erased or self.added > 0


class Copies:
    """Reads and writes the records of copies. Whoever writes a table's records holds its lock."""

    def __init__(self, warehouse: Warehouse) -> None:
        self._warehouse = warehouse

    @property
    def exists(self) -> bool:
        return self._warehouse.describe(COPIES) is not None

    def create(self) -> None:
        if not self.exists:
            with self._warehouse.locked([LOADS], lambda _: None), self._warehouse.transaction():
                if not self.exists:
                    self._warehouse.alter(CreateTable(COPIES, _COLUMNS))
                    self._warehouse.alter(SetPrimaryKey(COPIES, ()))

    def of(self, table: str) -> list[Copy]:
        """Lists the table's copy, and any in places that the seeds no longer name."""
        details = self._warehouse.read(COPIES, {"detail": TEXT}, [of_table(table)])["detail"] if self.exists else ()
        return [Copy(**json.loads(detail)) for detail in details]

    def save(self, table: str, copy: Copy) -> None:
        row = pl.DataFrame({"table_name": [table.casefold()], "place": [copy.place], "detail": [_json(copy)]})
        if not self._warehouse.update(COPIES, row, on=["table_name", "place"]):
            self._warehouse.insert(COPIES, row)

    def note_added(self, table: str, rows: int) -> None:
        for copy in self.of(table):
            if not copy.changed:
                self.save(table, replace(copy, added=copy.added + rows))

    def note_changed(self, table: str) -> None:
        for copy in self.of(table):
            if not copy.changed:
                self.save(table, replace(copy, changed=True))

    def note_erased(self, table: str) -> None:
        for copy in self.of(table):
            self.save(table, replace(copy, erased=True))

    def rename(self, former: str, name: str) -> None:
        for copy in self.of(former):
            self.save(name, copy)
        self.forget(former)

    def forget(self, table: str, place: str | None = None) -> None:
        if self.exists:
            self._warehouse.delete(COPIES, [of_table(table), *([Condition("place", "=", place)] if place else [])])

    def mark(self) -> list[str]:
        """A value that changes whenever a record does."""
        return sorted(self._warehouse.read(COPIES, {"detail": TEXT})["detail"]) if self.exists else []


class TableWrites:
    """Notes one transaction's writes to a table in the records of its copies. Most tables have none to note them in."""

    def __init__(self, warehouse: Warehouse, table: str) -> None:
        self._copies, self._table = Copies(warehouse), table
        self._matters: bool | None = None  # whether some copy could still be spared a rewrite

    def added(self, rows: int) -> None:
        if self._matters is None:
            self._matters = any(not copy.changed for copy in self._copies.of(self._table))
        if self._matters:
            self._copies.note_added(self._table, rows)

    def changed(self) -> None:
        if self._matters is not False:
            self._copies.note_changed(self._table)
        self._matters = False


def _json(copy: Copy) -> str:
    return json.dumps(asdict(copy), separators=(",", ":"))
