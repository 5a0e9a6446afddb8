"""A table's deliveries, from the ledger, as the merge wants them."""

from collections.abc import Callable, Sequence
from datetime import datetime
from functools import cache

from metaflow_dagster.datasets.stores.listing import natural_key
from metaflow_dagster.loading.deliveries.delivery import Delivery
from metaflow_dagster.loading.ledger.records import Load
from metaflow_dagster.loading.tables.table import Table
from metaflow_dagster.merge.shape import Moment, Timeline

_natural = cache(natural_key)


def timeline_of(table: Table, delivery: Delivery, current: Moment) -> Timeline:
    """Ties in time go by date, then by name, as they would had the deliveries arrived together."""
    history, absences = table.history, _Absences(table)
    ranked = [((delivery.date or datetime.min, _natural(delivery.name), current.id), current)]
    for load in history.standing:
        scope = load.scope and {absences.renamer(load)(field): text for field, text in load.scope.items()}
        moment = Moment(load.id, load.at, absences.of(load), scope)
        ranked.append(((load.date or datetime.min, _natural(load.delivery), load.id), moment))
    ranked.sort(key=lambda pair: pair[0])
    return Timeline(tuple(moment for _, moment in ranked), current, frozenset(load.id for load in delivery.corrects))


class _Absences:
    """Most loads had the same fields as the one before, and share one answer."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._last: tuple[Sequence[str] | None, frozenset[str]] = (None, frozenset())

    def renamer(self, load: Load) -> Callable[[str], str]:
        return self._table.history.renamer(load.id, self._table.design.renamed)

    def of(self, load: Load) -> frozenset[str]:
        if load.fields != self._last[0] or load.id <= self._table.history.last_renaming():
            present = set(map(self.renamer(load), load.fields or ()))
            self._last = load.fields, frozenset(self._table.shape.values) - present
        return self._last[1]
