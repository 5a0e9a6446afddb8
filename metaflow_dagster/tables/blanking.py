"""Counts the members whose values a merge sets to NULL, for the guard against a column that goes blank."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime

import polars as pl

from metaflow_dagster.merge.change_set import ChangeSet
from metaflow_dagster.merge.fields import IS_INFERRED, VALID_FROM, VALID_TO
from metaflow_dagster.merge.spec import in_scope
from metaflow_dagster.tables.table import Table, is_live, live_rows
from metaflow_dagster.warehouse.base import Condition

_HAS = "_has"


@dataclass
class Blanking:
    """What one load has done so far to the live members' values, by field."""

    at: datetime | None = None  # a late delivery's time: the versions in force then count, and not the current ones
    blanked: Counter[str] = field(default_factory=Counter)  # members that had a value, and now have NULL
    gained: Counter[str] = field(default_factory=Counter)  # how many more members have a value than before

    def note(self, changes: ChangeSet, table: Table) -> None:
        """Takes in one change set. A new version and a row that is written over count alike."""
        if table.created or table.spec.load != "merge":
            return
        key = list(table.layout.key)
        fields = [name for name in table.columns if name not in key]
        old, new = (
            [(rows, self._counts(rows, table)) for rows in parts if rows.height]
            for parts in ((changes.before, changes.removed), (changes.after, changes.inserted))
        )
        had, have = _with_a_value(old, fields), _with_a_value(new, fields)
        self.gained.update({name: have[name] - had[name] for name in fields})
        counted = sum(int(counts.sum()) for _, counts in new)
        if suspects := [name for name in fields if had[name] and have[name] < counted]:
            flags = [*key, pl.struct(pl.col(name).is_not_null() for name in suspects).alias(_HAS)]
            before, after = (
                pl.concat(rows.lazy().filter(counts).select(flags) for rows, counts in parts) for parts in (old, new)
            )
            lacking = after.filter(~pl.all_horizontal(pl.col(_HAS).struct.unnest()))
            both = before.join(lacking, on=key, nulls_equal=True).collect()
            was, now = both[_HAS].struct.unnest(), both[f"{_HAS}_right"].struct.unnest()
            self.blanked.update({name: int((was[name] & ~now[name]).sum()) for name in suspects})

    def had_a_value(self, name: str, table: Table, scope: Mapping[str, str] | None) -> int:
        """Counts the live members that had a value before the load, among those that the delivery speaks for."""
        count = 0
        for where in ([*each, Condition(name, "!=", None)] for each in self._in_force(table)):
            if scope:
                members = table.to_durable_keys(table.stored.read(list(scope), where))
                count += members.filter(in_scope(scope, table.merge_spec)).height
            else:
                count += table.stored.count(where)
        return count - self.gained[name]

    def _in_force(self, table: Table) -> list[list[Condition]]:
        """The rows that count are those that meet one of these lists of conditions."""
        if self.at is None:
            return [live_rows(table.layout.versioned)]
        begun = [Condition(IS_INFERRED, "=", False), Condition(VALID_FROM, "<=", self.at)]
        return [[*begun, Condition(VALID_TO, "=", None)], [*begun, Condition(VALID_TO, ">", self.at)]]

    def _counts(self, rows: pl.DataFrame, table: Table) -> pl.Series:
        """Tells which of these rows count."""
        if self.at is not None:
            return ~rows[IS_INFERRED] & (rows[VALID_FROM] <= self.at) & (rows[VALID_TO] > self.at).fill_null(True)
        return is_live(rows, table.layout.versioned)


def _with_a_value(parts: list[tuple[pl.DataFrame, pl.Series]], fields: list[str]) -> Counter[str]:
    """For each field, how many of the rows that count have a value in it."""
    total: Counter[str] = Counter()
    for rows, counts in parts:
        every = int(counts.sum())
        for values in map(rows.get_column, fields):
            total[values.name] += int((counts & values.is_not_null()).sum()) if values.has_nulls() else every
    return total
