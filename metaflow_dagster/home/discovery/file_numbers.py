"""Tells how a set of files writes its numbers: the decimal mark, the forms of accounts, and floating-point noise."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

import polars as pl

from metaflow_dagster.conform.conversion import Conversion
from metaflow_dagster.conform.converter import convert
from metaflow_dagster.conform.inference import sound_chunks
from metaflow_dagster.conform.numbers import declared_shape
from metaflow_dagster.conform.quick_numbers import with_minus
from metaflow_dagster.frames.names import source_field
from metaflow_dagster.frames.reading import Reading, SourceColumn
from metaflow_dagster.metadata.column_types import DOUBLE, MAX_PRECISION, ColumnType

_USUAL_SCALE = 8  # a number with more decimals may be a double in print
_DOUBLE_DIGITS = 15
_VALUE = pl.col("v")


@dataclass
class Spelling:
    """What the values of one column of text show."""

    marks: set[str] = field(default_factory=lambda: {".", ","})  # the decimal marks under which all are numbers
    found: set[str] = field(default_factory=set)  # which of the two marks occur
    signs: set[str] = field(default_factory=set)  # the currency signs
    plain: bool = True  # all can be read with no `decimal`
    accounts: bool = False  # one has brackets, a currency sign, a plus, or a minus at the end

    def note(self, values: pl.Series) -> None:
        frame = values.to_frame("v")
        if not (self.plain and values.str.contains(r"^-?[0-9]+(\.[0-9]+)?$").all()):
            self.plain, frame = False, frame.select(_plain_signs(_VALUE))
            self.accounts |= (frame["v"] != values).any()
            self.signs |= set(values.str.extract(r"([A-Z]*\p{Sc})").drop_nulls().unique())
        if not values.str.contains("[0-9]").all():
            self.marks.clear()
        self.marks = {mark for mark in self.marks if frame["v"].str.contains(f"^{declared_shape(mark)}$").all()}
        self.found |= {mark for mark in ".," if values.str.contains(mark, literal=True).any()}

    @property
    def shows(self) -> str | None:
        """The decimal mark, if only one fits. Points alone never show a comma: `10.100.200.250` may be an address."""
        return None if len(self.marks) != 1 or self.found == {"."} != self.marks else min(self.marks)

    @property
    def is_ambiguous(self) -> bool:
        """As `1.250` is."""
        return len(self.marks) == 2 and bool(self.found)

    @property
    def is_amount(self) -> bool:
        """`(5)` or `612 345 678` alone may be a code, and two currencies would be mixed up without their signs."""
        return bool(self.marks) and (self.plain or bool(self.found or self.signs)) and len(self.signs) < 2


def spellings(reading: Reading, positions: Collection[int]) -> dict[int, Spelling]:
    """Those of the columns that have values, all of which are numbers under some decimal mark."""
    found = {at: Spelling() for at in positions}
    filled = set()
    for chunk in sound_chunks(reading):
        for at, spelling in found.items():
            values = chunk[source_field(at)].drop_nulls()
            for some in (values.head(20), values.slice(20)):
                if spelling.marks and len(some):
                    spelling.note(some.unique())
                    filled.add(at)
    return {at: spelling for at, spelling in found.items() if at in filled and spelling.marks}


def decimal_mark(columns: Collection[Spelling]) -> str | None:
    """The mark to declare, if a column needs one declared: the one that more of the columns show."""
    amounts = [column for column in columns if column.is_amount]
    points, commas = (sum(column.shows == mark for column in amounts) for mark in ".,")
    if all(column.plain for column in amounts):
        return None
    if points == commas:
        return None if points or any(column.is_ambiguous for column in amounts) else "."
    return "." if points > commas else ","


def _plain_signs(text: pl.Expr) -> pl.Expr:
    return with_minus(text).str.strip_prefix("+")


@dataclass(frozen=True)
class WithPlainSigns:
    """A reading in which some columns have lost their currency signs and brackets, so that types can be inferred."""

    reading: Reading
    positions: Collection[int]

    @property
    def place(self) -> str:
        return self.reading.place

    @property
    def columns(self) -> tuple[SourceColumn, ...]:
        return self.reading.columns

    def chunks(self) -> Iterator[pl.DataFrame]:
        fields = pl.col(map(source_field, self.positions))
        return (chunk.with_columns(_plain_signs(fields)) for chunk in self.reading.chunks())

    def locate(self, records: Sequence[int]) -> list[str]:
        return self.reading.locate(records)


def without_noise(reading: Reading, types: dict[int, ColumnType], mark: str | None) -> dict[int, ColumnType]:
    """Better types for the decimals that owe their scale to printed doubles.

    `0.30000000000000004` needs one decimal. `0.3333333333333333` is no exact number at all, and gets a double.
    """
    fine = {at: list[pl.Series]() for at, kind in types.items() if kind.kind == "decimal" and kind.scale > _USUAL_SCALE}
    for chunk in sound_chunks(reading) if fine else ():
        for at, pieces in fine.items():
            pieces.append(chunk[source_field(at)].drop_nulls().unique())
    better = {}
    for at, pieces in fine.items():
        values = pl.concat(pieces)
        digits = values.str.replace_all("[^0-9]", "").str.strip_chars("0").str.len_bytes()
        if (digits >= _DOUBLE_DIGITS).any():
            values = values.gather(digits.arg_sort(descending=True))
            conversion = Conversion(DOUBLE, decimal=mark, canonical=reading.columns[at].canonical)
            candidates = (replace(conversion, type=kind) for kind in _coarser(types[at]))
            better[at] = next((each.type for each in candidates if _all_convert(values, each)), types[at])
    return better


def _coarser(kind: ColumnType) -> Iterator[ColumnType]:
    for scale in range(_USUAL_SCALE + 1):
        yield replace(kind, precision=min(kind.whole_digits + scale, MAX_PRECISION), scale=scale)
    yield DOUBLE


def _all_convert(values: pl.Series, conversion: Conversion) -> bool:
    return all(convert(some, conversion).unfit is None for some in (values.head(50), values))
