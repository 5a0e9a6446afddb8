"""Bookkeeping that waits for a commit which several loads share, and is then written in a few statements."""

from dataclasses import dataclass, field

from metaflow_dagster.ledger.format import BLOBS, LOADS, RUN_COLUMNS, frame, load_row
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
    expired: dict[object, Where] = field(default_factory=dict)  # blobs to delete; an entry covers those it replaces
    spoilt: bool = False  # a load has failed, and only a rollback of them all takes back what it wrote

    def write_records(self) -> None:
        if records := self.records:
            self.records = []
            rows = [(*load_row(load, before, load.id), *run) for load, before, *run in records]
            self.warehouse.insert(LOADS, frame(LOADS, rows, RUN_COLUMNS))

    def write_blobs(self) -> None:
        if blobs := self.blobs:
            self.blobs = []
            self.warehouse.insert(BLOBS, frame(BLOBS, blobs))
        while self.expired:
            self.warehouse.delete(BLOBS, self.expired.popitem()[1])
