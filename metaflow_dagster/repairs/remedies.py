"""Chooses the command that brings a table in line with its seeds, given what input can still be had."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from metaflow_dagster.conform.column_names import listed
from metaflow_dagster.errors import Held, MissingColumns, command
from metaflow_dagster.ledger.records import Load
from metaflow_dagster.loading.loader import Loader
from metaflow_dagster.loading.rebinding import mapping_error
from metaflow_dagster.metadata.graph import reach
from metaflow_dagster.metadata.python_sources import may_take_argument
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.repairs.rebuild import describe_loss, lost_input, rebuild_scope
from metaflow_dagster.repairs.reload_scope import ReloadScope
from metaflow_dagster.sources.base import Source
from metaflow_dagster.sources.databases import used_parameters
from metaflow_dagster.sources.queries import is_query
from metaflow_dagster.tables.assessment import Assessment, assess
from metaflow_dagster.tables.definition import Json
from metaflow_dagster.tables.migration import relatives_read


@dataclass(frozen=True)
class Remedy:
    """The command to suggest for a table whose seeds have changed."""

    command: str
    cost: str = ""  # what it cannot bring back, or what must be done first, as a sentence with a leading space


@dataclass(frozen=True)
class _Unreadable:
    """A loaded delivery whose columns do not fit today's seeds."""

    table: str
    load: Load
    error: Held
    is_newest: bool  # of its source

    @property
    def blames_the_seeds(self) -> bool:
        """Whether no delivery could load. A column that even the newest one lacks may come with the next."""
        return self.is_newest and not isinstance(self.error, MissingColumns)

    def as_lost(self) -> tuple[str, Load, str]:
        if isinstance(self.error, MissingColumns):
            return self.table, self.load, f"{listed(self.error.names)}, which {self.load.delivery} lacks"
        return self.table, self.load, f"other columns in {self.load.delivery}: {str(self.error).rstrip('.')}"

    def advice(self) -> str:
        return f" Mend the seeds of {self.table} first, since they cannot load {self.error}"


def remedy_for(loader: Loader, assessment: Assessment, waiting: Sequence[str] = ()) -> Remedy:
    """Name a reload or a rebuild that will not be refused, and that keeps history wherever it can.

    If another table's breaking change would stop it, that table's remedy comes first. `waiting` are the tables whose
    own remedies were put off for this one.
    """
    name = assessment.spec.name
    remedy, in_the_way = _reload(loader, assessment) or _rebuild(loader, [name])
    if first := next((table for table in in_the_way if table not in (name, *waiting)), None):
        remedy = remedy_for(loader, assess(loader.definitions, first), [*waiting, name])
        return replace(remedy, cost=f" {first} has to be mended first.{remedy.cost}")
    return _rebuild(loader, [*waiting, name])[0] if in_the_way else remedy


def remedy_for_late_file(loader: Loader, table: str, date: datetime) -> Remedy:
    """Names the reload that works a late file into staging, or `skip` if later input that it needs is gone."""
    if lost := ReloadScope(loader, [table], datetime(date.year, date.month, date.day)).lost():
        return Remedy(command("skip", table), f" That reload would be refused: {describe_loss(lost)}.")
    return Remedy(command("reload", table, "--from", f"{date:%Y-%m-%d}"))


def inactive_obstacle(loader: Loader, spec: TableSpec) -> Assessment | None:
    """Finds an inactive table whose breaking change stops this one's loads. No command can reach such a table."""
    inactive = (name for name in relatives_read(loader.catalog, spec) if not loader.catalog.table(name).active)
    return next((each for name in inactive if (each := assess(loader.definitions, name)).breaking), None)


def _reload(loader: Loader, assessment: Assessment) -> tuple[Remedy, list[str]] | None:
    """Give the reload that mends the table, if there is one, and the tables that would stop it."""
    name, scope = assessment.spec.name, ReloadScope(loader, [assessment.spec.name], None)
    if assessment.fix == "rebuild":
        return None
    remedy, unreadable = Remedy(command("reload", name)), list(_unreadable(loader, scope.tables, scope.loads))
    if faulty := next((each for each in unreadable if each.blames_the_seeds), None):
        return replace(remedy, cost=faulty.advice()), []
    if lost := [*scope.lost(), *(each.as_lost() for each in unreadable)]:
        since = _first_time_after(loader, name, max(load.at for _, load, _ in lost))
        text = since.isoformat().removesuffix("T00:00:00")
        cost = f" Not all can be loaded again ({describe_loss(lost)}), so what came before {text} stays as it is."
        if assessment.breaking and assessment.spec.load == "append":
            cost += " The new source's rows are added to that. If it repeats those, rebuild the table instead."
        remedy, scope = Remedy(command("reload", name, "--from", text), cost), ReloadScope(loader, [name], since)
    remedy = _for_next_parameters(loader, scope, name) or remedy
    if assessment.fix == "full reload" and (lost or not scope.replays(name)):
        return None
    unmended = [table for table in scope.tables if not scope.mends(assess(loader.definitions, table))]
    return remedy, [*_broken_upstream(loader, scope.tables), *unmended]


