"""Frames that the ledger keeps as Parquet, because they are written with each load and seldom read."""

import io
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

import polars as pl

from metaflow_dagster.ledger.deferred import DeferredWrites
from metaflow_dagster.ledger.format import UNDO_KINDS, blob_table
from metaflow_dagster.ledger.ledger import of_table
from metaflow_dagster.metadata.column_types import BIGINT, BINARY
from metaflow_dagster.warehouse.base import Condition, Warehouse, Where

# `rows` and `entries`: the table's rows and journal entries as they were before a load. `keys`: every key that was
# given. `retired`: keys of versions that vanished. `window`: hashes of the rows that a watermark will read again.
# `left_out`: hashes of the keys that a source with a watermark has, and whose rows were bad.
# `hashed`: the business key behind every hash key that was given.
BlobKind = Literal["rows", "entries", "keys", "retired", "window", "left_out", "hashed"]

_PART_BYTES = 32 * 2**20
# DuckDB reads 2,048 values at once, so a larger part is stored in pieces, numbered on from its own number times _SPLIT.
_PIECE_BYTES = 2**14
_SPLIT = 2**32
_PLACE = {"load_id": BIGINT, "part": BIGINT}


class Blobs:
    """One table's blobs, as one load reads and writes them."""

    def __init__(self, warehouse: Warehouse, table: str, load_id: int, shared: DeferredWrites | None = None) -> None:
        self._warehouse, self._table, self._load_id = warehouse, table, load_id
        self._parts = 0
        self.keeps_undo_data = True
        self._waiting = shared or DeferredWrites(warehouse)

    def put(self, kind: BlobKind, rows: pl.DataFrame) -> None:
        """Stores rows under this load. They are written with the next `flush`."""
        if rows.is_empty() or (kind in UNDO_KINDS and not self.keeps_undo_data):
            return
        for part in rows.iter_slices(max(1, int(rows.height * _PART_BYTES / max(rows.estimated_size(), 1)))):
            self._parts += 1
            self._add(kind, self._load_id, self._parts, part)

    def _add(self, kind: BlobKind, load_id: int, part: int, rows: pl.DataFrame) -> None:
        parquet, table = _parquet(rows), self._table.casefold()
        first = part * _SPLIT if len(parquet) > _PIECE_BYTES else part
        for number, start in enumerate(range(0, len(parquet), _PIECE_BYTES), first):
            self._waiting.blobs.append((table, load_id, kind, number, parquet[start : start + _PIECE_BYTES]))
        if len(self._waiting.blobs) * _PIECE_BYTES > _PART_BYTES // 4:
            self.flush()

    def flush(self) -> None:
        self._waiting.write_blobs()

    def get(self, kind: BlobKind, load_id: int | None = None) -> Iterator[pl.DataFrame]:
        """Reads the frames of one kind, oldest first: those of all loads, unless one is named."""
        return (self._read(kind, pieces) for _, _, pieces in self._parts_of(kind, load_id))

    def rewrite(self, kind: BlobKind, change: Callable[[int, pl.DataFrame], pl.DataFrame]) -> None:
        """Replaces each stored frame of this kind by what `change` makes of it. `change` also gets the load's id."""
        for load_id, part, pieces in self._parts_of(kind, None):
            rows = self._read(kind, pieces)
            if not (changed := change(load_id, rows)).equals(rows):
                self._warehouse.delete(blob_table(kind), pieces)
                self._add(kind, load_id, part, changed)
        self.flush()

    def forget_undo(self, load_id: int, window_of: int | None = None) -> None:
        """Deletes, with the next flush, the undo data of this load and earlier ones.

        Its window stays, since undoing the next load goes back to it.
        With several sources, that is the window of the first source's last load, `window_of`.
        """
        for kinds, last in ((UNDO_KINDS, load_id), (("window", "left_out"), (window_of or load_id) - 1)):
            where = [of_table(self._table), Condition("kind", "in", kinds), Condition("load_id", "<=", last)]
            self._waiting.expired[self._table, blob_table(kinds[0])] = where

    def discard(self, kind: BlobKind) -> None:
        """Deletes the blobs of one kind that this load has put."""
        self._delete([kind], Condition("load_id", "=", self._load_id))

    def forget(self, *kinds: BlobKind) -> None:
        """Deletes the blobs of these kinds, of all loads."""
        self._delete(kinds)

    def forget_undone(self, load_id: int) -> None:
        """Deletes the undo data and the watermark's data of a load that has been undone."""
        self._delete([*UNDO_KINDS, "window", "left_out"], Condition("load_id", "=", load_id))

    def _delete(self, kinds: Sequence[str], *where: Condition) -> None:
        self.flush()
        for store in sorted(set(map(blob_table, kinds))):
            self._warehouse.delete(store, [of_table(self._table), Condition("kind", "in", tuple(kinds)), *where])

    def _parts_of(self, kind: BlobKind, load_id: int | None) -> Iterator[tuple[int, int, Where]]:
        """Lists the stored frames of one kind: each one's load and number, and the condition that finds its pieces."""
        self.flush()
        where = [of_table(self._table), Condition("kind", "=", kind)]
        chosen = where if load_id is None else [*where, Condition("load_id", "=", load_id)]
        piece = pl.col("part")
        number = pl.when(piece < _SPLIT).then(piece).otherwise(piece // _SPLIT).alias("number")
        parts = self._warehouse.read(blob_table(kind), _PLACE, chosen).group_by("load_id", number)
        for load, part, first, last in sorted(parts.agg(first=piece.min(), last=piece.max()).rows()):
            span = Condition("load_id", "=", load), Condition("part", ">=", first), Condition("part", "<=", last)
            yield load, part, [*where, *span]

    def _read(self, kind: BlobKind, pieces: Where) -> pl.DataFrame:
        stored = self._warehouse.read(blob_table(kind), {"part": BIGINT, "parquet": BINARY}, pieces).sort("part")
        return pl.read_parquet(io.BytesIO(b"".join(stored["parquet"])))


def _parquet(rows: pl.DataFrame) -> bytes:
    buffer = io.BytesIO()
    rows.write_parquet(buffer, compression="zstd", compression_level=1, statistics=False)
    return buffer.getvalue()
