"""Fills in the values that a change feed left out because they had not changed, from the members' stored rows."""

from collections.abc import Iterator
from dataclasses import dataclass

import polars as pl

from metaflow_dagster.conform.binding import BoundField
from metaflow_dagster.conform.mapping import Mapping
from metaflow_dagster.errors import Held
from metaflow_dagster.frames.names import DELETE, RECORD, source_field
from metaflow_dagster.frames.reading import Reading
from metaflow_dagster.frames.text import widened
from metaflow_dagster.loading.references import References
from metaflow_dagster.merge.fields import IS_CURRENT, IS_DELETED, IS_INFERRED
from metaflow_dagster.sources.base import LeftOut
from metaflow_dagster.tables.table import Table

_FOUND = "_found"


@dataclass(frozen=True)
class StoredValues:
    """Supplies the values that one delivery left out.

    A column keeps its stored value if all the source columns that it is made from were left out. If only some were, the
    delivery is held.
    """

    left_out: LeftOut
    table: Table
    reading: Reading
    mapping: Mapping
    references: References

    def fill(self, rows: pl.DataFrame, chunk: pl.DataFrame) -> pl.DataFrame:
        """Puts the stored values into the rows that lack them, or holds the delivery if it cannot.

        `rows` are the good ones that the chunk has given. Nothing of the delivery has been written yet.
        """
        chunk = chunk.filter(pl.col(RECORD).is_in(rows[RECORD].implode()))
        for at in self.mapping.deletes_positions:
            self._hold_any(chunk, self._is_left_out(chunk, at), f"`deletes` needs {self._name(at)}")
        needs = dict(self._needs(rows, chunk))
        if not needs:
            return rows
        wanted = pl.DataFrame(needs).select(pl.any_horizontal(pl.all())).to_series()
        if self.left_out.may_be_stale:
            self._hold_any(
                chunk, wanted, "a row has gone to quarantine since the last copy, so the stored value may be old"
            )
        stored = rows[[RECORD]].join(
            self._stored(chunk.filter(wanted), list(needs)), RECORD, "left", maintain_order="left"
        )
        self._hold_any(
            chunk, wanted & stored[_FOUND].is_null(), f"{self.table.name} has no live row that has the value"
        )
        stored = widened(stored[list(needs)], self.table.merge_spec.dtypes)
        return rows.with_columns(
            pl.when(need).then(stored[field]).otherwise(rows[field].cast(stored[field].dtype)).alias(field)
            for field, need in needs.items()
        )

    def _needs(self, rows: pl.DataFrame, chunk: pl.DataFrame) -> Iterator[tuple[str, pl.Series]]:
        """Gives each field that lacks values, and in which rows."""
        for bound in self.mapping.fields:
            if not set(bound.positions) & set(self.left_out.flags):
                continue
            flags = pl.DataFrame({str(at): self._is_left_out(chunk, at) & ~rows[DELETE] for at in bound.positions})
            some, every = flags.select(some=pl.any_horizontal(pl.all()), every=pl.all_horizontal(pl.all()))
            self._hold_any(chunk, some & ~every if self._is_stored(bound) else some, self._why_not_stored(bound))
            yield from [(bound.name, some)] if some.any() else ()

    def _is_stored(self, bound: BoundField) -> bool:
        return bound.name in self.table.merge_spec.values

    def _why_not_stored(self, bound: BoundField) -> str:
        needed = " and ".join(self._name(at) for at in bound.positions if at in self.left_out.flags)
        return f"'{bound.column}' cannot be worked out without {needed}"

    def _name(self, at: int) -> str:
        return f"'{self.reading.columns[at].name}'"

    def _is_left_out(self, chunk: pl.DataFrame, at: int) -> pl.Series:
        flag = self.left_out.flags.get(at)
        return pl.repeat(False, chunk.height, eager=True) if flag is None else chunk[source_field(flag)]

    def _stored(self, chunk: pl.DataFrame, fields: list[str]) -> pl.DataFrame:
        """Gives by RECORD the values of the member that each row was before this delivery."""
        table, key = self.table, list(self.table.layout.key)
        first = (pl.col(source_field(was)).alias(source_field(at)) for at, was in self.left_out.first_key.items())
        members = self.references.look_up_key(self.mapping.of_key().conform(chunk.with_columns(first)).rows)
        members = widened(members.select(RECORD, *key), table.merge_spec.dtypes)
        flags = {IS_DELETED: False, IS_INFERRED: False} | ({IS_CURRENT: True} if table.layout.versioned else {})
        stored = table.fetch(members[key].unique(), [*key, *fields, *flags]).filter(**flags)
        return members.join(stored.select(*key, *fields, pl.lit(True).alias(_FOUND)), key, nulls_equal=True)

    def _hold_any(self, chunk: pl.DataFrame, lacking: pl.Series, why: str) -> None:
        """Holds the delivery at the first row that is `lacking` a value, if there is one."""
        if lacking.any():
            (place,) = self.reading.locate([chunk[RECORD].filter(lacking)[0]])
            fault = f"{place}: the log leaves out a large value that has not changed, and {why}."
            raise Held(f"{fault} {self.left_out.remedy}", self.left_out.guard)
