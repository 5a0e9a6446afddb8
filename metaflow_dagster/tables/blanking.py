"""Counts the members whose values a merge sets to NULL, for the guard against a column that goes blank."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime

import polars as pl

from metaflow_dagster.merge.change_set import ChangeSet
from metaflow_dagster.merge.fields import IS_INFERRED, VALID_FROM, VALID_TO
from metaflow_dagster.merge.spec import in_scope
from metaflow_dagster.tables.table import Table, live_rows
from metaflow_dagster.warehouse.base import Condition


@dataclass
class Blanking:
    """What one load has done so far to the live members' values, by field."""

    at: datetime | None = None  # a late delivery's time: the versions in force then count, and not the current ones
    blanked: Counter[str] = field(default_factory=Counter)  # members that had a value, and now have NULL
    _gained: Counter[str] = field(default_factory=Counter)  # how many more members have a value than before

    def note(self, changes: ChangeSet, table: Table) -> None:
        """Takes in one change set. A new version and a row that is written over count alike."""
        if table.created or table.spec.load != "merge":
            return
        key = list(table.layout.key)
        fields = [name for name in table.columns if name not in key]
        old = self._has_values(table, fields, changes.before, changes.removed)
        new = self._has_values(table, fields, changes.after, changes.inserted)
        self._gained.update({name: int(new[name].sum()) - int(old[name].sum()) for name in fields})
        if suspects := [name for name in fields if old[name].any() and not new[name].all()]:
            lacking = new.select(*key, *suspects).filter(~pl.all_horizontal(suspects))
            both = old.select(*key, pl.struct(suspects).alias("old")).join(lacking, on=key, nulls_equal=True)
            had = both["old"].struct.unnest()
            self.blanked.update({name: int((had[name] & ~both[name]).sum()) for name in suspects})

    def had_a_value(self, name: str, table: Table, scope: Mapping[str, str] | None) -> int:
        """Counts the live members that had a value before the load, among those that the delivery speaks for."""
        count = 0
        for where in ([*each, Condition(name, "!=", None)] for each in self._in_force(table)):
            if scope:
                members = table.to_durable_keys(table.stored.read(list(scope), where))
                count += members.filter(in_scope(scope, table.merge_spec)).height
            else:
                count += table.stored.count(where)
        return count - self._gained[name]

    def _in_force(self, table: Table) -> list[list[Condition]]:
        """The rows that count are those that meet one of these lists of conditions."""
        if self.at is None:
            return [live_rows(table.layout.versioned)]
        begun = [Condition(IS_INFERRED, "=", False), Condition(VALID_FROM, "<=", self.at)]
        return [[*begun, Condition(VALID_TO, "=", None)], [*begun, Condition(VALID_TO, ">", self.at)]]

    def _has_values(self, table: Table, fields: list[str], *parts: pl.DataFrame) -> pl.DataFrame:
        """Gives the key of each row that counts, and for each field whether it has a value."""
        if self.at is None:
            counts = [pl.col(flag.column) == flag.value for flag in live_rows(table.layout.versioned)]
        else:
            counts = [~pl.col(IS_INFERRED), pl.col(VALID_FROM) <= self.at, (pl.col(VALID_TO) > self.at).fill_null(True)]
        flags = [*table.layout.key, *(pl.col(name).is_not_null() for name in fields)]
        found = [rows.lazy().filter(counts).select(flags).collect() for rows in parts if rows.height]
        return pl.concat(found) if found else table.stored.empty([*table.layout.key, *fields]).select(flags)
