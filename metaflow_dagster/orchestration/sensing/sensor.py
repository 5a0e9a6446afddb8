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
from metaflow_dagster.orchestration import dagster_internals
from metaflow_dagster.orchestration.names import DagsterNames
from metaflow_dagster.orchestration.producers import Producers, producer_keys, refuse_own_keys
from metaflow_dagster.orchestration.reporting import checks
from metaflow_dagster.orchestration.resources import RepositoryResource
from metaflow_dagster.orchestration.runs import files_only_tag, has_died
from metaflow_dagster.orchestration.sensing import seeds
from metaflow_dagster.orchestration.sensing.cursor import Cursor, TableState
from metaflow_dagster.orchestration.sensing.home_runs import HomeRun, HomeRuns
from metaflow_dagster.orchestration.sensing.ledger_watch import LedgerWatch, WarehouseBusy
from metaflow_dagster.orchestration.source_polling import (
    SOURCE_TIMEOUT_SECONDS,
    BackgroundTasks,
    ListedSources,
    log_activities,
)

TICK_SECONDS = 5
_HOOK_WAIT_SECONDS = 2


@dataclass
class _SensorCache:
    """What lasts from tick to tick in the code server's memory. Losing it costs only time."""

    version: str  # of the seeds, when the definitions were built or last asked to reload
    standalone: bool  # whether the home is a code location of its own, which can show broken seeds
    background: BackgroundTasks = field(default_factory=BackgroundTasks)
    ledger: LedgerWatch = field(default_factory=LedgerWatch)
    recorded: str = ""  # the version that the repository was last given


