"""Chooses the command that brings a table in line with its seeds, given what input can still be had."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta

from metaflow_dagster.errors import command
from metaflow_dagster.ledger.records import Load
from metaflow_dagster.loading.loader import Loader
from metaflow_dagster.loading.rebinding import rebind
from metaflow_dagster.metadata.relatives import reach
from metaflow_dagster.repairs.rebuild import describe_loss, lost_input, rebuild_scope
from metaflow_dagster.repairs.reload_scope import ReloadScope
from metaflow_dagster.sources.queries import is_query
from metaflow_dagster.tables.changes import Assessment, assess


@dataclass(frozen=True)
class Remedy:
    command: str
    cost: str = ""  # what it cannot bring back, as a sentence with a leading space


def remedy_for(loader: Loader, assessment: Assessment) -> Remedy:
    """Names a reload or a rebuild that will not be refused for lack of input, and keeps history wherever it can."""
    name = assessment.spec.name
    if assessment.fix != "rebuild":
        scope = ReloadScope(loader, [name], None)
        lost = [*scope.lost(), *_unreadable(loader, scope)]
        if not lost and (assessment.fix == "reload" or scope.replays(name)):
            return Remedy(command("reload", name))
        if assessment.fix == "reload":
            since = _first_time_after(loader, name, max(load.at for _, load, _ in lost))
            text = since.isoformat().removesuffix("T00:00:00")
            cost = f" Not all can be loaded again ({describe_loss(lost)}), so what came before {text} stays as it is."
            return Remedy(command("reload", name, "--from", text), cost)
    if lost := lost_input(loader, rebuild_scope(loader, [name])):
        cost = f" A rebuild would lose history: {describe_loss(lost)}. To keep it, change the seeds back."
        return Remedy(command("rebuild", name, "--lose-history"), cost)
    return Remedy(command("rebuild", name))


def _unreadable(loader: Loader, scope: ReloadScope) -> Iterator[tuple[str, Load, str]]:
    """Finds the deliveries that lack a column which the seeds now map, and would if they were read again."""
    definitions = loader.definitions
    for spec in map(loader.catalog.table, scope.tables):
        upstream = reach([spec.name], loader.catalog.sources)[1:]
        if not scope.replays(spec.name) or is_query(spec) or any(assess(definitions, n).outdated for n in upstream):
            continue
        today, fits = definitions.of(spec.name).settings or {}, {}
        for load in scope.loads(spec):
            read_alike = not load.definition or load.definition["reading"] == today["reading"]
            if load.schema and read_alike and not (load.files and upstream):
                if id(load.schema) not in fits:
                    fits[id(load.schema)] = rebind(loader.catalog, spec, load.schema, lenient=False) is not None
                if not fits[id(load.schema)]:
                    yield spec.name, load, f"a column that {load.delivery} lacks"


def _first_time_after(loader: Loader, table: str, last_lost: datetime) -> datetime:
    """Finds the earliest time from which a reload has all its input, such as what staging held at that time."""
    tables = ReloadScope(loader, [table], None).tables
    times = sorted({load.at for name in tables for load in loader.ledger.history(name).standing})
    for time in (time for time in times if time > last_lost):
        if not ReloadScope(loader, [table], time).lost():
            return time
    return max([last_lost, *times]).replace(microsecond=0) + timedelta(seconds=1)
