"""The seeds' own tables as sources."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from itertools import product
from pathlib import PurePosixPath

import polars as pl

from metaflow_dagster.datasets.files import read_files
from metaflow_dagster.errors import Held, command
from metaflow_dagster.frames.names import source_field, value_field
from metaflow_dagster.frames.reading import Notation, Reading, SourceColumn, SpooledReading, as_chunk
from metaflow_dagster.frames.text import widened
from metaflow_dagster.ledger.history import History
from metaflow_dagster.ledger.records import Load
from metaflow_dagster.merge.fields import KEY, LOAD_ID
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.graph import reach
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.sources.base import Context, Delivery, OpenDelivery, ReloadState, Source
from metaflow_dagster.sources.joins import Join
from metaflow_dagster.sources.origins import EarlierWay, origin_files
from metaflow_dagster.sources.targets import FileTargets, with_original_text
from metaflow_dagster.tables.children import unknown_field
from metaflow_dagster.tables.table import Table, live_rows
from metaflow_dagster.warehouse.base import Condition


class UpstreamSource(Source):
    """A source made of the seeds' own tables."""

    @cached_property
    def _earlier_way(self) -> EarlierWay:
        return EarlierWay(self.ledger, self.spec.name, self.catalog.sources(self.spec.name))

    @property
    def _join(self) -> Join:
        return Join(self.history, {name: self.ledger.history(name) for name in self.catalog.sources(self.spec.name)})

    def _less_what_came_another_way(self, deliveries: list[Delivery]) -> list[Delivery]:
        new = (delivery for delivery in deliveries if not self._earlier_way.took(delivery, self.reload))
        return [self._earlier_way.correcting(delivery, self.reload, self.spec.load == "append") for delivery in new]

    def lost(self, loads: Sequence[Load]) -> list[tuple[Load, str]]:
        """Lists the loads whose input the tables upstream cannot give again.

        What came by today's way is for the tables upstream to answer for.
        """
        if not self.replays:
            last_too = self.spec.load == "append" or self._join.has_news()
            return super().lost(loads if last_too else loads[:-1])
        other = {load.id for load in self._earlier_way.standing}
        files = [(load, origin_files(self.ledger, load)) for load in loads if load.id in other]
        lost = super().lost([load for load, had in files if not (had and self.can_give(had, load.date))])
        return lost + list(self._lost_to_corrections(loads))

    def _lost_to_corrections(self, loads: Sequence[Load]) -> Iterator[tuple[Load, str]]:
        """Finds the loads of which staging has only a correction, which this table skipped or undid."""
        unwanted = [load for load in self.history.settled if load.is_unwanted and load.dated]
        for later, load in product(unwanted, loads):
            if later.date == load.date and later.id > load.id and self._is_staged_instead(later, load):
                yield load, f"{load.delivery} as it was before the correction that was {later.outcome}"

    def _is_staged_instead(self, later: Load, load: Load) -> bool:
        """Whether staging has, or is about to have, the files of `later` in place of the load's."""
        had, corrected = origin_files(self.ledger, load), origin_files(self.ledger, later)
        only_later = set(corrected.values()) - set(had.values())
        if not (only_later and had.keys() & corrected.keys()):
            return False
        upstream = map(self.catalog.table, reach([self.spec.name], self.catalog.sources)[1:])
        pending = ((spec, each) for spec in upstream for each in self.context.pending(spec) if each.date == load.date)
        names = {PurePosixPath(path).name for path in corrected}
        coming = {
            self.connections.digest(spec.for_source(delivery.source), file)
            for spec, delivery in pending
            for file in delivery.files
            if PurePosixPath(file.path).name in names
        }
        histories = map(self.ledger.history, self.catalog.sources(self.spec.name))
        staged = (origin_files(self.ledger, x) for each in histories for x in each.standing if x.date == load.date)
        return bool(only_later & (coming or {digest for files in staged for digest in files.values()}))

    def can_give(self, files: Mapping[str, str], date: datetime | None) -> bool:
        upstream = [self.context.of(self.catalog.table(name)) for name in self.catalog.sources(self.spec.name)]
        return any(source.can_give(files, date) for source in upstream)


