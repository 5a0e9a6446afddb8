"""Decides which pending deliveries a table may take in this batch, so that none is replaced in staging unread."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import datetime
from functools import cache
from itertools import chain

from metaflow_dagster.errors import Held, MetaflowError, command
from metaflow_dagster.ledger.records import Load
from metaflow_dagster.metadata.graph import reach
from metaflow_dagster.metadata.relatives import Lineage
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.sources.base import Context, Delivery, Source
from metaflow_dagster.sources.origins import origin_files
from metaflow_dagster.sources.queries import changes_unseen
from metaflow_dagster.sources.several import of_one_moment
from metaflow_dagster.sources.targets import keeps_each_date
from metaflow_dagster.sources.upstream import latest_date

_UNDATED = datetime.min  # as a step: undated files go first, until they have been joined to dated ones

Due = tuple[list[Delivery], str | None]  # the deliveries to take now, and the table that the others wait for


class Staging:
    """Keeps staging and the tables that it feeds in step, one date at a time.

    A *family* is the tables that feed one another, and its *roots* are those that read from outside. The roots take one
    date together, and the next only when the rest of the family has had it.
    """

    def __init__(self, sources: Context, lineage: Lineage) -> None:
        self._sources, self._lineage, self._catalog = sources, lineage, sources.catalog
        self._next_step = cache(self._find_next_step)

    def due(self, spec: TableSpec, deliveries: list[Delivery]) -> Due:
        """Gives the deliveries to take now, and the table that the others wait for."""
        waits_for = None
        if deliveries and self._lineage.dependents(spec.name) and not self._catalog.sources(spec.name):
            deliveries, waits_for = self._in_step(spec, deliveries)
        elif deliveries and spec.later_sources and self._lineage.dependents(spec.name):
            deliveries, waits_for = self._one_date(spec, deliveries)
        if deliveries and deliveries[0].upstream and (coming := self._on_its_way(spec, deliveries[0])):
            deliveries, waits_for = [], coming
        for parent in self._staged_parents(spec) if deliveries else ():
            if next_step := self._earliest(parent):
                early = [delivery for delivery in deliveries if delivery.date and delivery.date < next_step]
                deliveries, waits_for = early, parent if len(early) < len(deliveries) else waits_for
        return deliveries, waits_for

    def _source(self, table: str) -> Source:
        return self._sources.of(self._catalog.table(table))

    def _loads_so_far(self, table: str) -> list[Load]:
        return self._sources.reload.so_far(self._sources.ledger.history(table))

    def _on_its_way(self, spec: TableSpec, delivery: Delivery) -> str | None:
        """Finds a source that is about to have more of the delivery's date. Half of it would make false members."""
        feeding = reach([spec.name], self._lineage.sources)[1:]
        roots = [name for name in feeding if not self._catalog.sources(name)]
        date = delivery.date or delivery.input_date
        if len(roots) < 2 or not date or self._sources.reload.tables:
            return None
        in_hand = date == self._last_date(self._lineage.roots(spec.name))
        coming = (root for root in roots if in_hand and self._next_step(root) == date)
        return next(coming, None) or next((name for name in self._behind(feeding) if name in feeding), None)

    def _in_step(self, spec: TableSpec, deliveries: list[Delivery]) -> Due:
        """For a root: gives the deliveries of its next date or moment, unless another table has to catch up first."""
        first = deliveries[0]
        taken = [each for each in deliveries if each.date == first.date] if first.date else of_one_moment(deliveries)
        if first.late or self._may_mend(spec, first):
            return taken, None
        waits_for = self._before_date(spec, first.date) if first.date else self._before_undated(spec, first)
        return [] if waits_for else taken, waits_for

    def _one_date(self, spec: TableSpec, deliveries: list[Delivery]) -> Due:
        """For a table that is fed both by staging and directly, and feeds others: its own files keep in step too."""
        roots = [name for name in reach([spec.name], self._lineage.sources) if not self._catalog.sources(name)]
        waits_for = None
        if steps := [(step, root) for root in roots if (step := self._next_step(root))]:
            step, waits_for = min(steps)
            deliveries = [each for each in deliveries if each.upstream or (each.date or datetime.max) < step]
        return [each for each in deliveries if each.date == deliveries[0].date], waits_for

    def _before_date(self, spec: TableSpec, date: datetime) -> str | None:
        """Finds a table that must move on before this root takes the date.

        A database that was just read holds nothing up: its rows go with the next date.
        """
        roots = self._lineage.roots(spec.name)
        if date == self._last_date([spec.name]):
            return None
        sources = [name for name in self._lineage.family(spec.name) if name not in roots or self._has_files(name)]
        if behind := next(self._behind(sources), None):
            return None if date == self._last_date(roots) else behind
        earlier = (root for root in roots if (self._next_step(root) or date) < date)
        return next((root for root in earlier if not self._follows_dates(root)), None)

    def _follows_dates(self, root: str) -> bool:
        """Whether what it has pending is a change to an undated input, which lets dated deliveries go first."""
        loads = self._loads_so_far(root)
        return bool(loads) and not loads[-1].dated and bool(self._dated_partners(root))

    def _dated_partners(self, root: str) -> list[str]:
        """Lists the dated roots to which a table has already joined this one. A replay has no changes, only firsts."""
        if self._sources.reload.keeping_keys:
            return []
        started = [name for name in reach([root], self._lineage.dependents)[1:] if self._loads_so_far(name)]
        others = (name for name in reach(started, self._lineage.sources) if not self._catalog.sources(name))
        return [name for name in others if name != root and any(load.dated for load in self._loads_so_far(name)[-1:])]

    def _dates_to_come(self, root: str) -> str | None:
        """Finds a table that has a dated delivery to take before this root changes. A held one is not waited for."""
        for partner in self._dated_partners(root) if self._loads_so_far(root) else ():
            waiting = [partner] if self._next_step(partner) not in (None, _UNDATED) else []
            for name in chain(waiting, self._behind(reach([partner], self._lineage.dependents))):
                if not ((hold := self._sources.ledger.hold(name)) and not hold.queued):
                    return name
        return None

    def _before_undated(self, spec: TableSpec, delivery: Delivery) -> str | None:
        """Finds a table that must move on before this root takes an undated delivery."""
        behind = next(self._behind(self._fed(spec)), None) if self._loads_so_far(spec.name) else None
        return behind or self._dates_to_come(spec.name) or self._loaded_earlier(spec, delivery)

    def _may_mend(self, spec: TableSpec, delivery: Delivery) -> bool:
        """Whether all that the table waits for is held, and the delivery takes the place of what was held there."""
        fed, ledger = self._fed(spec), self._sources.ledger
        held = [name for name in fed[1:] if (hold := ledger.hold(name)) and not hold.failed]
        if not held or not set(self._behind(fed)) <= set(reach(held, self._lineage.dependents)):
            return False
        if spec.load == "consolidate" or not delivery.files:
            return True
        if delivery.date:
            return delivery.date <= (self._last_date(self._lineage.roots(spec.name)) or _UNDATED)
        last = ledger.history(spec.name).last
        return last is not None and delivery.files[0].path in last.files

    def _loaded_earlier(self, spec: TableSpec, delivery: Delivery) -> str | None:
        """Finds a root whose pending undated file was first loaded before this one.

        A reload takes undated files in the order in which they were first loaded, so that they meet as they did.
        """
        for root in self._lineage.roots(spec.name) if delivery.time else ():
            waiting = self._sources.pending(self._catalog.table(root))[:1]
            if any(other.time and delivery.time and not other.date and other.time < delivery.time for other in waiting):
                return root
        return None

    def _fed(self, spec: TableSpec) -> list[str]:
        """The table itself, and all that it feeds."""
        return reach([spec.name], self._lineage.dependents)

    def _behind(self, sources: Iterable[str]) -> Iterator[str]:
        """The tables that have yet to take something from one of these."""
        for source in sources:
            for name in self._lineage.dependents(source):
                if self._source(name).is_behind(source) and not self._starts_later(name):
                    yield name

    def _starts_later(self, table: str) -> bool:
        """Whether it lacks a source whose first delivery is pending at some date."""
        roots = [name for name in reach([table], self._lineage.sources) if not self._catalog.sources(name)]
        unstarted = (name for name in roots if not self._loads_so_far(name))
        needs_all = not self._catalog.table(table).later_sources
        return needs_all and any(self._next_step(name) not in (None, _UNDATED) for name in unstarted)

    def _has_files(self, root: str) -> bool:
        return any(dataset.holds_files for dataset in self._catalog.table(root).datasets)

    def _find_next_step(self, root: str) -> datetime | None:
        """Gives the date of a root's next pending file, `_UNDATED` if it has none, or None with no such file.

        A folder that cannot be listed may hold any date. Its own table reports the failure.
        """
        try:
            deliveries = self._sources.pending(self._catalog.table(root)) if self._has_files(root) else []
        except MetaflowError:
            return _UNDATED
        return (deliveries[0].date or _UNDATED) if deliveries else None

    def _earliest(self, table: str) -> datetime | None:
        """Gives the earliest step that any root of the table's family has pending."""
        return min(filter(None, map(self._next_step, self._lineage.roots(table))), default=None)

    def _last_date(self, roots: list[str]) -> datetime | None:
        """Gives the date that these roots took last."""
        loads = [load for root in roots for load in self._loads_so_far(root)[-1:] if load.dated]
        return max(loads, key=lambda load: load.id).at if loads else None

    def _staged_parents(self, spec: TableSpec) -> list[str]:
        """Parents that advance a date at a time, and that do not in turn wait for this table."""
        parents = [name for name in self._catalog.parents(spec.name) if name in self._lineage.needs(spec.name)]
        staged = [name for name in parents if len(self._lineage.family(name)) > 1]

        def tied(name: str) -> list[str]:
            return [*self._lineage.family(name), *self._catalog.upstream(name)]

        return [name for name in staged if spec.name not in reach([name], tied)]


