"""Which loads a reload makes again, and whether their input is still there."""

from collections.abc import Sequence
from datetime import datetime

from metaflow_dagster.errors import Refused
from metaflow_dagster.loading.deliveries.lineage import reach
from metaflow_dagster.loading.deliveries.redo import Redo
from metaflow_dagster.loading.deliveries.upstream import takes_each_load
from metaflow_dagster.loading.ledger.records import Load
from metaflow_dagster.loading.loader import Loader, keeps_each_date
from metaflow_dagster.metadata.specs import TableSpec


class ReloadScope:
    def __init__(self, loader: Loader, selected: Sequence[str], since: datetime | None) -> None:
        self._loader, self._catalog, self._since = loader, loader.catalog, since
        chosen = set(reach(selected, self._drawn_in))
        self.tables = [name for name in self._catalog.tables if name in chosen]

    def _drawn_in(self, table: str) -> list[str]:
        """Dependents; and staging tables, which have to show again what they held at each date."""
        sources = self._catalog.sources(table) if self.replays(table) and not self._takes_each_load(table) else ()
        return [*self._loader.lineage.dependents(table), *sources]

    def _takes_each_load(self, table: str) -> bool:
        sources = self._catalog.sources(table)
        return bool(sources) and takes_each_load(self._catalog.table(table), self._catalog.table(sources[0]))

    def replays(self, table: str) -> bool:
        """Whether each of the table's past deliveries can be had again."""
        spec, sources = self._catalog.table(table), map(self._catalog.table, self._catalog.sources(table))
        if self._catalog.sources(table):
            staged = all(source.load == "replace" and source.active and self.replays(source.name) for source in sources)
            return staged or self._takes_each_load(table)
        return bool(spec.dataset and spec.dataset.holds_files) and spec.load != "consolidate"

    def is_staging(self, spec: TableSpec) -> bool:
        """Whether the table's earlier content is wanted again."""
        dependents = self._loader.lineage.dependents(spec.name)
        return spec.load == "replace" and any(map(self.replays, dependents))

    def redo(self) -> Redo:
        """Call it with the tables locked."""
        loads = {name: self._loads(self._catalog.table(name)) for name in self.tables}
        for name in self.tables:
            if self.is_staging(self._catalog.table(name)):
                loads[name] += self._starting_points(name, loads)
            self._require_input(self._catalog.table(name), loads[name])
        last_only = frozenset(name for name in self.tables if self._catalog.sources(name) and not self.replays(name))
        ids = {load.id for each in loads.values() for load in each}
        return Redo(frozenset(self.tables), ids, self._since, last_only)

    def _loads(self, spec: TableSpec) -> list[Load]:
        history, since = self._loader.ledger.history(spec.name), self._since or datetime.min
        if spec.watermark:
            return [load for load in history.standing if load.at >= since] or history.standing[-1:]
        if not self.replays(spec.name):
            return [] if self._gets_news(spec) else history.standing[-1:]
        if spec.load == "replace" and not (self.is_staging(spec) or keeps_each_date(spec)):
            return [load for load in history.newest_by_scope() if load.at >= since]
        outdated = [load for load in history.by_path.values() if load.outcome == "outdated"]
        loads = [load for load in (*history.standing, *outdated) if load.at >= since]
        grown = {path for load in loads if load.extends for path in load.files}
        return loads + [load for load in history.standing if load.at < since and grown & set(load.files)]

    def _gets_news(self, spec: TableSpec) -> bool:
        """Whether a database upstream is read again, which makes a new delivery and no correction."""
        upstream = map(self._catalog.table, reach([spec.name], self._catalog.sources)[1:])
        return any(s.name in self.tables and s.dataset and s.dataset.connection.kind == "database" for s in upstream)

    def _starting_points(self, table: str, loads: dict[str, list[Load]]) -> list[Load]:
        """What a staging table held when the replay starts, for each scope in which that is not replaced at once."""
        times = [load.at for name in self._loader.lineage.roots(table) for load in loads.get(name, ())]
        first = min([*times, *filter(None, [self._since])], default=datetime.min)
        later = {tuple(sorted(load.parameters.items())) for load in loads[table]}
        later -= {tuple(sorted(load.parameters.items())) for load in loads[table] if load.at == first}
        earlier = self._loader.ledger.history(table).newest_by_scope({load.id for load in loads[table]})
        alone = len(self._loader.lineage.roots(table)) == 1 and not any(later)
        return [] if alone else [load for load in earlier if tuple(sorted(load.parameters.items())) in later]

    def _require_input(self, spec: TableSpec, loads: list[Load]) -> None:
        history = self._loader.ledger.history(spec.name)
        kept = [load for load in history.standing if load not in loads] if spec.watermark else []
        if spec.load == "append" and kept and kept[-1].id < history.undo_floor:
            raise Refused(f"The watermark of {spec.name} rewinds ten loads, or to the start: leave out --from.")
        if spec.load == "consolidate" or not any(load.files for load in loads):
            return
        files = {file.path: file for file in self._loader.sources.files(spec)}
        continued = set()
        for load in sorted(loads, key=lambda load: -load.id):
            for path, (digest, _) in load.files.items():
                if path not in files:
                    raise self._gone(spec, load, f"{path}, which is gone")
                if not (load.dated or path in continued or digest == self._loader.sources.digest(spec, files[path])):
                    raise self._gone(spec, load, f"{path} as it was then, and it has been rewritten since")
                (continued.add if load.extends else continued.discard)(path)

    def _gone(self, spec: TableSpec, load: Load, what: str) -> Refused:
        return Refused(
            f"Reloading {spec.name} needs {what}. Put it back, or start after it: it is of "
            f"{load.at:%Y-%m-%d %H:%M:%S}, so give --from a later time. Nothing was changed."
        )