class ContentSource(UpstreamSource):
    """Takes the whole content of some of the seeds' tables, each time that one of them has changed."""

    def pending(self) -> list[Delivery]:
        """Gives the sources' present content as one delivery, unless the table has had it."""
        if not (delivery := content(self._join.sources, self.history, self.reload)):
            return []
        delivery = replace(delivery, upstream={**delivery.upstream, **self._moved_references(), **self._removals()})
        had = has_had(self.history, delivery.upstream, self.reload)
        outranked = self.spec.load != "append" and not self.reload.tables and self._is_outranked(delivery)
        if had and not (outranked or self._has_other_changes()):
            return []
        if self.spec.load != "append" and not (self.reload.keeping_keys and self.replays):
            unknown = bool(self.reload.tables) and self._reads_outside_tables
            delivery = self._join.timed(delivery, changed_elsewhere=had or unknown or outranked)
        if self.reload.tables and self._was_unwanted(delivery):
            return [replace(delivery, unwanted=True)]
        new = self._less_what_came_another_way([delivery])
        return [self._as_due(each) for each in new if not self.reload.tables or self._is_reloaded(each)]

    def run_parameters(self, delivery: Delivery) -> Mapping[str, str]:
        """Gives the values of --param that chose the rows, here or in staging.

        A `replace` table holds only the rows that its last load's parameters chose.
        """
        staged = (name for name in self.catalog.sources(self.spec.name) if self.catalog.table(name).load == "replace")
        loads = filter(None, (self.ledger.history(name).last for name in staged))
        return {n: v for load in loads for n, v in load.run_parameters.items()} | dict(super().run_parameters(delivery))

    def lost_present(self) -> list[tuple[Load, str]]:
        last, unwanted = self.history.last, self.history.last_unwanted
        if not (last and unwanted) or self.replays or self.pending():
            return []
        return [(last, f"{last.delivery} as it was, since what its source now holds was {unwanted.outcome}")]

    def _was_unwanted(self, delivery: Delivery) -> bool:
        """Whether undated files that a reload has just staged again are ones that the table skipped or undid."""
        unwanted = (load for load in self.history.settled if load.is_unwanted and not load.dated)
        sources = self._join.sources
        wanted = _origins(delivery.upstream, sources)
        alike = (load for load in unwanted if _origins(load.upstream, sources) == wanted)
        return not (delivery.date or delivery.corrects) and any(origin_files(self.ledger, load) for load in alike)

    def _has_other_changes(self) -> bool:
        """Whether something outside the seeds' tables has changed the content. Only a query can tell."""
        return False

    def _is_outranked(self, delivery: Delivery) -> bool:
        """Whether the table once read other tables, whose later dates would hide the present content of today's.

        Staging that only passes files on is another matter: an earlier date there is a late file.
        """
        if self.spec.source_table and self.replays:
            return False
        sources = self.catalog.sources(self.spec.name)
        latest = max(self.history.standing, key=lambda load: load.at, default=None)
        if not (latest and delivery.date and latest.at > delivery.date and self._had_other_tables(latest)):
            return False
        upstream = reach(sources, self.catalog.sources)
        return not any(self.context.pending(self.catalog.table(name)) for name in upstream)

    def _had_other_tables(self, load: Load) -> bool:
        return not {key for key in load.upstream if " -> " not in key} <= set(self.catalog.sources(self.spec.name))

    def _as_due(self, delivery: Delivery) -> Delivery:
        """Completes a delivery for a reload: whether it is a snapshot, and which loads it corrects."""
        undated_again = self.spec.name in self.reload.last_only and not delivery.date
        delivery = replace(delivery, complete=not self.replays and self.spec.name in self.reload.rekeyed)
        if not undated_again:
            return delivery
        left = self.reload.left(self.history)
        if self.spec.load == "append":
            return replace(delivery, corrects=left)
        return self._join.again(delivery, left, reproducible=not self._reads_outside_tables)

    @property
    def _reads_outside_tables(self) -> bool:
        """Whether it also reads tables outside the seeds, which cannot be read as they were at an earlier load."""
        return False

    def _removals(self) -> dict[str, int]:
        """Finds the last time that `undo --delivery` changed each source. To `append`, that is no new rows."""
        sources = {} if self.spec.load == "append" else self._join.sources
        last = {f"{name} -> undo": last_removal(history) for name, history in sources.items()}
        return {name: number for name, number in last.items() if number}

    def _loads_so_far(self, table: str) -> list[Load]:
        return self.reload.so_far(self.ledger.history(table))

    def _moved_references(self) -> dict[str, int]:
        """Finds the parents' loads that last moved references in its sources. To `append`, those are not new rows."""
        spec = self.spec
        sources = () if spec.load == "append" or spec.watermark else self.catalog.sources(spec.name)
        by_seeds = {
            f"{name} -> {name}": last_catch_up(self.ledger.history(name))
            for name in sources
            if self.catalog.parents(name)
        }
        return by_seeds | {
            f"{source} -> {parent}": last_correction(self._loads_so_far(parent))
            for source in sources
            for parent in self.catalog.parents(source)
            if parent not in (source, spec.name) and self.catalog.table(parent).surrogate_key
        }

    def _is_reloaded(self, delivery: Delivery) -> bool:
        """Whether a reload wants this content. It does not want what staging held before the replay starts."""
        upstream = reach([self.spec.name], self.catalog.sources)[1:]
        left = [load for name in upstream for load in self.reload.left(self.ledger.history(name))]
        if self.spec.name in self.reload.last_only:
            return not left
        if any(load.at < self.reload.since for load in left):
            return False
        in_range = delivery.date is not None and delivery.date >= self.reload.since
        return in_range or any(load.id in self.reload.loads for load in delivery.corrects)

    def is_behind(self, upstream: str) -> bool:
        if self.reload.tables or self._earlier_way:
            return super().is_behind(upstream)
        latest = version(self._loads_so_far(upstream))
        return bool(latest) and not has_had(self.history, {upstream: latest}, self.reload)

    @property
    def replays(self) -> bool:
        upstream = map(self.catalog.table, self.catalog.sources(self.spec.name))
        staged = all(each.load == "replace" and each.active and self.context.of(each).replays for each in upstream)
        return staged and not self.spec.watermark and (self.spec.load == "append" or not self._has_lost_its_past)

    @property
    def _has_lost_its_past(self) -> bool:
        return self._reads_outside_tables or self._join.is_mixed()

    @property
    def replayed_with(self) -> Sequence[str]:
        return self.catalog.sources(self.spec.name) if self.replays else ()