def home_sensor(
    home: Path, names: DagsterNames, jobs: Sequence[dg.JobDefinition], version: str, standalone: bool
) -> dg.SensorDefinition:
    cache = _SensorCache(version, standalone)

    @dg.sensor(
        name=names.namespaced("sensor"),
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
            outcome: dg.RunRequest | str = _show_broken_seeds(context, repository.home, error, names, cursor, cache)
        else:
            outcome = _Tick(context, repository, catalog, names, cursor, cache).evaluate()
        if isinstance(outcome, str):
            return dg.SensorResult(skip_reason=outcome, cursor=cursor.text())
        return dg.SensorResult([outcome], cursor=cursor.text())

    return sensor


def _show_broken_seeds(
    context: dg.SensorEvaluationContext,
    home: Home,
    error: MetadataError,
    names: DagsterNames,
    cursor: Cursor,
    cache: _SensorCache,
) -> str:
    """Alerts once, shows the problems as a failed check, and gives the reason to skip the tick.

    Inside another project they cannot be shown as an asset, so every tick after the alert fails instead.
    """
    if cursor.problems != seeds.version(error):
        cursor.problems = seeds.version(error)
        _alert(home, str(error))
    elif not cache.standalone:
        raise dg.Failure(f"{seeds.ADVICE}\n{error}") from None
    if cache.standalone:
        if not checks.is_shown(failure := seeds.problems_check(error, names), context.instance):
            context.instance.report_runless_asset_event(failure)
        _reload(context, cache, seeds.version(error))
    return f"{seeds.ADVICE}\n{error}"


def _reload(context: dg.SensorEvaluationContext, cache: _SensorCache, version: str) -> bool:
    """Has Dagster load the definitions again, once for each version of the seeds."""
    if version == cache.version:
        return False
    cache.version = version
    dagster_internals.reload_definitions(context)
    return True


def _alert(home: Home, message: str) -> None:
    _run_in_background(lambda: home.hooks().failed(message))


def _run_in_background(work: Callable[[], object]) -> None:
    """Runs work that has no time limit, such as a hook. If it is slow, the tick goes on without it."""

    def logging_errors() -> None:
        try:
            work()
        except MetaflowError as error:
            logging.getLogger("dagster").warning("%s", error)

    thread = Thread(target=logging_errors)
    thread.start()
    thread.join(_HOOK_WAIT_SECONDS)


@dataclass
class _Tick:
    """One evaluation of the sensor."""

    context: dg.SensorEvaluationContext
    repository: RepositoryResource
    catalog: Catalog
    names: DagsterNames
    cursor: Cursor
    cache: _SensorCache

    def __post_init__(self) -> None:
        self._now = time.time()
        self._states: dict[str, TableState] = {}
        self._unready: set[str] = set()  # tables that no run may take now
        self._reasons: list[str] = []  # why nothing is loaded

    def evaluate(self) -> dg.RunRequest | str:
        """Gives the run to start, or why there is none."""
        self.cursor.problems = ""
        if _reload(self.context, self.cache, seeds.version(self.catalog)):
            return "The seeds have changed, so the definitions are being reloaded."
        self._record_seeds()
        runs = HomeRuns(self.context.instance, self.repository.home, self.catalog, self.names)
        busy = self._note_unfinished_runs(runs.unfinished())
        ended, recent = runs.ended(self.cursor, self._now)
        wildcards = self.repository.wildcards()
        with ListedSources(
            [*self.catalog.select(()), *wildcards], self.cache.background, SOURCE_TIMEOUT_SECONDS
        ) as sources:
            self._note_sources(sources)
            try:
                self._read_ledger(sources, busy, ended)
            except WarehouseBusy as error:
                return " ".join([*self._reasons, str(error)])
        for run in ended:
            self._follow_up(run)
        self._note_producers()
        self.cursor.followed, self.cursor.followed_until = recent, self._now
        if self._needs_harvest(seeds.unharvested(self.catalog, wildcards, sources.listings)):
            return dg.RunRequest(job_name=self.names.prefixed("harvest"))
        return self._next_load() or self._why_idle()

    def _record_seeds(self) -> None:
        if self.cache.recorded != self.cache.version:
            self.cache.recorded = self.cache.version
            _run_in_background(self.repository.record_seeds)

    def _note_unfinished_runs(self, runs: Sequence[HomeRun]) -> set[str]:
        """Keeps the tables of unfinished runs out of this tick, and gives their names."""
        self._reasons += [
            f"Run {each.run.run_id[:8]} is still at work on {_list_names(each.tables)}." for each in runs[:3]
        ]
        busy = {name for run in runs for name in run.tables}
        self._unready |= busy
        return busy

    def _note_sources(self, sources: ListedSources) -> None:
        """Notes whose files or seeds have changed. A source that fails or hangs stops the tables that need it."""
        digests, unlisted = seeds.table_digests(self.catalog), []
        self.cursor.tables = {name: attempts for name, attempts in self.cursor.tables.items() if name in digests}
        for name, digest in digests.items():
            files = sources.listing_of(self.catalog.tables[name])
            if isinstance(files, list):
                listed = [(file.path, file.signature) for file in files]
                self.cursor.note_inputs(name, seeds.digest(digest, listed), self._now)
            else:
                unlisted.append(name)
                self._reasons += [str(files)] if files else []
        for name, activity in log_activities(self.catalog, self.cache.background).items():
            if name in self.cursor.tables:
                self.cursor.tables[name].note_activity(activity)
        for connection, tables in sources.timed_out.items():
            self._reasons.append(
                f"The connection '{connection}' has not answered yet, so {_list_names(tables)} must wait."
            )
        self._unready.update(scheduling.tables_downstream(self.catalog, unlisted))

    def _read_ledger(self, sources: ListedSources, busy: Collection[str], ended: Sequence[HomeRun]) -> None:
        """Reads the tables' states, and reports them to Dagster.

        If the warehouse is out of reach, changed files still get a run, whose `before` hook may start it.
        """
        try:
            self._states = self.cache.ledger.states(
                self.context.instance, self.catalog, self.names, sources, busy, ended, self._now
            )
        except MetaflowError as error:
            self._reasons.append(f"The ledger cannot be read. {error}")
            return
        if unread := set(self.cursor.tables) - set(self._states) - self._unready:
            self._reasons.append(f"Still looking at {_list_names(unread)}.")
            self._unready |= unread
        for name in self._states.keys() & self.cursor.tables.keys():
            self.cursor.tables[name].note(self._states[name])

    def _follow_up(self, ended: HomeRun) -> None:
        """Notes how a run ended for each of its tables, and alerts if it crashed before its own hooks could."""
        crashed = has_died(self.repository.home, ended.run.run_id) or ended.crashed
        if crashed and ended.loads:
            _alert(self.repository.home, f"Dagster run {ended.run.run_id} ended before all its tables had loaded.")
        for name in self.cursor.tables.keys() & ended.tables if ended.loads else ():
            attempts = self.cursor.tables[name]
            attempts.cancelled = ended.run.status == dg.DagsterRunStatus.CANCELED
            attempts.owed = ended.run.is_failure and self._was_missed(name, ended, crashed)
            if ended.run.is_failure and self._waits_for_another(name):
                attempts.produced_at = 0  # the ledger will tell whether its source was read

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
        """Keeps a table out while a producer may be writing its source, and has a database read afterwards.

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
        self._reasons += [f"{why}: {_list_names(names)}." for why, names in waiting.items()]

    def _note_materializations(self, table: TableSpec, producers: Producers) -> None:
        """Requires a read of each database source whose producer has been materialized since its last read.

        Files need no such note, since the ledger shows them as pending.
        """
        polled = [own for own in table.by_source if scheduling.is_scheduled(own, self.catalog)]
        times = {own.source_name: producers.last_materialized_at(own) for own in polled}
        attempts, state = self.cursor.tables[table.name], self._states.get(table.name)
        if (newest := max(times.values(), default=0)) > attempts.produced_at and not self._waits_for_another(
            table.name
        ):
            attempts.produced_at = newest
            if any(at and not (state and state.was_read_since(source, at)) for source, at in times.items()):
                attempts.require_read()

    def _needs_harvest(self, new: list[str]) -> bool:
        """Whether to request a harvest: once for each set of new tables, so that one that fails is not repeated."""
        asked, self.cursor.unharvested = self.cursor.unharvested, seeds.digest(new) if new else ""
        return bool(new) and asked != self.cursor.unharvested

    def _tables_with_work(self) -> list[str]:
        tables = self.cursor.tables.items()
        return [
            name for name, attempts in tables if name not in self._unready and attempts.has_work(self._states.get(name))
        ]

    def _next_load(self) -> dg.RunRequest | None:
        """Requests a run for the tables that are due, with those that must load with them."""
        attempts, now = self.cursor.tables, self._now
        changing = {name for name in self._tables_with_work() if not attempts[name].is_quiet(now)}
        due = {
            name for name in self._tables_with_work() if (at := attempts[name].next_run_at()) is not None and at <= now
        }
        queued = {
            name for name, state in self._states.items() if state.status.pending_until or state.status.waits_for in due
        }
        tables = scheduling.tables_to_load(self.catalog, due, queued, self._unready | changing)
        has_news = any(attempts[name].has_news for name in tables)
        reads_databases = has_news or any(map(self._must_read_database, due.intersection(tables)))
        tags = {} if reads_databases else files_only_tag(self.names)
        for name in tables:
            attempts[name].note_run_requested(now)
        if not tables:
            return None
        return dg.RunRequest(job_name=self.names.prefixed("load"), run_config={"select": tables}, tags=tags)

    def _must_read_database(self, table: str) -> bool:
        """Whether this run must read the table's database, which is otherwise left to the schedule.

        It must if the last read was held or failed, or if a producer has been materialized.
        """
        state = self._states.get(table)
        in_trouble = self.cursor.tables[table].owed or (state is not None and state.status.state in ("held", "failed"))
        return in_trouble and scheduling.is_scheduled(self.catalog.tables[table], self.catalog)

    def _why_idle(self) -> str:
        """Words the tick's skip reason."""
        groups: dict[str, list[str]] = {}
        for name in self._tables_with_work():
            groups.setdefault(self._why_not_due(name), []).append(name)
        for name, state in self._states.items():
            if name not in self._unready and (trouble := _status_reason(state.status) or self._why_unread(state)):
                groups.setdefault(trouble, []).append(name)
        reasons = [*dict.fromkeys(self._reasons), *(f"{why}: {_list_names(tables)}." for why, tables in groups.items())]
        return " ".join(reasons) or "Nothing new: no file is waiting to load."

    def _why_unread(self, state: TableState) -> str | None:
        table = self.catalog.tables[state.status.table]
        if state.status.state != "empty" or not scheduling.is_scheduled(table, self.catalog):
            return None
        if producer_keys(table):
            return "Not read yet, and waiting for a materialization of the source's asset"
        return "Not read yet, since the sensor leaves databases to the job `load`"

    def _why_not_due(self, table: str) -> str:
        attempts = self.cursor.tables[table]
        if not attempts.is_quiet(self._now):
            return "Waiting for the files and seeds to stop changing"
        if (at := attempts.next_run_at()) is not None:
            return f"The last run failed, and the next is in {at - self._now:.0f} s"
        return (
            f"Left until something changes, after {'a cancelled run' if attempts.cancelled else 'several failed runs'}"
        )


def _status_reason(status: TableStatus) -> str | None:
    if status.state == "held":
        return "Held until the delivery or the seeds are mended, or it is accepted or skipped"
    if status.waits_for or status.pending_until:
        return f"Waiting for {status.waits_for or status.pending_until}"
    if status.misfits:
        return "Some files are not loaded, because their names do not fit the path"
    return {"needs reload": "Needs a reload", "stale": "No delivery has come within max_age"}.get(status.state)


def _list_names(tables: Collection[str], most: int = 5) -> str:
    return ", ".join(sorted(tables)[:most]) + (f" and {len(tables) - most:,} more" if len(tables) > most else "")
