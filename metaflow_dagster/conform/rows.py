"""Conforms one chunk: filters it, converts its values and sets the bad rows apart."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import polars as pl

from metaflow_dagster.conform import faults as reasons
from metaflow_dagster.conform.converter import finish
from metaflow_dagster.conform.faults import COLUMN, KEYED, REASON, Faults
from metaflow_dagster.conform.feeds import Feed
from metaflow_dagster.conform.formulas import Formula
from metaflow_dagster.conform.normalizing import normalize
from metaflow_dagster.conform.quick import first_attempt
from metaflow_dagster.conform.sequences import sortable
from metaflow_dagster.frames.dtypes import dtype_of
from metaflow_dagster.frames.names import CHANGED_AT, DELETE, PROBLEM, RECORD, SEQUENCE, source_field
from metaflow_dagster.metadata.column_types import TEXT

Found = list[tuple[Feed | None, pl.DataFrame]]  # faults, the gravest first, each with the feed that it concerns


@dataclass(frozen=True)
class Conformed:
    rows: pl.DataFrame  # RECORD, a field per column or part of a reference, and any of DELETE, CHANGED_AT and SEQUENCE
    bad: pl.DataFrame  # RECORD, `column`, `reason`, the business key's fields, and `keyed`: the key could be read


@dataclass(frozen=True)
class Conformer:
    feeds: tuple[Feed, ...]
    where: Formula | None
    deletes: Formula | None
    has_delete_flag: bool
    has_columns: bool
    faults: Faults
    stores_nul: bool = True

    def conform(self, chunk: pl.DataFrame) -> Conformed:
        found: Found = [(None, reasons.ragged(chunk))] if PROBLEM in chunk else []
        if not self.has_columns:
            found.append((None, reasons.without_values(chunk)))
        chunk = self._filtered(chunk, found)
        deleted = self._deleted(chunk, found)
        rows = pl.DataFrame([chunk[RECORD], *self._values(chunk, found), *deleted])
        rows = rows if self.stores_nul else self._without_nul(chunk, rows, found)
        found += self._unplaced(rows)
        rows = self._in_sequence(rows, found)
        found = [(feed, each) for feed, faults in found if (each := self._counted(feed, faults, rows)).height]
        if not found:
            return Conformed(rows, self._no_bad_rows)
        bad = self._bad(chunk, rows, found)
        return Conformed(rows.filter(~pl.col(RECORD).is_in(bad[RECORD].implode())), bad)

    @cached_property
    def _key(self) -> list[Feed]:
        return [feed for feed in self.feeds if feed.key]

    @cached_property
    def _no_bad_rows(self) -> pl.DataFrame:
        key = {feed.field: dtype_of(feed.conversion.type) for feed in self._key}
        return pl.DataFrame(schema={RECORD: pl.Int64, COLUMN: pl.String, REASON: pl.String, **key, KEYED: pl.Boolean})

    def _filtered(self, chunk: pl.DataFrame, found: Found) -> pl.DataFrame:
        """Keeps bad rows too, since `where` cannot be trusted on them and their keys are needed."""
        if self.where is None:
            return chunk
        keep = self._evaluate(self.where, chunk, None, found).fill_null(False)
        for _, faults in found:
            keep |= chunk[RECORD].is_in(faults[RECORD].implode())
        return chunk.filter(keep)

    def _deleted(self, chunk: pl.DataFrame, found: Found) -> list[pl.Series]:
        if self.deletes:
            return [self._evaluate(self.deletes, chunk, None, found).fill_null(False).alias(DELETE)]
        return [pl.repeat(False, len(chunk), eager=True).alias(DELETE)] if self.has_delete_flag else []

    def _evaluate(self, formula: Formula, chunk: pl.DataFrame, feed: Feed | None, found: Found) -> pl.Series:
        evaluated = formula.evaluate(chunk)
        if evaluated.failed is not None:
            found.append((feed, self.faults.failed(chunk, formula, evaluated.failed, feed.column if feed else None)))
        return evaluated.values

    def _values(self, chunk: pl.DataFrame, found: Found) -> Iterator[pl.Series]:
        given = {feed: _normalized(feed, self._given(feed, chunk, found)) for feed in self.feeds}
        changing = {feed: values for feed, values in given.items() if _needs_converting(feed, values)}
        attempts = (first_attempt(f.field, values.dtype, f.conversion).alias(f.field) for f, values in changing.items())
        tried = pl.DataFrame(list(changing.values())).select(attempts)
        for feed, values in given.items():
            if feed in changing:
                converted = finish(values, tried[feed.field], feed.conversion, self.faults.masks(feed))
                found += [] if converted.unfit is None else [(feed, self.faults.unfit(chunk, feed, converted.unfit))]
                values = converted.values if values.dtype == pl.String else _normalized(feed, converted.values)
            yield values

    def _given(self, feed: Feed, chunk: pl.DataFrame, found: Found) -> pl.Series:
        if feed.formula:
            return self._evaluate(feed.formula, chunk, feed, found).alias(feed.field)
        if feed.position is None:
            return pl.Series(feed.field, dtype=dtype_of(feed.conversion.type)).clear(len(chunk))
        return chunk[source_field(feed.position)].alias(feed.field)

    def _without_nul(self, chunk: pl.DataFrame, rows: pl.DataFrame, found: Found) -> pl.DataFrame:
        """Takes text with a NUL character for a value that does not convert."""
        has_nul = rows.select(pl.col(pl.String).str.contains("\0", literal=True))
        for feed in self.feeds:
            if feed.field in has_nul and (spoilt := has_nul[feed.field]).any():
                found.append((feed, self.faults.has_nul(chunk, feed, rows[feed.field], spoilt)))
                rows = rows.with_columns(pl.when(~spoilt).then(feed.field).alias(feed.field))
        return rows

    def _unplaced(self, rows: pl.DataFrame) -> Found:
        """Rows that belong to no member, or to no time."""
        found: Found = []
        if self._key and all(rows[feed.field].has_nulls() for feed in self._key):
            found.append((self._key[0], reasons.without_key(rows, self._key)))
        timed = (feed for feed in self.feeds if feed.field == CHANGED_AT and rows[CHANGED_AT].has_nulls())
        return [*found, *((feed, reasons.without_time(rows, feed)) for feed in timed)]

    def _in_sequence(self, rows: pl.DataFrame, found: Found) -> pl.DataFrame:
        for feed in (feed for feed in self.feeds if feed.field == SEQUENCE):
            order = sortable(rows[SEQUENCE])
            found.append((feed, reasons.without_order(rows.filter(order.is_null()), feed, self.faults.masks(feed))))
            rows = rows.with_columns(order.alias(SEQUENCE))
        return rows

    def _counted(self, feed: Feed | None, faults: pl.DataFrame, rows: pl.DataFrame) -> pl.DataFrame:
        """A delete needs only its key and its time."""
        if self.deletes is None or feed is None or feed.key or feed.field in (CHANGED_AT, SEQUENCE):
            return faults
        return faults.filter(~pl.col(RECORD).is_in(rows[RECORD].filter(rows[DELETE]).implode()))

    def _bad(self, chunk: pl.DataFrame, rows: pl.DataFrame, found: Found) -> pl.DataFrame:
        marked = pl.concat(faults.with_columns(pl.lit(not (feed and feed.key)).alias(KEYED)) for feed, faults in found)
        bad = marked.group_by(RECORD).agg(pl.col(COLUMN, REASON).first(), pl.col(KEYED).all()).sort(RECORD)
        places = chunk[RECORD].search_sorted(bad[RECORD])
        key = [rows[feed.field].gather(places) for feed in self._key]
        keyed = bad[KEYED] & bool(key)
        if PROBLEM in chunk:  # an empty part of a ragged record may be one that it lacks
            sound = chunk[PROBLEM].gather(places).is_null()
            for feed, part in zip(self._key, key, strict=True):
                keyed &= sound | part.is_not_null() | feed.absent
        return pl.DataFrame([bad[RECORD], bad[COLUMN], bad[REASON], *key, keyed.alias(KEYED)])


def _normalized(feed: Feed, values: pl.Series) -> pl.Series:
    """Text is normalized before its length is checked, and any other value once it has become text."""
    return normalize(values, feed.normalize) if feed.normalize and feed.conversion.type.kind == "text" else values


def _needs_converting(feed: Feed, values: pl.Series) -> bool:
    return not feed.absent and (feed.conversion.type != TEXT or values.dtype != pl.String)