class TableSource(ContentSource):
    """Another table's live, current rows."""

    def open(self, opened: OpenDelivery) -> Reading:
        upstream = self.catalog.table(self.spec.source_table or "")
        history = self.ledger.history(upstream.name)
        replaced = upstream.load in ("replace", "consolidate")
        loads = history.newest_by_scope(self.reload.loads) if replaced else history.standing
        return _read_table(upstream, loads, opened, self.context, whole=True)

    def lost(self, loads: Sequence[Load]) -> list[tuple[Load, str]]:
        """Lists the loads whose rows the source table cannot give again.

        A `replace` table takes all the rows of an `append` table, which keeps those of each of its deliveries.
        """
        upstream = self.catalog.table(self.spec.source_table or "")
        if (self.spec.load, upstream.load) != ("replace", "append"):
            return super().lost(loads)
        kept = {load.id for load in self.ledger.history(upstream.name).standing}

        def is_there(load: Load) -> bool:
            if load.upstream.get(upstream.name) in kept:
                return True
            files = origin_files(self.ledger, load)
            return bool(files) and self.can_give(files, load.date)

        return Source.lost(self, [load for load in loads if not is_there(load)])


class AppendedRowsSource(UpstreamSource):
    """The rows that an `append` table gains: one delivery for each of its loads."""

    @property
    def _upstream(self) -> TableSpec:
        return self.catalog.table(self.spec.source_table or "")

    def pending(self) -> list[Delivery]:
        name = self._upstream.name
        new = pending_loads(name, self.ledger.history(name), self.history, self.reload)
        return self._less_what_came_another_way(new)

    def open(self, opened: OpenDelivery) -> Reading:
        load = self.ledger.history(self._upstream.name).by_id[opened.delivery.upstream[self._upstream.name]]
        return _read_table(self._upstream, [load], opened, self.context, whole=False)

    @property
    def replays(self) -> bool:
        return True