def hold_late(spec: TableSpec, deliveries: list[Delivery], context: Context) -> list[Delivery]:
    """Marks as held the staged deliveries that come too late for the tables that they feed.

    A delivery can be the newest of its own scope, and yet be older than what came from another scope or source.
    """
    if spec.load != "replace" or not any(delivery.date for delivery in deliveries):
        return deliveries
    names = reach([spec.name], Lineage(context.catalog).dependents)
    parts = (part for name in names[1:] for part in context.of(context.catalog.table(name)).parts)
    fed = [part for part in parts if set(names) & set(part.catalog.sources(part.spec.name))]
    joins = [part.spec.name for part in fed if _cannot_go_back(part)]
    fed = [part for part in fed if part.spec.name not in joins]
    had = {part: date for part in fed if (date := latest_date(_staged_loads(part)))}
    lasting = [part for part in fed if _keeps_history(part)]
    until = max((had.get(part) or _passed_by(part) for part in lasting), default=datetime.min)

    def is_late(delivery: Delivery) -> bool:
        return bool(had or lasting) if delivery.outdated else (delivery.date or until) < until

    return [
        _held(spec, each, (lasting or fed)[0].spec.name) if is_late(each) else _noted(each, joins)
        for each in deliveries
    ]


def missed_deliveries(source: Source) -> list[Load]:
    """Lists the dated deliveries that went through staging without this table, as they do while it is not active.

    Only those since its last reload count, since that went back as far as it was asked to, or could.
    """
    since = reload.id if (reload := source.history.last_reload) else 0
    lasting = (part for part in source.parts if part.history.last and _keeps_history(part))
    return sorted((load for part in lasting for load in _not_taken(part, since)), key=lambda load: load.at)


