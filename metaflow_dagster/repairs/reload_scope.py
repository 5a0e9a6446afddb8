"""Which tables a reload takes in, and which of their loads it makes again."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property

import polars as pl

from metaflow_dagster.errors import Refused, command
from metaflow_dagster.frames.names import value_field
from metaflow_dagster.ledger.records import Load
from metaflow_dagster.loading.load import writer_for
from metaflow_dagster.loading.loader import Loader
from metaflow_dagster.loading.rebinding import mapping_error
from metaflow_dagster.metadata.graph import reach
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.sources.base import Delivery, ReloadState, Source
from metaflow_dagster.sources.file_checks import SPELLING
from metaflow_dagster.sources.targets import keeps_each_date
from metaflow_dagster.tables.assessment import Assessment, assess
from metaflow_dagster.tables.field_table import FieldTable

Scope = tuple[tuple[str, str], ...]
Arrival = tuple[datetime, Scope]


class ReloadScope:
    """Works out the tables and loads of one reload, and whether their input can still be had. It writes nothing."""

    def __init__(self, loader: Loader, selected: Sequence[str], since: datetime | None) -> None:
        self._loader, self._catalog, self._since = loader, loader.catalog, since or datetime.min
        self._selected = selected
        chosen = set(reach(selected, self._drawn_in))
        self.tables = [name for name in self._catalog.tables if name in chosen]

    def _drawn_in(self, table: str) -> list[str]:
        """Lists the tables that a reload of this one takes in: its dependents, and its staging."""
        return [*self._loader.lineage.dependents(table), *self._source(table).replayed_with]

    def _source(self, table: str) -> Source:
        return self._loader.sources.of(self._catalog.table(table))

    def replays(self, table: str) -> bool:
        return self._source(table).replays

    @cached_property
    def is_for_late_files(self) -> bool:
        """Whether it starts at a late file. Then earlier loads that need a reload go on needing one."""
        return any(delivery.date == self._since for each in self._late.values() for delivery in each)

    def is_staging(self, spec: TableSpec) -> bool:
        """Whether the table's earlier content is wanted again."""
        dependents = self._loader.lineage.dependents(spec.name)
        return spec.load == "replace" and any(spec.name in self._source(name).replayed_with for name in dependents)

    def state(self) -> ReloadState:
        """Says what the reload has to do, or raises `Refused` if it cannot. Call it with the tables locked."""
        for table, load, needs in self.lost():
            raise Refused(
                f"Reloading {table} needs {needs}. Put it back, or start after it: it is of "
                f"{load.at:%Y-%m-%d %H:%M:%S}, so give --from a later time. Nothing was changed."
            )
        assessments = [assess(self._loader.definitions, name) for name in self.tables]
        for assessment in assessments:
            self._source(assessment.spec.name).require_input(self.loads(assessment.spec))
            self._require_enough(assessment)
        last_only = frozenset(name for name in self.tables if self._catalog.sources(name) and not self.replays(name))
        ids = {load.id for each in self._all_loads.values() for load in each}
        files = frozenset((name, file.path) for name, each in self._late.items() for d in each for file in d.files)
        tables, rekeyed = frozenset(self.tables), frozenset(a.spec.name for a in assessments if self._is_rekeyed(a))
        return ReloadState(tables, ids, self._since, last_only, files, keeping_keys=tables, rekeyed=rekeyed)

    def _is_rekeyed(self, assessment: Assessment) -> bool:
        """Whether the members that today's seeds do not give are to be deleted.

        A source that cannot replay may have lost members that are rightly kept, so only another key is reason enough.
        """
        if assessment.spec.load == "merge" and self._is_held_for_spelling(assessment.spec.name):
            return True
        changes = assessment.outdated if self.replays(assessment.spec.name) else assessment.breaking
        return assessment.spec.load == "merge" and any(change.other_members for change in changes)

    def parameters_left(self, table: str) -> list[Mapping[str, str]]:
        """Lists the values of --param whose members have yet to get their new keys, the longest unread first.

        One reload reads the source with one of them, so the table needs a reload for each.
        """
        spec, definitions = self._catalog.table(table), self._loader.definitions
        loads = definitions.history(table).of_source("").standing
        if not (loads and loads[-1].chosen_by) or spec.deletes_missing or spec.changes:
            return []
        if not self._is_rekeyed(assess(definitions, table)):
            return []
        last = {_scope(load.chosen_by): load for load in loads if load.chosen_by.keys() == loads[-1].chosen_by.keys()}
        today = definitions.of(table).settings
        left = (load for load in last.values() if load.definition != today and load.at >= self._since)
        return [load.chosen_by for load in sorted(left, key=lambda load: load.id)]

    def _is_held_for_spelling(self, table: str) -> bool:
        """Whether it, its staging or a child waits for this reload, since a key is no longer read as in format 1."""
        children = [table, *self._catalog.children(table)]
        holds = map(self._loader.ledger.hold, reach(children, self._catalog.sources))
        is_held = any(hold and hold.guard == SPELLING for hold in holds)
        return is_held and (self.replays(table) or self._has_padded_keys(table))

    def _has_padded_keys(self, table: str) -> bool:
        """Whether a stored business key has the spaces with which a database's driver filled a CHAR."""
        if not (layout := self._loader.definitions.stored_layout(table)):
            return False
        warehouse, padded = self._loader.ledger.warehouse, pl.col(pl.String).str.contains(" $|  ")
        stored = {value_field(column.name): column for column in warehouse.describe(table) or ()}
        texts = {f: c.type for f, c in stored.items() if f in layout.key and c.type and c.type.kind == "text"}
        keys = FieldTable(warehouse, table, {f: stored[f].name for f in texts}, texts)
        return (
            bool(texts) and sum(rows.filter(pl.any_horizontal(padded)).height for rows in keys.stream(list(texts))) > 0
        )

    def mends(self, assessment: Assessment) -> bool:
        """Whether the reload leaves no row in the table that means something else under today's seeds."""
        spec, history = assessment.spec, self._loader.ledger.history(assessment.spec.name)
        again = {load.id for load in self.loads(spec)}
        whole = self.replays(spec.name) and {load.id for load in history.standing} <= again
        return assessment.fix != "rebuild" and (
            assessment.fix != "full reload" or whole or not writer_for(spec).keeps_history
        )

    def _require_enough(self, assessment: Assessment) -> None:
        if not self.mends(assessment):
            rebuild = command("rebuild", assessment.spec.name)
            raise Refused(
                f"{assessment.why_held()} This reload cannot mend that: use `{rebuild}`. Nothing was changed."
            )

    def lost(self) -> list[tuple[str, Load, str]]:
        """Lists the loads to make again whose input is gone, newest first: table, load, and what it needs."""
        replaying = [(name, part) for name in self.tables for part in self._source(name).parts if part.replays]
        lost = [(name, *each) for name, part in replaying for each in part.lost(part.own(self._all_loads[name]))]
        present = self._lost_present
        return lost + [(name, *each) for name in self.tables if name in self._selected for each in present[name]]

    def leaves_as_it_is(self, table: str) -> bool:
        """Whether a dependent gets nothing again, so that it goes on needing a reload if it needed one."""
        history = self._loader.ledger.history(table)
        return any(load is history.of_source(load.source).last for load, _ in self._lost_present[table])

    @cached_property
    def _lost_present(self) -> dict[str, list[tuple[Load, str]]]:
        def of(table: str) -> list[tuple[Load, str]]:
            parts = (part for part in self._source(table).parts if not self._gets_news(part))
            return [(load, needs) for part in parts for load, needs in part.lost_present() if load.at >= self._since]

        return {name: of(name) for name in self.tables}

    def loads(self, spec: TableSpec) -> list[Load]:
        """Lists the table's loads that are made again."""
        return self._all_loads[spec.name]

    @cached_property
    def _all_loads(self) -> dict[str, list[Load]]:
        specs = [self._catalog.table(name) for name in self.tables]
        self._since = min([self._since, *(d.date for each in self._late.values() for d in each if d.date)])
        loads = {name: [x for part in self._source(name).parts for x in self._loads(part)] for name in self.tables}
        arrivals = {name: _arrivals(loads[name], self._late[name]) for name in self.tables}
        return {s.name: loads[s.name] + self._starting_points(s, loads[s.name], arrivals) for s in specs}

    @cached_property
    def _late(self) -> dict[str, list[Delivery]]:
        return {name: self._held_as_late(self._catalog.table(name)) for name in self.tables}

    def _held_as_late(self, spec: TableSpec) -> list[Delivery]:
        staged = spec.load == "replace" and spec.dataset and spec.dataset.holds_files
        return [delivery for delivery in self._loader.sources.pending(spec) if delivery.late] if staged else []

    def _loads(self, source: Source) -> list[Load]:
        """Chooses the loads of one source that are made again."""
        spec, history, since = source.spec, source.history, self._since
        if spec.watermark:
            later = [load for load in history.standing if load.at >= since]
            return later or ([] if spec.load == "append" else history.standing[-1:])
        if not source.replays:
            return [] if self._gets_news(source) else history.standing[-1:]
        if spec.load == "replace" and not (self.is_staging(spec) or keeps_each_date(spec)):
            return [load for load in history.newest_by_scope() if load.at >= since]
        outdated = {load.id: load for load in history.by_path.values() if load.outcome == "outdated"}
        later = [load for load in (*history.standing, *outdated.values()) if load.at >= since]
        return later or (self._still_in_force(source) if self._catalog.table(spec.name).later_sources else [])

    def _still_in_force(self, source: Source) -> list[Load]:
        """For one source of several that has delivered nothing since: the loads that its present values come from.

        They are made again if they can be, since no other source's delivery gives those columns.
        """
        newest = source.history.newest_by_scope()
        lost = {load.id for load, _ in source.lost(newest)}
        fitting = (load for load in newest if not mapping_error(self._catalog, source.spec, load))
        return [load for load in fitting if load.id not in lost]

    def _gets_news(self, source: Source) -> bool:
        """Whether a database upstream is read again, which makes a new delivery and no correction."""
        upstream = map(self._catalog.table, reach([source.spec.name], source.catalog.sources)[1:])
        return any(d.is_polled for s in upstream if s.name in self.tables for d in s.datasets)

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
