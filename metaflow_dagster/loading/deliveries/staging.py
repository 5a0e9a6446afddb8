"""Staging loses no history: which of a table's pending deliveries it may take in this batch."""

from datetime import datetime

from metaflow_dagster.loading.deliveries.delivery import Delivery
from metaflow_dagster.loading.deliveries.lineage import Lineage, reach
from metaflow_dagster.loading.deliveries.pending import Pending
from metaflow_dagster.metadata.specs import TableSpec

_UNDATED = datetime.min  # as a step: undated deliveries go first


class Staging:
    """The roots of a family take one date together, and the next only when the rest of the family has had it."""

    def __init__(self, pending: Pending, lineage: Lineage) -> None:
        self._pending, self._lineage, self._catalog = pending, lineage, pending.catalog

    def due(self, spec: TableSpec, deliveries: list[Delivery]) -> tuple[list[Delivery], str | None]:
        """The deliveries to take now, and what the next one waits for."""
        waits_for = None
        if deliveries and self._lineage.dependents(spec.name) and not self._catalog.sources(spec.name):
            deliveries, waits_for = self._in_step(spec, deliveries)
        for parent in self._staged_parents(spec) if deliveries else ():
            if next_step := self._earliest(parent):
                early = [d for d in deliveries if d.date and (next_step != _UNDATED and d.date < next_step)]
                deliveries, waits_for = early, parent if len(early) < len(deliveries) else waits_for
        return deliveries, waits_for

    def _in_step(self, spec: TableSpec, deliveries: list[Delivery]) -> tuple[list[Delivery], str | None]:
        behind = self._behind(self._lineage.family(spec.name))
        step = self._last_step(self._lineage.roots(spec.name)) if behind else self._earliest(spec.name)
        if step == _UNDATED and not deliveries[0].date:
            mine = self._behind(reach([spec.name], self._lineage.dependents))
            mine = mine or self._loaded_earlier(spec, deliveries[0])
            return ([], mine) if mine else (deliveries[:1], None)
        dates = {step, self._last_step([spec.name])} - {None}
        first = deliveries[0].date
        taken = [d for d in deliveries if d.date == first] if first in dates else []
        return taken, None if taken else behind or self._first_root(spec.name)

    def _loaded_earlier(self, spec: TableSpec, delivery: Delivery) -> str | None:
        """A reload takes undated files in the order in which they were first loaded, so that they meet as they did."""
        for root in self._lineage.roots(spec.name) if delivery.time else ():
            waiting = self._pending.of(self._catalog.table(root))[:1]
            if any(other.time and delivery.time and not other.date and other.time < delivery.time for other in waiting):
                return root
        return None

    def _behind(self, sources: list[str] | tuple[str, ...]) -> str | None:
        """A table that has yet to take something from one of these."""
        for source in sources:
            for name in self._lineage.dependents(source):
                if self._pending.is_behind(self._catalog.table(name), source) and not self._cannot_start(name):
                    return name
        return None

    def _cannot_start(self, table: str) -> bool:
        """Whether it lacks a source whose first delivery is pending, and lies at a later date."""
        upstream = reach([table], self._lineage.sources)
        roots = [name for name in upstream if not self._catalog.sources(name)]
        return any(not self._pending.loads_so_far(name) and self._next_step(name) for name in roots)

    def _next_step(self, root: str) -> datetime | None:
        deliveries = self._pending.of(self._catalog.table(root))
        return (deliveries[0].date or _UNDATED) if deliveries else None

    def _earliest(self, table: str) -> datetime | None:
        return min(filter(None, map(self._next_step, self._lineage.roots(table))), default=None)

    def _first_root(self, table: str) -> str:
        return min(self._lineage.roots(table), key=lambda root: self._next_step(root) or datetime.max)

    def _last_step(self, roots: list[str]) -> datetime | None:
        loads = [load for root in roots for load in self._pending.loads_so_far(root)[-1:]]
        return (max(loads, key=lambda load: load.id).date or _UNDATED) if loads else None

    def _staged_parents(self, spec: TableSpec) -> list[str]:
        """Parents that advance a date at a time, and that do not in turn wait for this table."""
        parents = [name for name in self._catalog.parents(spec.name) if name in self._lineage.needs(spec.name)]
        staged = [name for name in parents if len(self._lineage.family(name)) > 1]

        def tied(name: str) -> list[str]:
            return [*self._lineage.family(name), *self._catalog.upstream(name)]

        return [name for name in staged if spec.name not in reach([name], tied)]