def takes_each_load(spec: TableSpec, catalog: Catalog) -> bool:
    """Whether it takes its source's new rows, and not all of them."""
    appended = spec.source_table is not None and catalog.table(spec.source_table).load == "append"
    return appended and not spec.needs_complete_deliveries


def pending_loads(source: str, upstream: History, own: History, reload: ReloadState) -> list[Delivery]:
    """Gives a delivery for each load of an `append` table. One that corrects a load corrects what was taken from it."""
    passed_over = (load for load in own.settled if load.outcome != "loaded")
    taken = {load.upstream.get(source) for load in (*reload.so_far(own), *passed_over)}
    new = [load for load in reload.so_far(upstream) if load.changed and load.id not in taken]
    mine = {load.upstream.get(source): load for load in own.standing} if new else {}
    return [
        Delivery(
            f"{source} ({_first_name(load)})",
            load.date,
            parameters=load.parameters,
            upstream={source: load.id},
            one_load=True,
            corrects=tuple(mine[earlier.id] for earlier in upstream.with_corrected(load) if earlier.id in mine),
        )
        for load in sorted(new, key=lambda load: load.at)
    ]


def _first_name(load: Load) -> str:
    """The name that the delivery had where it came in, however many tables have passed it on."""
    passed_on = any(load.delivery.startswith(f"{name} (") for name in load.upstream)
    return load.delivery.partition(" (")[2][:-1] if passed_on else load.delivery


def content(sources: Mapping[str, History], own: History, reload: ReloadState) -> Delivery | None:
    """The sources' whole content as a delivery, be it new to the table or not. None until each has had a load."""
    loads = {name: reload.so_far(history) for name, history in sources.items()}
    versions = {name: version(each) for name, each in loads.items()}
    if not all(versions.values()):
        return None
    if date := max(filter(None, map(latest_date, loads.values())), default=None):
        name = f"{', '.join(sources)} of {date:%Y-%m-%d %H:%M:%S}".removesuffix(" 00:00:00")
        return Delivery(name, date, upstream=versions, corrects=tuple(x for x in own.standing if x.date == date))
    origins = _origins(versions, sources)
    redone = tuple(load for load in reload.left(own) if _origins(load.upstream, sources) == origins)
    return Delivery(", ".join(sources), upstream=versions, corrects=redone)


def _origins(versions: Mapping[str, int], sources: Mapping[str, History]) -> dict[str, int]:
    """An undated delivery is known in a reload by the loads that first brought its content."""
    return {name: sources[name].origin(load_id) for name, load_id in versions.items() if name in sources}


def has_had(own: History, versions: Mapping[str, int], reload: ReloadState) -> bool:
    """Whether the table has taken these versions of its sources.

    The last load counts as well as the last skip, since undoing a source brings its earlier version back.
    """
    latest = [load for load in (*own.settled[-1:], own.last) if load and load.id not in reload.loads]
    return any(all(load.upstream.get(name, 0) == wanted for name, wanted in versions.items()) for load in latest)


def version(loads: Sequence[Load]) -> int:
    """The last of these loads that changed their table; 0 if there is none."""
    return next((load.id for load in reversed(loads) if load.changed), 0)


def last_correction(loads: Sequence[Load]) -> int:
    """The last of a parent's loads that moved references in other tables; 0 if there is none."""
    return next((load.id for load in reversed(loads) if load.counts.corrected), 0)


def last_catch_up(history: History) -> int:
    """The last record of a table whose references moved without a parent's load; 0 if there is none."""
    return next(
        (load.id for load in reversed(history.records) if load.outcome == "altered" and load.counts.corrected), 0
    )


def last_removal(history: History) -> int:
    """The last record of a delivery being taken out of the table's rows; 0 if there is none."""
    return next((load.id for load in reversed(history.records) if load.outcome == "altered" and load.changed), 0)


