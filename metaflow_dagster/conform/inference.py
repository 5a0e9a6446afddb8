"""Infers the type of a column that declares none, and widens a stored type to hold a new delivery.

An inferred type is the narrowest that loses nothing, judged on every value of the delivery. A type is taken only where
the text is how that type is written, so `007`, `+44` and `1E5` stay text.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import reduce

import polars as pl

from metaflow_dagster.conform.conversion import Conversion
from metaflow_dagster.conform.converter import convert
from metaflow_dagster.conform.vectorized import plain_number_text
from metaflow_dagster.frames.names import PROBLEM, source_field
from metaflow_dagster.frames.reading import Reading
from metaflow_dagster.frames.text import as_text
from metaflow_dagster.metadata.column_types import (
    BIGINT,
    BOOLEAN,
    DATE,
    DOUBLE,
    INT,
    MAX_PRECISION,
    TEXT,
    TIME,
    TIMESTAMP,
    ColumnType,
)

NO_VALUES = INT  # widens to every other number and to text, so the first values still decide

_NUMBER = r"(?:0|-?[1-9][0-9]*|-?(?:0|[1-9][0-9]*)\.[0-9]+)"
_SCIENTIFIC = rf"{_NUMBER}|-?[1-9]\.[0-9]+[eE][+-]?[0-9]{{1,3}}|-?[1-9]e[+-][0-9]{{1,3}}"
_DAY, _CLOCK = "[0-9]{4}-[0-9]{2}-[0-9]{2}", r"[0-9]{2}:[0-9]{2}:[0-9]{2}(?:\.[0-9]+)?"
_PATTERNS = {BOOLEAN: "true|false", DATE: _DAY, TIMESTAMP: f"{_DAY}(?: {_CLOCK})?", TIME: _CLOCK}
_CANONICAL_PATTERNS = _PATTERNS | {TIMESTAMP: f"{_DAY}(?:[ T]{_CLOCK})?"}
_STARTS_A_NUMBER = re.compile(r"-?[0-9][^-:]*(?:[eE]-[0-9]+)?")


@dataclass
class TypeEvidence:
    """The types that one column has needed in the chunks so far. The conversion's own type is not used."""

    conversion: Conversion
    stored: ColumnType | None
    as_written: bool = False  # whether the stored value must give back its text: 1.10 beside 1.1 is then no number
    needs: set[ColumnType] = field(default_factory=set)

    @property
    def type(self) -> ColumnType:
        """The narrowest type that holds the stored one and all the chunks so far."""
        needs = sorted(self.needs, key=str)
        if self.as_written and len({_spelling_of(kind) for kind in filter(None, [self.stored, *needs])}) > 1:
            return TEXT
        return reduce(widen, needs, self.stored or needs[0]) if needs else self.stored or NO_VALUES

    @property
    def is_text(self) -> bool:
        """Whether the column is text already, so that no later value can change its type."""
        return self.stored == TEXT or TEXT in self.needs

    @property
    def may_be_double(self) -> bool:
        """Whether some chunks need a double and others a long decimal, whose values a double may yet hold."""
        numbers = all(need.kind in (*EXACT_NUMBERS, "double") for need in self.needs)
        return numbers and DOUBLE in self.needs and self.type == TEXT and DOUBLE.holds(self.stored or DOUBLE)


def infer_types(reading: Reading, columns: Mapping[int, TypeEvidence]) -> dict[int, ColumnType]:
    """Reads the delivery, and gives each column's type by source position. Each holds the stored type."""
    for values, evidence in _undecided_values(reading, columns):
        needed = _type_of_chunk(values, evidence.conversion, evidence.stored)
        evidence.needs.add(
            needed if not evidence.as_written or _round_trips(values, evidence.conversion, needed) else TEXT
        )
    doubtful = {
        at: TypeEvidence(evidence.conversion, None) for at, evidence in columns.items() if evidence.may_be_double
    }
    for values, evidence in _undecided_values(reading, doubtful):
        evidence.needs.add(DOUBLE if _converts(values, evidence.conversion, DOUBLE) else TEXT)
    return {at: evidence.type for at, evidence in {**columns, **doubtful}.items()}


def widened_type(stored: ColumnType | None, needed: ColumnType, reading: Reading, position: int) -> ColumnType:
    """Widens a stored type for a typed source column. Between a double and an exact number, its values decide.

    A function, pandas or SQLite gives one column as whole numbers in one read and as doubles in the next.
    """
    wider = widen(stored, needed)
    if stored is None or wider != TEXT or not {stored.kind, needed.kind} <= {"double", *EXACT_NUMBERS}:
        return wider
    conversion, wider = Conversion(TEXT, canonical=True), stored
    for chunk in well_formed_chunks(reading):
        values = chunk[source_field(position)].drop_nulls().cast(pl.String)
        if values.len() and not _converts(values, conversion, wider):
            wider = (
                TEXT if wider == DOUBLE else widen(wider, _number_type(_without_exponents(values), conversion, None))
            )
        if wider == TEXT:
            break
    return wider


def _without_exponents(numbers: pl.Series) -> pl.Series:
    scientific = numbers.filter(numbers.str.contains(r"^[-.0-9]+e[+-]?[0-9]+$")).unique()
    return numbers.replace({text: format(Decimal(text), "f") for text in scientific})


def _spelling_of(kind: ColumnType) -> tuple[str, int]:
    """Gives something that is equal for two types if they write a value in the same way."""
    return ("number" if kind.kind in EXACT_NUMBERS else kind.kind), kind.scale


