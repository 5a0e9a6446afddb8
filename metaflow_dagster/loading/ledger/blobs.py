"""Frames that the ledger keeps as Parquet, because they are written with each load and seldom read."""

import io
from collections.abc import Callable, Iterator
from typing import Literal

import polars as pl

from metaflow_dagster.loading.ledger.format import BLOBS, frame
from metaflow_dagster.loading.ledger.ledger import of_table
from metaflow_dagster.metadata.column_types import BIGINT, BINARY
from metaflow_dagster.warehouse.base import Condition, Warehouse, Where

# `rows` and `entries`: the table's rows and journal entries as they were before a load. `keys`: every key that was
# given. `retired`: keys of versions that vanished. `window`: hashes of the rows that a watermark will read again.
BlobKind = Literal["rows", "entries", "keys", "retired", "window"]

_PART_BYTES = 32 * 2**20
_PLACE = {"load_id": BIGINT, "part": BIGINT}


class Blobs:
    """One table's blobs, as one load reads and writes them."""

    def __init__(self, warehouse: Warehouse, table: str, load_id: int) -> None:
        self._warehouse, self._table, self._load_id = warehouse, table, load_id
        self._parts = 0
        self._waiting: list[tuple[str, int, BlobKind, int, bytes]] = []

    def put(self, kind: BlobKind, rows: pl.DataFrame) -> None:
        if rows.is_empty():
            return
        for part in rows.iter_slices(max(1, int(rows.height * _PART_BYTES / max(rows.estimated_size(), 1)))):
            self._parts += 1
            self._waiting.append((self._table.casefold(), self._load_id, kind, self._parts, _parquet(part)))
            if sum(len(row[-1]) for row in self._waiting) > _PART_BYTES // 4:
                self.flush()

    def flush(self) -> None:
        if self._waiting:
            self._warehouse.insert(BLOBS, frame(BLOBS, self._waiting))
            self._waiting = []

    def get(self, kind: BlobKind, load_id: int | None = None) -> Iterator[pl.DataFrame]:
        """Oldest first; of all loads, unless one is named."""
        return (rows for _, rows in self._each(kind, load_id))

    def rewrite(self, kind: BlobKind, change: Callable[[int, pl.DataFrame], pl.DataFrame]) -> None:
        for place, rows in self._each(kind, None):
            changed = change(place["load_id"].item(), rows)
            if not changed.equals(rows):
                parquet = pl.Series("parquet", [_parquet(changed)], pl.Binary)
                row = place.with_columns(parquet, table_name=pl.lit(self._table.casefold()))
                self._warehouse.update(BLOBS, row, on=["table_name", *_PLACE])

    def forget_undo(self, load_id: int) -> None:
        """Of this load and earlier ones. Its window stays, since undoing the next load goes back to it."""
        self.flush()
        for kinds, last in ((("rows", "entries"), load_id), (("window",), load_id - 1)):
            self._delete(Condition("kind", "in", kinds), Condition("load_id", "<=", last))

    def discard(self, kind: BlobKind) -> None:
        """Those that this load has put."""
        self.flush()
        self._delete(Condition("kind", "=", kind), Condition("load_id", "=", self._load_id))

    def forget_undone(self, load_id: int) -> None:
        self._delete(Condition("kind", "in", ("rows", "entries", "window")), Condition("load_id", "=", load_id))

    def _delete(self, *where: Condition) -> None:
        self._warehouse.delete(BLOBS, [of_table(self._table), *where])

    def _each(self, kind: BlobKind, load_id: int | None) -> Iterator[tuple[pl.DataFrame, pl.DataFrame]]:
        self.flush()
        where: Where = [of_table(self._table), Condition("kind", "=", kind)]
        if load_id is not None:
            where = [*where, Condition("load_id", "=", load_id)]
        for place in self._warehouse.read(BLOBS, _PLACE, where).sort(*_PLACE).iter_slices(1):
            exactly = [Condition(name, "=", place[name].item()) for name in _PLACE]
            parquet = self._warehouse.read(BLOBS, {"parquet": BINARY}, [*where, *exactly]).item()
            yield place, pl.read_parquet(io.BytesIO(parquet))


def _parquet(rows: pl.DataFrame) -> bytes:
    buffer = io.BytesIO()
    rows.write_parquet(buffer, compression="lz4", statistics=False)
    return buffer.getvalue()