def latest_date(loads: Sequence[Load]) -> datetime | None:
    return max((load.at for load in loads if load.dated), default=None)


def _read_table(spec: TableSpec, loads: list[Load], opened: OpenDelivery, context: Context, whole: bool) -> Reading:
    """Reads what these loads left in a table: all its live rows, or only those of the one load."""
    reading = (
        _read_target(spec, loads, opened, context.targets) if spec.target else _read_stored(spec, loads, opened, whole)
    )
    renamer = context.ledger.history(spec.name).renamer
    each = [{renamer(load.id, {})(field): how for field, how in (load.as_written or {}).items()} for load in loads]
    notations = {
        f: Notation(*how) for last in each[-1:] for f, how in last.items() if all(o.get(f, how) == how for o in each)
    }
    given = [set(load.fields or ()) - set(load.as_written or ()) for load in loads if load.counts.inserted]
    notations = {field: how for field, how in notations.items() if not any(field in fields for fields in given)}
    return AsWritten(reading, notations) if notations else reading


@dataclass(frozen=True)
class AsWritten:
    """Gives the untyped columns of a staging table as their file did, so that the staging changes no result."""

    source: Reading
    notations: Mapping[str, Notation]  # by field

    @property
    def place(self) -> str:
        return self.source.place

    @cached_property
    def columns(self) -> tuple[SourceColumn, ...]:
        return tuple(
            replace(column, type=None, canonical=how.canonical, notation=how)
            if (how := self.notations.get(value_field(column.name)))
            else column
            for column in self.source.columns
        )

    def chunks(self) -> Iterator[pl.DataFrame]:
        texts = {source_field(at): pl.String() for at, column in enumerate(self.columns) if column.notation}
        return (widened(chunk, texts) for chunk in self.source.chunks())

    def locate(self, records: Sequence[int]) -> list[str]:
        return self.source.locate(records)


def _read_stored(spec: TableSpec, loads: list[Load], opened: OpenDelivery, whole: bool) -> Reading:
    """Reads a table in the warehouse: its live rows if `whole`, and otherwise those of the one load."""
    table = opened.txn.table(spec.name)
    fields = _fields(table, loads)
    where = live_rows(table.layout.versioned) if whole else [Condition(LOAD_ID, "=", loads[0].id)]
    where += [Condition(unknown, "!=", table.unknown_key)] if (unknown := unknown_field(opened.txn, table)) else []
    spool = opened.spool()
    for chunk in table.stored.stream(fields, where, [KEY] if table.layout.has_numbered_key else []):
        spool.append(as_chunk(chunk, spool.rows))
    columns = tuple(SourceColumn(table.schema.names[name], table.schema.types[name]) for name in fields)
    return SpooledReading(spec.name, columns, spool)


def _read_target(spec: TableSpec, loads: list[Load], opened: OpenDelivery, targets: FileTargets) -> Reading:
    """Reads the files that these loads of a file target wrote, or holds the delivery if one is gone."""
    assert spec.target
    paths = list(dict.fromkeys(load.output for load in loads if load.output))
    store, files = targets.find(spec, paths)
    if len(files) < len(paths):
        gone = [path for path in paths if path not in {file.path for file in files}]
        raise Held(
            f"{gone[0]}, which {spec.name} wrote, is gone. Write it again with `{command('reload', spec.name)}`."
        )
    plain = [replace(file, parameters={}, date=None) for file in files]
    reading = opened.resources.enter_context(read_files(store, plain, spec.target))
    return with_original_text(reading, spec.target, files)


def _fields(table: Table, loads: list[Load]) -> list[str]:
    """Lists the fields to read. A column that the table is no longer given is missing to dependents, not stale."""
    fields = [name for name in table.schema.names if name == KEY or name.startswith(".")]
    spec = table.spec
    if spec.load == "merge" and (spec.rules or spec.on_drift == "add"):
        return fields
    rename = table.history.renamer
    loads = loads[-1:] if spec.load == "merge" else loads
    given = {rename(load.id, table.schema.renamed)(field) for load in loads for field in load.fields or ()}
    dropped = set(table.layout.types) - given - {value_field(column.name) for column in spec.columns}
    return [name for name in fields if name not in dropped]