def _round_trips(values: pl.Series, conversion: Conversion, kind: ColumnType) -> bool:
    """Tells whether converting the texts to this type and back gives the same texts."""
    if kind in (TEXT, DOUBLE):
        return kind == TEXT
    typed = convert(values, replace(conversion, type=kind)).values
    return typed.to_frame("v").select(as_text(pl.col("v"), typed.dtype)).to_series().equals(values)


def well_formed_chunks(reading: Reading) -> Iterator[pl.DataFrame]:
    """Yields the chunks without the records that have a problem, whose values may be in the wrong columns."""
    for chunk in reading.chunks():
        yield chunk.filter(pl.col(PROBLEM).is_null()) if PROBLEM in chunk else chunk


def _undecided_values(
    reading: Reading, columns: Mapping[int, TypeEvidence]
) -> Iterator[tuple[pl.Series, TypeEvidence]]:
    """Yields the values of each chunk of each column, until all the columns are known to be text."""
    chunks = well_formed_chunks(reading)
    while unsettled := {at: evidence for at, evidence in columns.items() if not evidence.is_text}:
        if (chunk := next(chunks, None)) is None:
            return
        for at, evidence in unsettled.items():
            values = chunk[source_field(at)]
            if values.null_count() < len(values):
                yield values.drop_nulls() if values.has_nulls() else values, evidence


def _type_of_chunk(values: pl.Series, conversion: Conversion, stored: ColumnType | None) -> ColumnType:
    if stored and _stored_type_fits(stored, values, conversion):
        return stored
    first = values[0]
    for candidate, pattern in (_CANONICAL_PATTERNS if conversion.canonical else _PATTERNS).items():
        if re.fullmatch(pattern, first) and _all_match(values, pattern) and _converts(values, conversion, candidate):
            return candidate
    return _number_type(values, conversion, stored) if _STARTS_A_NUMBER.fullmatch(first) else TEXT


def _stored_type_fits(stored: ColumnType, values: pl.Series, conversion: Conversion) -> bool:
    """Tells whether the stored type holds the values. Other spellings of them must not turn the column into text."""
    if stored.kind in EXACT_NUMBERS:
        return False
    if stored.kind == "double" and values.str.contains(r"^\+|^-?0[0-9]").any():
        return False
    if stored.kind == "boolean":
        return _all_match(values, "(?i:true|false)")
    return _converts(values, conversion, stored)


def _number_type(values: pl.Series, conversion: Conversion, stored: ColumnType | None) -> ColumnType:
    plain = values.to_frame("v").select(plain_number_text(pl.col("v"), conversion)).to_series()
    if plain.has_nulls():
        return TEXT
    if not _all_match(plain, _NUMBER):
        return DOUBLE if _all_match(plain, _SCIENTIFIC) and _converts(values, conversion, DOUBLE) else TEXT
    needed = _exact_type(plain)
    if stored and stored.kind in EXACT_NUMBERS and (stored.holds(needed) or _fits(plain, stored)):
        return stored
    return needed


def _exact_type(plain: pl.Series) -> ColumnType:
    """Gives the integer or decimal type for plain numbers. A decimal gets room for at least an int's digits."""
    for integer, dtype in ((INT, pl.Int32), (BIGINT, pl.Int64)):
        if not plain.cast(dtype, strict=False).has_nulls():
            return integer
    digits = pl.col("v").str.strip_prefix("-")
    whole = digits.str.find(".", literal=True).fill_null(digits.str.len_bytes()).cast(pl.Int64)
    scale = (digits.str.len_bytes() - whole - 1).clip(0)
    most_whole, most_scale = plain.to_frame("v").select(whole.max().alias("whole"), scale.max()).row(0)
    roomy = decimal_or_text(max(most_whole, INT.whole_digits), most_scale)
    return roomy if roomy != TEXT else decimal_or_text(most_whole, most_scale)


def _fits(plain: pl.Series, stored: ColumnType) -> bool:
    return convert(plain, Conversion(stored)).failures is None


def _all_match(values: pl.Series, pattern: str) -> bool:
    return values.str.contains(f"^(?:{pattern})$").all()


def _converts(values: pl.Series, conversion: Conversion, candidate: ColumnType) -> bool:
    """Tells whether every value converts. The first few are tried first, since most columns fail on those."""
    conversion = replace(conversion, type=candidate)
    parts = (values.head(100), values) if len(values) > 10_000 else (values,)
    return all(convert(part, conversion).failures is None for part in parts)


EXACT_NUMBERS = ("int", "bigint", "decimal")


def widen(stored: ColumnType | None, needed: ColumnType) -> ColumnType:
    """Gives the narrowest type that holds both, which is text if no other does.

    No other type holds bytes, so a binary column stays one, and bytes go into any other as hexadecimal text.
    """
    if stored is None:
        return needed
    if stored.holds(needed):
        return stored
    if needed.holds(stored):
        return needed
    if stored.kind in EXACT_NUMBERS and needed.kind in EXACT_NUMBERS:
        return decimal_or_text(max(stored.whole_digits, needed.whole_digits), max(stored.scale, needed.scale))
    return stored if stored.kind == "binary" else TEXT


def decimal_or_text(whole_digits: int, scale: int) -> ColumnType:
    """Gives the decimal type with these digits, or text if that is more than a decimal can have."""
    precision = whole_digits + scale
    return ColumnType("decimal", precision=precision, scale=scale) if precision <= MAX_PRECISION else TEXT
