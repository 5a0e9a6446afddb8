"""Several sources for one table. Each is served by its own class, as if it were the table's only source."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from operator import attrgetter, itemgetter
from typing import Any, cast

from metaflow_dagster.frames.reading import Reading
from metaflow_dagster.ledger.history import History
from metaflow_dagster.ledger.ledger import Ledger
from metaflow_dagster.ledger.records import Load
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.sources.base import Context, Delivery, OpenDelivery, Source

KindOf = Callable[[TableSpec, Catalog], type[Source]]


class SeveralSources(Source):
    """The deliveries of all of a table's sources, in time order. Each carries the name of its source."""

    def __init__(self, spec: TableSpec, context: Context, kind_of: KindOf) -> None:
        super().__init__(spec, context)
        self._parts: dict[str, Source] = {}
        for own in spec.by_source:
            narrowed = _ContextOfOneSource(own, context)
            self._parts[own.source_name] = part = kind_of(own, narrowed.catalog)(own, narrowed)
            if spec.name in self.reload.last_only and part.replays:
                part.reload = narrowed.reload = replace(self.reload, last_only=self.reload.last_only - {spec.name})

    @property
    def parts(self) -> Sequence[Source]:
        return list(self._parts.values())

    def pending(self) -> list[Delivery]:
        """Lists all the sources' deliveries: first those with a time, in its order.

        A later source never deletes, so none of its deliveries is complete. Undated ones take turns.
        """
        timed, untimed = list[Delivery](), list[tuple[int, Delivery]]()
        for name, part in self._parts.items():
            own = [replace(each, source=name, complete=False) if name else each for each in part.pending()]
            timed += [each for each in own if each.time]
            untimed += enumerate(each for each in own if not each.time)
        timed.sort(key=attrgetter("time"))
        return [*timed, *(delivery for _, delivery in sorted(untimed, key=itemgetter(0)))]

    def open(self, opened: OpenDelivery) -> Reading:
        return self._parts[opened.delivery.source].open(opened)

    def new_rows(self, opened: OpenDelivery, reading: Reading) -> Reading:
        return self._parts[opened.delivery.source].new_rows(opened, reading)

    def run_parameters(self, delivery: Delivery) -> Mapping[str, str]:
        return self._parts[delivery.source].run_parameters(delivery)

    @property
    def replays(self) -> bool:
        return all(part.replays for part in self.parts)

    @property
    def replayed_with(self) -> Sequence[str]:
        return [name for part in self.parts for name in part.replayed_with]

    def is_behind(self, upstream: str) -> bool:
        return any(part.is_behind(upstream) for part in self.parts if upstream in part.catalog.sources(self.spec.name))

    def lost(self, loads: Sequence[Load]) -> list[tuple[Load, str]]:
        """Lists the loads whose input cannot be had again, asking each source about its own.

        Files are not lost if any source has them, as it may when the sources have changed places.
        """
        lost = [each for part in self.parts for each in part.lost(part.own(loads))]
        lost += super().lost([load for load in loads if load.source not in self._parts])
        return [(load, needs) for load, needs in lost if not self._has_its_files(load)]

    def _has_its_files(self, load: Load) -> bool:
        files = {path: digest for path, (digest, _) in load.files.items()}
        others = (part for name, part in self._parts.items() if name != load.source)
        return bool(files) and any(part.can_give(files, load.date) for part in others)

    def can_give(self, files: Mapping[str, str], date: datetime | None) -> bool:
        return any(part.can_give(files, date) for part in self.parts)

    def require_input(self, loads: Sequence[Load]) -> None:
        for part in self.parts:
            part.require_input(part.own(loads))

    def record_findings(self) -> None:
        for part in self.parts:
            part.record_findings()


def at_one_moment(delivery: Delivery, just_loaded: Sequence[Load]) -> Delivery:
    """Gives an undated delivery the time of the one that another source has just made, so that they make one version.

    Otherwise a new member's first version, which all earlier facts refer to, would lack the later sources' columns.
    """
    just_loaded = [load for load in just_loaded if load.outcome == "loaded"]
    moment = next((load.at for load in reversed(just_loaded) if load.at == load.loaded_at), None)
    if delivery.time or any(load.at == moment and load.source == delivery.source for load in just_loaded):
        return delivery
    return replace(delivery, first_loaded=moment)


def of_one_moment(deliveries: Sequence[Delivery]) -> list[Delivery]:
    """Picks the first undated delivery, and those of the other sources that take effect with it."""
    taken: dict[str, Delivery] = {}
    for delivery in deliveries:
        if delivery.source in taken or delivery.date or delivery.time != deliveries[0].time:
            break
        taken[delivery.source] = delivery
    return list(taken.values())


class _ContextOfOneSource:
    """The run as one source sees it: its table has no other source, and no loads but those from it."""

    def __init__(self, spec: TableSpec, run: Context) -> None:
        self._spec, self._run = spec, run
        self.catalog = run.catalog.with_one_source(spec)
        self.ledger = cast(Ledger, _LedgerOfOneSource(spec, run.ledger))
        self.memo: dict[str, Any] = run.memo.setdefault(f"sources of {spec.source_label}", {})
        self.reload = run.reload

    def pending(self, spec: TableSpec) -> list[Delivery]:
        if spec.name != self._spec.name:
            return self._run.pending(spec)
        deliveries = self._run.pending(self._run.catalog.table(spec.name))
        return [delivery for delivery in deliveries if delivery.source == self._spec.source_name]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._run, name)


class _LedgerOfOneSource:
    """The ledger, with only one source's loads in its table's history."""

    def __init__(self, spec: TableSpec, ledger: Ledger) -> None:
        self._spec, self._ledger = spec, ledger

    def history(self, table: str) -> History:
        history = self._ledger.history(table)
        return history.of_source(self._spec.source_name) if table == self._spec.name else history

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ledger, name)