def _not_taken(source: Source, since: int) -> Iterator[Load]:
    """Follows the staging upstream. A join starts only when all its tables have begun, so it misses nothing before."""
    ledger, settled, staging = source.ledger, source.history.settled, source.replayed_with
    if not (staging and settled):
        return
    last_of_date, start = {load.date: load.id for load in settled}, settled[0].id if len(staging) > 1 else 0
    taken = {number for load in settled for number in load.upstream.values()}
    had = cache(lambda: {(load.date, digest) for load in settled for digest in origin_files(ledger, load).values()})
    for name in staging:
        history = ledger.history(name)
        outdated = {load.id: load for load in history.by_path.values() if load.outcome == "outdated"}
        for load in (*(load for load in history.standing if load.changed), *outdated.values()):
            followed = load.id not in outdated and last_of_date.get(load.date, 0) > load.id
            if load.dated and load.id > max(since, start) and load.id not in taken and not followed:
                files = {(load.date, digest) for digest in origin_files(ledger, load).values()}
                yield from () if files and files <= had() else [load]
        yield from _not_taken(source.context.of(source.catalog.table(name)), since)


def _cannot_go_back(source: Source) -> bool:
    """Whether the table joins dated input to undated input, whose past no reload could show again."""
    catalog, names = source.catalog, reach([source.spec.name], source.catalog.sources)
    undated = any(last and not last.dated for last in (source.ledger.history(name).last for name in names[1:]))
    undated = undated or any(changes_unseen(catalog.table(name), catalog, {}) for name in names)
    return undated and source.spec.load != "append" and not source.replays


def _noted(delivery: Delivery, joins: list[str]) -> Delivery:
    note = (
        f"A later date is already staged, so the history of {', '.join(joins)} stays as it is: "
        "its undated input cannot be read as it was then."
    )
    return replace(delivery, note=note) if joins and delivery.outdated else delivery


def _staged_loads(source: Source) -> list[Load]:
    """Lists the loads that the table took from today's sources, and not before staging was put in front of it."""
    sources = set(source.catalog.sources(source.spec.name))
    return [load for load in source.history.standing if sources & set(load.upstream)]


def _passed_by(source: Source) -> datetime:
    """For a table that could not start yet: the date up to which its sources have replaced what it never had."""
    loads = (source.ledger.history(name).standing for name in reach([source.spec.name], source.catalog.sources)[1:])
    return max(filter(None, (latest_date(each) for each in loads if len(each) > 1)), default=datetime.min)


def _keeps_history(source: Source) -> bool:
    return (keeps_each_date(source.spec) or source.spec.load != "replace") and source.replays


def _held(spec: TableSpec, delivery: Delivery, dependent: str) -> Delivery:
    message = (
        f"{delivery.name} is older than a delivery that has been staged for {dependent}. "
        f"Work it in with `{command('reload', spec.name)} --from {delivery.date:%Y-%m-%d}`, "
        f"or `{command('skip', spec.name)}`."
    )
    return replace(delivery, late=True, obstacle=Held(message))
