"""Which tables a reload takes in, and which of their loads it makes again."""

from collections.abc import Mapping, Sequence
from datetime import datetime

from metaflow_dagster.ledger.records import Load
from metaflow_dagster.loading.loader import Loader
from metaflow_dagster.metadata.relatives import reach
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.sources.base import Delivery, ReloadState, Source
from metaflow_dagster.sources.targets import keeps_each_date

Scope = tuple[tuple[str, str], ...]
Arrival = tuple[datetime, Scope]


class ReloadScope:
    def __init__(self, loader: Loader, selected: Sequence[str], since: datetime | None) -> None:
        self._loader, self._catalog, self._since = loader, loader.catalog, since or datetime.min
        chosen = set(reach(selected, self._drawn_in))
        self.tables = [name for name in self._catalog.tables if name in chosen]

    def _drawn_in(self, table: str) -> list[str]:
        """Lists the tables that a reload of this one takes in: its dependents, and its staging."""
        return [*self._loader.lineage.dependents(table), *self._source(table).replayed_with]

    def _source(self, table: str) -> Source:
        return self._loader.sources.of(self._catalog.table(table))

    def replays(self, table: str) -> bool:
        return self._source(table).replays

    def is_staging(self, spec: TableSpec) -> bool:
        """Whether the table's earlier content is wanted again."""
        dependents = self._loader.lineage.dependents(spec.name)
        return spec.load == "replace" and any(map(self.replays, dependents))

    def state(self) -> ReloadState:
        """Call it with the tables locked."""
        specs = [self._catalog.table(name) for name in self.tables]
        late = {spec.name: self._late(spec) for spec in specs}
        self._since = min([self._since, *(d.date for each in late.values() for d in each if d.date)])
        loads = {spec.name: self._loads(spec) for spec in specs}
        arrivals = {name: _arrivals(loads[name], late[name]) for name in self.tables}
        for spec in specs:
            loads[spec.name] += self._starting_points(spec, loads[spec.name], arrivals)
            self._source(spec.name).require_input(loads[spec.name])
        last_only = frozenset(name for name in self.tables if self._catalog.sources(name) and not self.replays(name))
        ids = {load.id for each in loads.values() for load in each}
        files = frozenset((name, file.path) for name, each in late.items() for d in each for file in d.files)
        return ReloadState(frozenset(self.tables), ids, self._since, last_only, files)

    def _late(self, spec: TableSpec) -> list[Delivery]:
        staged = spec.load == "replace" and spec.dataset and spec.dataset.holds_files
        return [delivery for delivery in self._loader.sources.pending(spec) if delivery.late] if staged else []

    def _loads(self, spec: TableSpec) -> list[Load]:
        history, since = self._loader.ledger.history(spec.name), self._since
        if spec.watermark:
            return [load for load in history.standing if load.at >= since] or history.standing[-1:]
        if not self.replays(spec.name):
            return [] if self._gets_news(spec) else history.standing[-1:]
        if spec.load == "replace" and not (self.is_staging(spec) or keeps_each_date(spec)):
            return [load for load in history.newest_by_scope() if load.at >= since]
        outdated = {load.id: load for load in history.by_path.values() if load.outcome == "outdated"}
        return [load for load in (*history.standing, *outdated.values()) if load.at >= since]

    def _gets_news(self, spec: TableSpec) -> bool:
        """Whether a database upstream is read again, which makes a new delivery and no correction."""
        upstream = map(self._catalog.table, reach([spec.name], self._catalog.sources)[1:])
        return any(s.name in self.tables and s.dataset and s.dataset.connection.kind == "database" for s in upstream)

    def _starting_points(self, spec: TableSpec, loads: list[Load], arrivals: Mapping[str, set[Arrival]]) -> list[Load]:
        """What a staging table held when the replay starts, for each scope in which that is not replaced at once."""
        if not (loads and self.is_staging(spec)):
            return []
        first = min(time for name in self._loader.lineage.family(spec.name) for time, _ in arrivals.get(name, ()))
        feeding = reach([spec.name], self._catalog.sources)
        at_once = {scope for name in feeding for time, scope in arrivals.get(name, ()) if time == first}
        if at_once and len(feeding) > 1:
            return []
        wanted = {_scope(load.parameters) for load in loads} - at_once
        earlier = self._loader.ledger.history(spec.name).newest_by_scope({load.id for load in loads})
        return [load for load in earlier if _scope(load.parameters) in wanted]


def _scope(parameters: Mapping[str, str]) -> Scope:
    return tuple(sorted(parameters.items()))


def _arrivals(loads: list[Load], late: list[Delivery]) -> set[Arrival]:
    return {(load.at, _scope(load.parameters)) for load in loads} | {
        (delivery.date, _scope(delivery.parameters)) for delivery in late if delivery.date
    }
