"""What feeds each field of the conformed rows."""

from dataclasses import dataclass

from metaflow_dagster.conform.conversion import Conversion
from metaflow_dagster.conform.formulas import Formula
from metaflow_dagster.frames.reading import SourceColumn
from metaflow_dagster.metadata.column_types import TEXT, ColumnType
from metaflow_dagster.metadata.specs import ColumnSpec, TableSpec


@dataclass(frozen=True, eq=False)
class Feed:
    """A source column, a formula or, with neither, NULL."""

    field: str
    column: str  # as a message names it
    conversion: Conversion
    position: int | None = None
    formula: Formula | None = None
    key: bool = False
    sensitive: bool = False
    normalize: tuple[str, ...] = ()

    @property
    def positions(self) -> tuple[int, ...]:
        return self.formula.positions if self.formula else () if self.position is None else (self.position,)

    @property
    def absent(self) -> bool:
        return self.position is None and self.formula is None


@dataclass(frozen=True)
class BoundColumn:
    spec: ColumnSpec  # with its type
    feeds: tuple[Feed, ...]  # one; for a reference, one per part of its parent's key


def conversion_for(
    table: TableSpec, target: ColumnType = TEXT, formats: tuple[str, ...] = (), source: SourceColumn | None = None
) -> Conversion:
    """The path's {date} is an effective time, which is in UTC already."""
    if source and source.notation:
        return Conversion(target, formats, source.notation.decimal, source.notation.timezone, source.canonical)
    if table.dataset is None or (source and source.origin == "date"):
        return Conversion(target, formats)
    canonical = source is not None and (source.canonical or (source.type or TEXT).kind != "text")
    return Conversion(target, formats, table.dataset.decimal, table.dataset.timezone, canonical)
