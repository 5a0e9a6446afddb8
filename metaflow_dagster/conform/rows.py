"""Conforms one chunk: filters it, converts its values and sets the bad rows apart."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import polars as pl

from metaflow_dagster.conform import bad_rows
from metaflow_dagster.conform.bad_rows import COLUMN, KEYED, REASON, Reasons
from metaflow_dagster.conform.binding import BoundField
from metaflow_dagster.conform.converter import convert_remaining
from metaflow_dagster.conform.expressions import BoundExpression
from metaflow_dagster.conform.normalizing import normalize
from metaflow_dagster.conform.vectorized import first_attempt
from metaflow_dagster.frames.dtypes import dtype_of
from metaflow_dagster.frames.names import CHANGED_AT, DELETE, PROBLEM, RECORD, SEQUENCE, source_field
from metaflow_dagster.frames.text import as_text
from metaflow_dagster.metadata.column_types import TEXT

Problems = list[tuple[BoundField | None, pl.DataFrame]]  # frames of reasons, the gravest first, each with its field


@dataclass(frozen=True)
class Conformed:
    """A conformed chunk: its good rows and its bad ones."""

    rows: pl.DataFrame  # RECORD, a field per column or part of a reference, and any of DELETE, CHANGED_AT and SEQUENCE
    bad: pl.DataFrame  # RECORD, `column`, `reason`, the business key's fields, and `keyed`: the key could be read


@dataclass(frozen=True)
class Conformer:
    """Turns the chunks of one delivery into rows with the table's fields and types."""

    fields: tuple[BoundField, ...]
    where: BoundExpression | None
    deletes: BoundExpression | None
    has_delete_flag: bool
    has_columns: bool
    reasons: Reasons
    stores_nul: bool = True

    def conform(self, chunk: pl.DataFrame) -> Conformed:
        """Conforms a chunk. Each step adds the bad rows that it finds to `found`, and they are taken out at the end."""
        found: Problems = [(None, bad_rows.malformed(chunk))] if PROBLEM in chunk else []
        if not self.has_columns:
            found.append((None, bad_rows.without_values(chunk)))
        chunk = self._filtered(chunk, found)
        deleted = self._deleted(chunk, found)
        rows = pl.DataFrame([chunk[RECORD], *self._values(chunk, found), *deleted])
        rows = rows if self.stores_nul else self._without_nul(chunk, rows, found)
        found += self._without_key_or_time(rows)
        rows = self._with_sortable_sequence(rows, found)
        found = [
            (field, each) for field, reasons in found if (each := self._except_on_deletes(field, reasons, rows)).height
        ]
        if not found:
            return Conformed(rows, self._no_bad_rows)
        bad = self._bad_rows(chunk, rows, found)
        return Conformed(rows.filter(~pl.col(RECORD).is_in(bad[RECORD].implode())), bad)

    @cached_property
    def _key(self) -> list[BoundField]:
        return [field for field in self.fields if field.key]

    @cached_property
    def _no_bad_rows(self) -> pl.DataFrame:
        key = {field.name: dtype_of(field.conversion.type) for field in self._key}
        return pl.DataFrame(schema={RECORD: pl.Int64, COLUMN: pl.String, REASON: pl.String, **key, KEYED: pl.Boolean})

    def _filtered(self, chunk: pl.DataFrame, found: Problems) -> pl.DataFrame:
        """Applies `where`. Bad rows stay, since the condition cannot be trusted on them and their keys are needed."""
        if self.where is None:
            return chunk
        keep = self._evaluate(self.where, chunk, None, found).fill_null(False)
        for _, reasons in found:
            keep |= chunk[RECORD].is_in(reasons[RECORD].implode())
        return chunk.filter(keep)

    def _deleted(self, chunk: pl.DataFrame, found: Problems) -> list[pl.Series]:
        """Gives the DELETE field, if the table has one."""
        if self.deletes:
            return [self._evaluate(self.deletes, chunk, None, found).fill_null(False).alias(DELETE)]
        return [pl.repeat(False, len(chunk), eager=True).alias(DELETE)] if self.has_delete_flag else []

    def _evaluate(
        self, expression: BoundExpression, chunk: pl.DataFrame, field: BoundField | None, found: Problems
    ) -> pl.Series:
        evaluated = expression.evaluate(chunk)
        if evaluated.failed is not None:
            found.append(
                (
                    field,
                    self.reasons.expression_failed(
                        chunk, expression, evaluated.failed, field.column if field else None
                    ),
                )
            )
        return evaluated.values

    def _values(self, chunk: pl.DataFrame, found: Problems) -> Iterator[pl.Series]:
        """Yields the converted values of each field. The first attempts of all the fields run in one Polars query."""
        given = {field: _normalized(field, self._source_values(field, chunk, found)) for field in self.fields}
        changing = {field: values for field, values in given.items() if _needs_converting(field, values)}
        attempts = (first_attempt(f.name, values.dtype, f.conversion).alias(f.name) for f, values in changing.items())
        tried = pl.DataFrame(list(changing.values())).select(attempts)
        for field, values in given.items():
            if field in changing:
                converted = convert_remaining(values, tried[field.name], field.conversion, self.reasons.masks(field))
                found += (
                    []
                    if converted.failures is None
                    else [(field, self.reasons.not_converted(chunk, field, converted.failures))]
                )
                values = converted.values if values.dtype == pl.String else _normalized(field, converted.values)
            yield values

    def _source_values(self, field: BoundField, chunk: pl.DataFrame, found: Problems) -> pl.Series:
        if field.expression:
            return self._evaluate(field.expression, chunk, field, found).alias(field.name)
        if field.position is None:
            return pl.Series(field.name, dtype=dtype_of(field.conversion.type)).clear(len(chunk))
        return chunk[source_field(field.position)].alias(field.name)

    def _without_nul(self, chunk: pl.DataFrame, rows: pl.DataFrame, found: Problems) -> pl.DataFrame:
        """Treats text with a NUL character as a value that does not convert."""
        has_nul = rows.select(pl.col(pl.String).str.contains("\0", literal=True))
        for field in self.fields:
            if field.name in has_nul and (with_nul := has_nul[field.name]).any():
                found.append((field, self.reasons.has_nul(chunk, field, rows[field.name], with_nul)))
                rows = rows.with_columns(pl.when(~with_nul).then(field.name).alias(field.name))
        return rows

    def _without_key_or_time(self, rows: pl.DataFrame) -> Problems:
        """Finds the rows that have no business key, or no `changed_at`."""
        found: Problems = []
        if self._key and all(rows[field.name].has_nulls() for field in self._key):
            found.append((self._key[0], bad_rows.without_key(rows, self._key)))
        timed = (field for field in self.fields if field.name == CHANGED_AT and rows[CHANGED_AT].has_nulls())
        return [*found, *((field, bad_rows.without_time(rows, field)) for field in timed)]

    def _with_sortable_sequence(self, rows: pl.DataFrame, found: Problems) -> pl.DataFrame:
        for field in (field for field in self.fields if field.name == SEQUENCE):
            order = _sortable_sequence(rows[SEQUENCE])
            found.append(
                (field, bad_rows.without_order(rows.filter(order.is_null()), field, self.reasons.masks(field)))
            )
            rows = rows.with_columns(order.alias(SEQUENCE))
        return rows

    def _except_on_deletes(self, field: BoundField | None, reasons: pl.DataFrame, rows: pl.DataFrame) -> pl.DataFrame:
        """Drops a field's bad rows that are deletes, unless it is their key, time or sequence. They need no more."""
        if self.deletes is None or field is None or field.key or field.name in (CHANGED_AT, SEQUENCE):
            return reasons
        return reasons.filter(~pl.col(RECORD).is_in(rows[RECORD].filter(rows[DELETE]).implode()))

    def _bad_rows(self, chunk: pl.DataFrame, rows: pl.DataFrame, found: Problems) -> pl.DataFrame:
        """Gives one row for each bad record, with its gravest reason and its business key."""
        marked = pl.concat(
            reasons.with_columns(pl.lit(not (field and field.key)).alias(KEYED)) for field, reasons in found
        )
        bad = marked.group_by(RECORD).agg(pl.col(COLUMN, REASON).first(), pl.col(KEYED).all()).sort(RECORD)
        places = chunk[RECORD].search_sorted(bad[RECORD])
        key = [rows[field.name].gather(places) for field in self._key]
        keyed = bad[KEYED] & bool(key)
        if PROBLEM in chunk:  # an empty part of a ragged record may be one that it lacks
            well_formed = chunk[PROBLEM].gather(places).is_null()
            for field, part in zip(self._key, key, strict=True):
                keyed &= well_formed | part.is_not_null() | field.absent
        return pl.DataFrame([bad[RECORD], bad[COLUMN], bad[REASON], *key, keyed.alias(KEYED)])


def _normalized(field: BoundField, values: pl.Series) -> pl.Series:
    """Applies `normalize` to a text column. Text gets it before its length is checked, and other values after."""
    return normalize(values, field.normalize) if field.normalize and field.conversion.type.kind == "text" else values


def _needs_converting(field: BoundField, values: pl.Series) -> bool:
    return not field.absent and (field.conversion.type != TEXT or values.dtype != pl.String)


_SEQUENCE_DIGITS = r"^(?:0x|\\x)?0*([0-9a-f]{1,200})(?:\.0+)?$"


def _sortable_sequence(values: pl.Series) -> pl.Series:
    """Writes a change feed's `sequence` as text that sorts in the order of the values.

    A value must be a time, or a whole number from 0 up in decimal or hexadecimal digits. Any other gives NULL. In
    either base the number with more digits is the greater, so each text starts with its length.
    """
    value = pl.col(values.name)
    text = value.dt.epoch("us").cast(pl.String) if values.dtype == pl.Datetime else as_text(value, values.dtype)
    digits = (
        values.to_frame().select(text.str.strip_chars().str.to_lowercase().str.extract(_SEQUENCE_DIGITS)).to_series()
    )
    return digits.str.len_bytes().cast(pl.String).str.zfill(3) + digits
