"""How far a delivery's deletes may reach."""

from collections.abc import Collection

import polars as pl

from metaflow_dagster.errors import Held
from metaflow_dagster.frames.names import value_field
from metaflow_dagster.loading.deliveries.delivery import Delivery
from metaflow_dagster.loading.deliveries.scope import scoping_columns, scoping_parameters
from metaflow_dagster.loading.writing.intake import Intake
from metaflow_dagster.metadata.specs import TableSpec

GUARD = "max_deletes"
_USUAL_COUNT, _USUAL_SHARE = 10, 0.3


class ScopeFinder:
    """Finds the values that the delivery's path gives to business-key columns, by seeing what its rows have there."""

    def __init__(self, intake: Intake, delivery: Delivery) -> None:
        self._intake, self._delivery, self._spec = intake, delivery, intake.table.spec
        columns = scoping_columns(self._spec) if self._spec.deletes_missing else []
        self._fields = [value_field(column.name) for column in columns]
        self._seen: list[pl.DataFrame] = []

    def see(self, rows: pl.DataFrame) -> pl.DataFrame:
        if self._fields:
            self._seen.append(rows.unique([*self._fields, *self._intake.references.parts(self._fields)]).head(2))
        return rows

    def find(self, keys_readable: bool, notes: list[str]) -> dict[str, str] | None:
        """None if the delivery is not complete."""
        if not self._spec.deletes_missing:
            return None
        if not keys_readable:
            notes.append("A bad row's key could not be read, so no member was deleted for being missing.")
            return None
        if not self._fields:
            return {}
        seen = pl.concat(self._seen)
        for reference in self._intake.references.all:
            seen = reference.settled(seen) if reference.field in self._fields else seen
        values = seen.select(pl.col(self._fields).cast(pl.String)).unique()
        if values.height > 1:
            raise Held(
                f"{self._spec.place}: {self._spec.name} cannot tell which members {self._delivery.name} speaks for, "
                f"since its path feeds only part of '{self._fields[0][1:]}'. Give the parameter its own key column."
            )
        return values.row(0, named=True) if values.height else self._of_earlier_loads()

    def _of_earlier_loads(self) -> dict[str, str] | None:
        """A delivery with no rows has the scope of others with its parameters."""
        table, names = self._intake.table, scoping_parameters(self._spec)
        for load in reversed(table.history.records):
            if load.scope and all(load.parameters.get(name) == self._delivery.parameters.get(name) for name in names):
                rename = table.history.renamer(load.id, table.design.renamed)
                return {rename(field): text for field, text in load.scope.items()}
        return None


def guard_deletes(spec: TableSpec, place: str, deleted: int, live: int, accepted: Collection[str]) -> None:
    if spec.max_deletes:
        too_many = not spec.max_deletes.allows(deleted, live)
    elif spec.deletes_missing:
        too_many = deleted >= live or deleted > max(_USUAL_COUNT, _USUAL_SHARE * live)
    else:
        too_many = spec.load != "merge" and deleted >= live
    if deleted > 0 and too_many and GUARD not in accepted:
        what = "delete" if spec.load == "merge" else "remove"
        raise Held(
            f"{place} would {what} {deleted:,} of the {live:,} rows that it speaks for in {spec.name}. If it is "
            f"complete, run `mfd accept {spec.name}` or raise max_deletes; if not, mend it or `mfd skip {spec.name}`.",
            GUARD,
        )
