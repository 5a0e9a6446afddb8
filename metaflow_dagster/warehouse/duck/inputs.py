"""How values and frames reach a statement."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import duckdb
import polars as pl

from metaflow_dagster.warehouse.names import numbered

_NOTHING = pl.DataFrame(schema={"c0": pl.Boolean})


@dataclass
class Inputs:
    """The values and frames that one statement takes."""

    values: list[object] = field(default_factory=list)
    frames: list[pl.DataFrame] = field(default_factory=list)

    def value(self, value: object) -> str:
        self.values.append(value)
        return f"${len(self.values)}"

    def frame(self, frame: pl.DataFrame) -> str:
        """The name of a view of the frame, whose columns are c0, c1 and so on."""
        untyped = pl.Null in frame.dtypes  # DuckDB cannot read such a column
        self.frames.append(numbered(frame).cast({pl.Null: pl.Boolean}) if untyped else numbered(frame))
        return _view_name(len(self.frames) - 1)


class _Slot:
    """Hides that a frame is Polars', or DuckDB would read it through PyArrow."""

    frame = _NOTHING

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self.frame.__arrow_c_stream__()


class FrameViews:
    """Views whose frames are swapped. DuckDB would keep a frame of a view of its own until the transaction's end."""

    def __init__(self, cursor: duckdb.DuckDBPyConnection) -> None:
        self._cursor = cursor
        self._slots: list[_Slot] = []

    def forget(self) -> None:
        """A rollback may have dropped the views."""
        self._slots = []

    @contextmanager
    def showing(self, frames: Sequence[pl.DataFrame]) -> Iterator[None]:
        while len(self._slots) < len(frames):
            self._cursor.register(_view_name(len(self._slots)), slot := _Slot())
            self._slots.append(slot)
        slots = self._slots[: len(frames)]
        try:
            for slot, frame in zip(slots, frames, strict=True):
                slot.frame = frame
            yield
        finally:
            for slot in slots:
                slot.frame = _NOTHING


def _view_name(position: int) -> str:
    return f"_mfd_frame_{position}"
