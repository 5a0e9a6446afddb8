"""The sensor: it keeps Dagster's view of the ledger up to date, and asks for a run when something can load."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from threading import Thread

import dagster as dg

from metaflow_dagster.errors import MetadataError, MetaflowError
from metaflow_dagster.home import Home, scheduling
from metaflow_dagster.home.results import TableStatus
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.orchestration import undocumented
from metaflow_dagster.orchestration.liveness import has_died
from metaflow_dagster.orchestration.names import Names
from metaflow_dagster.orchestration.producers import Producers, producer_keys, refuse_own_keys
from metaflow_dagster.orchestration.reporting import checks
from metaflow_dagster.orchestration.resources import RepositoryResource
from metaflow_dagster.orchestration.runs import files_only_tag
from metaflow_dagster.orchestration.sensing import seeds
from metaflow_dagster.orchestration.sensing.cursor import Cursor, TableState
from metaflow_dagster.orchestration.sensing.home_runs import HomeRun, HomeRuns
from metaflow_dagster.orchestration.sensing.ledger_watch import InUse, LedgerWatch
from metaflow_dagster.orchestration.sensing.logs import log_activities
from metaflow_dagster.orchestration.slow_sources import PATIENCE, Background, ListedSources

TICK_SECONDS = 5
_BRIEF_SECONDS = 2


@dataclass
class _Memory:
    """What lasts from tick to tick in the code server. Losing it costs only time."""

    version: str  # of the seeds, when the definitions were built or last asked to reload
    alone: bool  # whether the home is a code location of its own, which can show broken seeds
    background: Background = field(default_factory=Background)
    ledger: LedgerWatch = field(default_factory=LedgerWatch)
    recorded: str = ""  # the version that the repository was last given


def home_sensor(
    home: Path, names: Names, jobs: Sequence[dg.JobDefinition], version: str, alone: bool
) -> dg.SensorDefinition:
    memory = _Memory(version, alone)

    @dg.sensor(
        name=names.own("sensor"),
        jobs=jobs,
        minimum_interval_seconds=TICK_SECONDS,
        default_status=dg.DefaultSensorStatus.RUNNING,
    )
    def sensor(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        """Loads new and changed files once they are quiet, and reports what happens outside Dagster."""
        cursor, repository = Cursor.read(context.cursor), RepositoryResource(path=str(home))
        try:
            catalog = repository.catalog()
            refuse_own_keys(catalog, names)
        except MetadataError as error:
            outcome: dg.RunRequest | str = _show_broken_seeds(context, repository.home, error, names, cursor, memory)
        else:
            outcome = _Tick(context, repository, catalog, names, cursor, memory).evaluate()
        if isinstance(outcome, str):
            return dg.SensorResult(skip_reason=outcome, cursor=cursor.text())
        return dg.SensorResult([outcome], cursor=cursor.text())

    return sensor


def _show_broken_seeds(
    context: dg.SensorEvaluationContext, home: Home, error: MetadataError, names: Names, cursor: Cursor, memory: _Memory
) -> str:
    """Inside another project they cannot be shown as an asset, so the tick fails once it has noted the alert."""
    if cursor.problems != seeds.version(error):
        cursor.problems = seeds.version(error)
        _alert(home, str(error))
    elif not memory.alone:
        raise dg.Failure(f"{seeds.ADVICE}\n{error}") from None
    if memory.alone:
        if not checks.is_shown(failure := seeds.problems_check(error, names), context.instance):
            context.instance.report_runless_asset_event(failure)
        _reload(context, memory, seeds.version(error))
    return f"{seeds.ADVICE}\n{error}"


def _reload(context: dg.SensorEvaluationContext, memory: _Memory, version: str) -> bool:
    """Has Dagster load the definitions again, once for each version of the seeds."""
    if version == memory.version:
        return False
    memory.version = version
    undocumented.reload_definitions(context)
    return True


def _alert(home: Home, message: str) -> None:
    _briefly(lambda: home.hooks().failed(message))


def _briefly(work: Callable[[], object]) -> None:
    """Does work that has no time limit, such as a hook. If it is slow, the tick goes on without it."""

    def logging_errors() -> None:
        try:
            work()
        except MetaflowError as error:
            logging.getLogger("dagster").warning("%s", error)

    thread = Thread(target=logging_errors)
    thread.start()
    thread.join(_BRIEF_SECONDS)


@dataclass
class _Tick:
    context: dg.SensorEvaluationContext
    repository: RepositoryResource
    catalog: Catalog
    names: Names
    cursor: Cursor
    memory: _Memory

    def __post_init__(self) -> None:
        self._now = time.time()
        self._states: dict[str, TableState] = {}
        self._unready: set[str] = set()  # tables that no run may take now
        self._reasons: list[str] = []  # why nothing is loaded

    def evaluate(self) -> dg.RunRequest | str:
        """Gives the run to start, or why there is none."""
        self.cursor.problems = ""
        if _reload(self.context, self.memory, seeds.version(self.catalog)):
            return "The seeds have changed, so the definitions are being reloaded."
        self._record_seeds()
        runs = HomeRuns(self.context.instance, self.repository.home, self.catalog, self.names)
        busy = self._note_runs_at_work(runs.at_work())
        ended, recent = runs.ended(self.cursor, self._now)
        wildcards = self.repository.wildcards()
        with ListedSources([*self.catalog.select(()), *wildcards], self.memory.background, PATIENCE) as sources:
            self._note_sources(sources)
            try:
                self._read_ledger(sources, busy, ended)
            except InUse as error:
                return " ".join([*self._reasons, str(error)])
        for run in ended:
            self._follow_up(run)
        self._note_producers()
        self.cursor.followed, self.cursor.followed_until = recent, self._now
        if self._needs_harvest(seeds.unharvested(self.catalog, wildcards, sources.listings)):
            return dg.RunRequest(job_name=self.names.job("harvest"))
        return self._next_load() or self._why_idle()

    def _record_seeds(self) -> None:
        if self.memory.recorded != self.memory.version:
            self.memory.recorded = self.memory.version
            _briefly(self.repository.record_seeds)

    def _note_runs_at_work(self, runs: Sequence[HomeRun]) -> set[str]:
        self._reasons += [f"Run {each.run.run_id[:8]} is still at work on {_some(each.tables)}." for each in runs[:3]]
        busy = {name for run in runs for name in run.tables}
        self._unready |= busy
        return busy

    def _note_sources(self, sources: ListedSources) -> None:
        """Notes whose files or seeds have changed. A source that fails or hangs stops the tables that need it."""
        marks, unlisted = seeds.table_marks(self.catalog), []
        self.cursor.tables = {name: tries for name, tries in self.cursor.tables.items() if name in marks}
        for name, mark in marks.items():
            files = sources.listing_of(self.catalog.tables[name])
            if isinstance(files, list):
                listed = [(file.path, file.signature) for file in files]
                self.cursor.note_inputs(name, seeds.digest(mark, listed), self._now)
            else:
                unlisted.append(name)
                self._reasons += [str(files)] if files else []
        for name, activity in log_activities(self.catalog, self.memory.background).items():
            if name in self.cursor.tables:
                self.cursor.tables[name].note_activity(activity)
        for connection, tables in sources.silent.items():
            self._reasons.append(f"The connection '{connection}' has not answered yet, so {_some(tables)} must wait.")
        self._unready.update(scheduling.tables_downstream(self.catalog, unlisted))

    def _read_ledger(self, sources: ListedSources, busy: Collection[str], ended: Sequence[HomeRun]) -> None:
        """If the warehouse is out of reach, changed files still get a run, whose `before` hook may start it."""
        try:
            self._states = self.memory.ledger.states(
                self.context.instance, self.catalog, self.names, sources, busy, ended, self._now
            )
        except MetaflowError as error:
            self._reasons.append(f"The ledger cannot be read. {error}")
            return
        if unread := set(self.cursor.tables) - set(self._states) - self._unready:
            self._reasons.append(f"Still looking at {_some(unread)}.")
            self._unready |= unread
        for name in self._states.keys() & self.cursor.tables.keys():
            self.cursor.tables[name].note(self._states[name])

    def _follow_up(self, ended: HomeRun) -> None:
        crashed = has_died(self.repository.home, ended.run.run_id) or ended.crashed
        if crashed and ended.loads:
            _alert(self.repository.home, f"Dagster run {ended.run.run_id} ended before all its tables had loaded.")
        for name in self.cursor.tables.keys() & ended.tables if ended.loads else ():
            tries = self.cursor.tables[name]
            tries.cancelled = ended.run.status == dg.DagsterRunStatus.CANCELED
            tries.owed = ended.run.is_failure and self._was_missed(name, ended, crashed)
            if ended.run.is_failure and self._waits_for_another(name):
                tries.produced_at = 0  # the ledger will tell whether its source was read

    def _was_missed(self, table: str, failed: HomeRun, crashed: bool) -> bool:
        """Whether a failed run left work that the ledger does not show as pending."""
        is_database = scheduling.reads_database(self.catalog.tables[table])
        if not (state := self._states.get(table)):
            return failed.reads_databases or not is_database
        if state.status.state in ("held", "waiting"):
            return crashed
        is_unread = is_database and failed.reads_databases and not state.was_loaded_since(failed.started)
        return is_unread and not self._is_blocked(table)

    def _is_blocked(self, table: str) -> bool:
        upstream = scheduling.tables_in_step(self.catalog, [table])
        return any(self._states[name].status.state == "held" for name in upstream if name in self._states)

    def _waits_for_another(self, table: str) -> bool:
        others = (self._states.keys() - {table}).intersection(scheduling.tables_in_step(self.catalog, [table]))
        return any(self._states[name].status.state in ("held", "failed") for name in others)

    def _note_producers(self) -> None:
        """Keeps a table out while its source's asset may be half written, and has a database read once it is whole.

        It comes after the files were listed, so that a run which began to write them meanwhile is seen.
        """
        tables = [table for table in self.catalog.select(()) if producer_keys(table)]
        producers, waiting = Producers.read(self.context.instance, tables), defaultdict[str, list[str]](list)
        for table in (table for table in tables if table.name not in self._unready):
            if why := producers.why_wait(table):
                waiting[why].append(table.name)
                self._unready.add(table.name)
            else:
                self._note_materializations(table, producers)
        self._reasons += [f"{why}: {_some(names)}." for why, names in waiting.items()]

    def _note_materializations(self, table: TableSpec, producers: Producers) -> None:
        """Files need no such note, since the ledger shows them as pending."""
        polled = [own for own in table.by_source if scheduling.is_scheduled(own, self.catalog)]
        times = {own.source_name: producers.last_materialized_at(own) for own in polled}
        tries, state = self.cursor.tables[table.name], self._states.get(table.name)
        if (newest := max(times.values(), default=0)) > tries.produced_at and not self._waits_for_another(table.name):
            tries.produced_at = newest
            if any(at and not (state and state.was_read_since(source, at)) for source, at in times.items()):
                tries.owe_a_read()

    def _needs_harvest(self, new: list[str]) -> bool:
        """Once for each set of new tables, so that a harvest that fails is not repeated."""
        asked, self.cursor.unharvested = self.cursor.unharvested, seeds.digest(new) if new else ""
        return bool(new) and asked != self.cursor.unharvested

    def _with_work(self) -> list[str]:
        tables = self.cursor.tables.items()
        return [name for name, tries in tables if name not in self._unready and tries.has_work(self._states.get(name))]

    def _next_load(self) -> dg.RunRequest | None:
        tries, now = self.cursor.tables, self._now
        changing = {name for name in self._with_work() if not tries[name].is_quiet(now)}
        due = {name for name in self._with_work() if (at := tries[name].next_run_at()) is not None and at <= now}
        queued = {
            name for name, state in self._states.items() if state.status.pending_until or state.status.waits_for in due
        }
        tables = scheduling.tables_to_load(self.catalog, due, queued, self._unready | changing)
        has_news = any(tries[name].has_news for name in tables)
        reads_databases = has_news or any(map(self._must_read_database, due.intersection(tables)))
        tags = {} if reads_databases else files_only_tag(self.names)
        for name in tables:
            tries[name].ask(now)
        if not tables:
            return None
        return dg.RunRequest(job_name=self.names.job("load"), run_config={"select": tables}, tags=tags)

    def _must_read_database(self, table: str) -> bool:
        """Databases are left to the schedule, unless its run was held or has failed, or their asset has news."""
        state = self._states.get(table)
        in_trouble = self.cursor.tables[table].owed or (state is not None and state.status.state in ("held", "failed"))
        return in_trouble and scheduling.is_scheduled(self.catalog.tables[table], self.catalog)

    def _why_idle(self) -> str:
        groups: dict[str, list[str]] = {}
        for name in self._with_work():
            groups.setdefault(self._why_not_due(name), []).append(name)
        for name, state in self._states.items():
            if name not in self._unready and (trouble := _trouble(state.status) or self._why_unread(state)):
                groups.setdefault(trouble, []).append(name)
        reasons = [*dict.fromkeys(self._reasons), *(f"{why}: {_some(tables)}." for why, tables in groups.items())]
        return " ".join(reasons) or "Nothing new: no file is waiting to load."

    def _why_unread(self, state: TableState) -> str | None:
        table = self.catalog.tables[state.status.table]
        if state.status.state != "empty" or not scheduling.is_scheduled(table, self.catalog):
            return None
        if producer_keys(table):
            return "Not read yet, and waiting for a materialization of the source's asset"
        return "Not read yet, since the sensor leaves databases to the job `load`"

    def _why_not_due(self, table: str) -> str:
        tries = self.cursor.tables[table]
        if not tries.is_quiet(self._now):
            return "Waiting for the files and seeds to stop changing"
        if (at := tries.next_run_at()) is not None:
            return f"The last run failed, and the next is in {at - self._now:.0f} s"
        return f"Left until something changes, after {'a cancelled run' if tries.cancelled else 'several failed runs'}"


def _trouble(status: TableStatus) -> str | None:
    if status.state == "held":
        return "Held until the delivery or the seeds are mended, or it is accepted or skipped"
    if status.waits_for or status.pending_until:
        return f"Waiting for {status.waits_for or status.pending_until}"
    if status.misfits:
        return "Some files are not loaded, because their names do not fit the path"
    return {"needs reload": "Needs a reload", "stale": "No delivery has come within max_age"}.get(status.state)


def _some(tables: Collection[str], most: int = 5) -> str:
    return ", ".join(sorted(tables)[:most]) + (f" and {len(tables) - most:,} more" if len(tables) > most else "")
