"""Gets names, values and frames into a statement: quoted, as parameters, and as views."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import duckdb
import polars as pl

from metaflow_dagster.metadata.sql import double_quoted
from metaflow_dagster.warehouse.names import numbered, split, storable

# DuckDB would name the database after its file, and then find a schema of that name ambiguous.
DATABASE = "_mfd_warehouse"

_NOTHING = pl.DataFrame(schema={"c0": pl.Boolean})


def quoted(name: str) -> str:
    return double_quoted(storable(name))


def qualified(table: str) -> str:
    """Quotes `schema.name`, with the database before it."""
    schema, name = split(table)
    return f"{DATABASE}.{quoted(schema)}.{quoted(name)}"


def literal(text: str) -> str:
    """Quotes text for a statement that takes no parameters."""
    return "'" + text.replace("'", "''").replace("\0", "\N{REPLACEMENT CHARACTER}") + "'"


@dataclass
class Inputs:
    """The values and frames that one statement takes."""

    values: list[object] = field(default_factory=list)
    frames: list[pl.DataFrame] = field(default_factory=list)

    def value(self, value: object) -> str:
        """Adds a parameter, and gives its placeholder."""
        self.values.append(value)
        return f"${len(self.values)}"

    def frame(self, frame: pl.DataFrame) -> str:
        """Adds a frame, and gives the name of a view of it, whose columns are c0, c1 and so on."""
        untyped = pl.Null in frame.dtypes  # DuckDB cannot read such a column
        self.frames.append(numbered(frame).cast({pl.Null: pl.Boolean}) if untyped else numbered(frame))
        return _view_name(len(self.frames) - 1)


class _Slot:
    """Holds the frame behind a view. It hides that the frame is Polars', or DuckDB would read it through PyArrow."""

    frame = _NOTHING

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self.frame.__arrow_c_stream__()


class FrameViews:
    """The views through which a cursor reads frames.

    They are used again with other frames. If each frame had its own, DuckDB would keep it until the transaction's end.
    """

    def __init__(self, cursor: duckdb.DuckDBPyConnection) -> None:
        self._cursor = cursor
        self._slots: list[_Slot] = []

    def forget(self) -> None:
        """Has the views registered again, since a rollback may have dropped them."""
        self._slots = []

    @contextmanager
    def binding(self, frames: Sequence[pl.DataFrame]) -> Iterator[None]:
        """Puts the frames behind the views for the length of the block."""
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
