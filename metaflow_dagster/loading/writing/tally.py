"""What a load has done so far, for its report."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import polars as pl

from metaflow_dagster.loading.results import Example
from metaflow_dagster.loading.tables.table import Table
from metaflow_dagster.merge.fields import IS_DELETED, KEY, VALID_FROM, VALID_TO
from metaflow_dagster.metadata.secrets import MASK

_EXAMPLES = 3  # of each kind


@dataclass
class Tally:
    inserted: int = 0
    updated: int = 0
    deleted: int = 0
    corrected: int = 0
    changed: bool = False
    notes: list[str] = field(default_factory=list)
    examples: list[Example] = field(default_factory=list)

    def show(self, table: Table, before: pl.DataFrame | None, after: pl.DataFrame | None) -> None:
        """Keeps the first few of these inserted, updated or removed rows."""
        height = max(rows.height for rows in (before, after) if rows is not None)
        self.changed |= height > 0
        kind = before is None, after is None
        count = min(height, _EXAMPLES - sum((e.before is None, e.after is None) == kind for e in self.examples))
        if count:
            old, new = ([None] * count if rows is None else _shown(table, rows.head(count)) for rows in (before, after))
            self.examples += map(Example, old, new)


def _shown(table: Table, rows: pl.DataFrame) -> list[Mapping[str, object]]:
    history = (VALID_FROM, VALID_TO, IS_DELETED) if table.layout.view else ()
    fields = [name for name in (KEY, *table.columns, *history) if name in rows.columns]
    hidden = {name for name, column in table.columns.items() if column.sensitive}
    return [
        {table.design.names[name]: MASK if name in hidden and row[name] is not None else row[name] for name in fields}
        for row in table.pointed(table.anchored(rows)).iter_rows(named=True)
    ]
