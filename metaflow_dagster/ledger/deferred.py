"""Bookkeeping that waits for a commit which several loads share, and is then written in a few statements."""

from dataclasses import dataclass, field

from metaflow_dagster.ledger.format import BLOBS, LOADS, RUN_COLUMNS, UNDO_DATA, blob_table, frame, load_row
from metaflow_dagster.ledger.records import Load
from metaflow_dagster.warehouse.base import Warehouse, Where

BlobRow = tuple[str, int, str, int, bytes]
NewRecord = tuple[Load, Load | None, float, str]  # with the record before it, and the values of RUN_COLUMNS


@dataclass
class DeferredWrites:
    """Records and blobs that are yet to be written. Whoever reads their table calls its `write_` method first."""

    warehouse: Warehouse
    records: list[NewRecord] = field(default_factory=list)
    blobs: list[BlobRow] = field(default_factory=list)
    # Blobs to delete, by the loaded table and the table that keeps them. An entry covers the one that it replaces.
    expired: dict[tuple[str, str], Where] = field(default_factory=dict)
    spoilt: bool = False  # a load has failed, and only a rollback of them all takes back what it wrote

    def write_records(self) -> None:
        if records := self.records:
            self.records = []
            rows = [(*load_row(load, before, load.id), *run) for load, before, *run in records]
            self.warehouse.insert(LOADS, frame(LOADS, rows, RUN_COLUMNS))

    def write_blobs(self) -> None:
        blobs, self.blobs = self.blobs, []
        for store in (BLOBS, UNDO_DATA):
            if rows := [row for row in blobs if blob_table(kind=row[2]) == store]:
                self.warehouse.insert(store, frame(store, rows))
        while self.expired:
            (_, store), where = self.expired.popitem()
            self.warehouse.delete(store, where)