def _for_next_parameters(loader: Loader, scope: ReloadScope, table: str) -> Remedy | None:
    """Gives the next reload of a table that needs one for each value of --param, with the staging that takes them."""
    if not (left := scope.parameters_left(table)):
        return None
    feeding = map(loader.catalog.table, reach([table], loader.catalog.sources))
    taken = {spec.name: {name for name in left[0] if _takes(spec, name)} for spec in feeding}
    if set().union(*taken.values()) != set(left[0]):
        return None
    tables = [name for name in loader.catalog.tables if name == table or taken.get(name)]
    options = (word for name, value in left[0].items() for word in ("--param", f"{name}={value}"))
    cost = f" It needs a reload for each value of --param that it was loaded with: {len(left):,} to go."
    return Remedy(command("reload", *tables, *options), cost)


def _takes(spec: TableSpec, parameter: str) -> bool:
    """Whether the table's query or function uses this parameter of --param."""
    if not spec.dataset or spec.dataset.holds_files or parameter in spec.parameters:
        return False
    is_argument = spec.dataset.kind == "python" and may_take_argument(spec.dataset, parameter)
    return is_argument or bool(used_parameters(spec, {parameter: ""}))


def _rebuild(loader: Loader, tables: Sequence[str]) -> tuple[Remedy, list[str]]:
    """Give the rebuild of these tables, and the tables that would stop it."""
    scope, remedy = rebuild_scope(loader, tables), Remedy(command("rebuild", *tables))
    if lost := lost_input(loader, scope):
        cost = f" A rebuild would lose history: {describe_loss(lost)}. To keep it, change the seeds back."
        remedy = Remedy(command("rebuild", *tables, "--lose-history"), cost)
    gone = {load.id for _, load, _ in lost}

    def loads(spec: TableSpec) -> list[Load]:
        history = loader.definitions.history(spec.name)
        needed = history.newest_by_scope() if spec.load == "replace" else history.standing
        return [load for load in needed if load.id not in gone]

    if unreadable := next(_unreadable(loader, scope, loads), None):
        remedy = replace(remedy, cost=remedy.cost + unreadable.advice())
    return remedy, _broken_upstream(loader, scope)


def _broken_upstream(loader: Loader, tables: Sequence[str]) -> list[str]:
    """List the other tables that these need, and that a breaking change holds."""
    needed = dict.fromkeys(name for table in tables for name in loader.lineage.needs(table) if name not in tables)
    return [name for name in needed if assess(loader.definitions, name).breaking]


def _unreadable(
    loader: Loader, tables: Sequence[str], loads: Callable[[TableSpec], list[Load]]
) -> Iterator[_Unreadable]:
    """Finds those of the tables' loads that today's seeds could not make again, going by the columns that they had."""
    for source in (part for name in tables for part in loader.sources.of(loader.catalog.table(name)).parts):
        own = source.own(loads(source.spec))
        errors: dict[int, Held | None] = {}  # by schema
        newest = max((load.at for load in own), default=None)
        for load in sorted(_with_known_columns(loader, source, own), key=lambda load: load.at, reverse=True):
            if id(load.schema) not in errors:
                errors[id(load.schema)] = mapping_error(loader.catalog, source.spec, load)
            if error := errors[id(load.schema)]:
                yield _Unreadable(source.spec.name, load, error, load.at == newest)


def _with_known_columns(loader: Loader, source: Source, loads: list[Load]) -> list[Load]:
    """Picks the loads whose deliveries would have the same columns if they were read again."""
    spec, definitions = source.spec, loader.definitions
    upstream = reach([spec.name], source.catalog.sources)[1:]
    if not (loads and source.replays) or is_query(spec) or any(assess(definitions, n).outdated for n in upstream):
        return []
    today = definitions.of(spec.name).settings or {}
    rewritten = {load.id for delivery in source.pending() if delivery.files for load in delivery.corrects}
    alike = (x for x in loads if not x.definition or _reading(x.definition, x) == _reading(today, x))
    return [load for load in alike if load.id not in rewritten and not (load.files and upstream)]


def _reading(settings: Json, load: Load) -> Json:
    """Gives how a definition reads the source that the load came from."""
    reading: Json = settings.get("later", {}).get(load.source, settings)["reading"]
    return reading


def _first_time_after(loader: Loader, table: str, last_lost: datetime) -> datetime:
    """Finds the earliest time from which a reload has all its input, such as what staging held at that time."""
    tables = ReloadScope(loader, [table], None).tables
    times = sorted({load.at for name in tables for load in loader.ledger.history(name).standing})
    for time in (time for time in times if time > last_lost):
        if not ReloadScope(loader, [table], time).lost():
            return time
    return max([last_lost, *times]).replace(microsecond=0) + timedelta(seconds=1)
