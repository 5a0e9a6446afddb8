"""What every op does: load or repair as the command line would, tell Dagster the outcome, and fail if need be.

An op also holds a lock file, by which the sensor tells a run whose process has died from one that is still going. Once
the code server has gone down with a run, Dagster's default launcher shows that run as started for ever.
"""

import socket
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from time import monotonic

import dagster as dg
from filelock import FileLock, Timeout

from metaflow_dagster.errors import MetaflowError, command
from metaflow_dagster.home import Home, runs, scheduling
from metaflow_dagster.home.harvest import expand_wildcards
from metaflow_dagster.home.overview import Overview, open_ledger
from metaflow_dagster.loading.results import Progress, RunResult, TableResult
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.seeds import read_seeds
from metaflow_dagster.orchestration.dagster_internals import event_log_kept_open
from metaflow_dagster.orchestration.names import DagsterNames
from metaflow_dagster.orchestration.reporting.checks import jobs_for_hold
from metaflow_dagster.orchestration.reporting.materializations import labelled_counts
from metaflow_dagster.orchestration.reporting.reporter import Reporter, remove_batch_keys
from metaflow_dagster.orchestration.source_polling import (
    SOURCE_TIMEOUT_SECONDS,
    BackgroundTasks,
    ListedSources,
    StillRunning,
)

_SECONDS_BETWEEN_PROGRESS = 10


@dataclass
class OpRun:
    """One execution of an op on a home."""

    context: dg.OpExecutionContext
    home: Home
    names: DagsterNames

    def __post_init__(self) -> None:
        self._started = self._last_progress = monotonic()

    def select(self, selectors: Sequence[str]) -> tuple[Catalog, list[str], dict[str, str]]:
        """Gives the catalog, the selected tables, and for each `schema.*` row that could not be searched, why."""
        with runs.calling_failure_hooks(self.home.hooks()):
            catalog, failures = expand_wildcards(
                read_seeds(self.home.path), reads_databases(self.context.run, self.names)
            )
            tables = [table.name for table in catalog.select([self.names.selector(each) for each in selectors])]
        return catalog, tables, runs.failures_of_selected(failures, tables, selectors)

    def load(self, catalog: Catalog, tables: Sequence[str], params: Mapping[str, str]) -> RunResult:
        """Loads all that is pending for the tables. It calls no hooks, and reports nothing."""
        databases = reads_databases(self.context.run, self.names)
        return runs.run(catalog, tables, params, self.progress, databases, self.context.run_id)

    def report(
        self,
        catalog: Catalog,
        tables: Collection[str],
        result: RunResult | None = None,
        again: Mapping[str, Collection[str]] | None = None,
    ) -> None:
        """Tells Dagster what the ledger now says of the tables. `again` has keys to report anew, by table.

        The loads are committed by now, so a failure here does not fail the run. The sensor makes up for it.
        """
        instance, loads = self.context.instance, {each.table: each.loads for each in result.tables} if result else {}
        listed = map(catalog.table, scheduling.tables_in_step(catalog, tables))
        timeout = SOURCE_TIMEOUT_SECONDS + monotonic() - self._started  # a source that was slow to load is slow to list
        remove_batch_keys(instance, self.names)
        try:
            with (
                ListedSources(listed, BackgroundTasks(), timeout) as sources,
                event_log_kept_open(instance, self.context.run_id),
            ):
                reporter = Reporter(instance, self.context.log_event, catalog, self.names, tables)
                with open_ledger(catalog, sources, self.progress) as loader:
                    for name in tables:
                        with suppress(StillRunning):
                            table, keys = Overview(loader, catalog.table(name)), (again or {}).get(name, ())
                            reporter.report(table, loads.get(name, ()), keys, trim=again is None)
        except MetaflowError as error:
            self.context.log.warning(f"The tables' pages were not brought up to date. {error}")

    def finish(self, catalog: Catalog, result: RunResult) -> None:
        """Logs what was loaded, and fails the step if any table is held, failed or waiting."""
        lines = [_summary(catalog, table) for table in result.tables if table.loads]
        if lines or result.ok:
            self.context.log.info("\n".join(lines) or "Nothing to load.")
        if queued := [table for table in result.tables if table.ok and table.pending]:
            told = ", ".join(
                f"{table.table} ({table.pending:,}, until {table.pending_until} moves on)" for table in queued
            )
            self.context.log.warning(f"Deliveries are still pending: {told}.")
        if not result.ok:
            problems = "\n".join(_problem(table, self.names) for table in result.tables if not table.ok)
            raise dg.Failure(problems, allow_retries=any(table.failure for table in result.tables))

    def progress(self, progress: Progress) -> None:
        """Logs every wait, and how far a long load has come."""
        if progress.kind == "waiting":
            self.context.log.info(progress.text)
        elif progress.kind == "working" and monotonic() - self._last_progress > _SECONDS_BETWEEN_PROGRESS:
            self._last_progress = monotonic()
            self.context.log.info(f"{progress.table}: {progress.text}, {progress.rows:,} rows")


@contextmanager
def op_run(context: dg.OpExecutionContext, home: Home, names: DagsterNames) -> Iterator[OpRun]:
    """Wraps an op's body. It holds the run's lock file, and shows an error that the user can fix as a plain failure."""
    in_one_process = context.job_def.has_specified_executor and context.job_def.executor_def is dg.in_process_executor
    with ExitStack() as stack:
        if in_one_process:  # otherwise a run may outlive a step's process
            with suppress(OSError):  # a home that cannot be written can still load into a server
                stack.enter_context(_liveness_lock(home, context.run_id))
        try:
            yield OpRun(context, home, names)
        except MetaflowError as error:
            raise dg.Failure(str(error)) from None


def files_only_tag(names: DagsterNames) -> dict[str, str]:
    """Gives the tag of a run that reads no database source."""
    return {names.namespaced("reads"): "files only"}


def reads_databases(run: dg.DagsterRun, names: DagsterNames) -> bool:
    return not files_only_tag(names).items() <= run.tags.items()


def combine_results(first: RunResult, second: RunResult) -> RunResult:
    """Combines two results. Each table has its later result, with the loads of both."""
    tables = {table.table: table for table in first.tables}
    for table in second.tables:
        earlier = tables[table.table].loads if table.table in tables else ()
        tables[table.table] = replace(table, loads=earlier + table.loads)
    return RunResult(tuple(tables.values()), first.batches + second.batches, first.seconds + second.seconds)


def _summary(catalog: Catalog, table: TableResult) -> str:
    counts = [labelled_counts(catalog.table(table.table), load.counts) for load in table.loads]
    totals = {label: sum(each[label] for each in counts) for label in counts[0]}
    return f"{table.table}: {', '.join(f'{label} {count:,}' for label, count in totals.items() if count) or 'no rows'}"


def _problem(table: TableResult, names: DagsterNames) -> str:
    if table.hold:
        ways = (f"the job `{names.prefixed(way)}` (`{command(way, table.table)}`)" for way in jobs_for_hold(table.hold))
        advice = ", or use ".join(["Mend it and load again", *ways])
        return f"{table.table} is held: {table.hold.reason}\n{advice}."
    return f"{table.table} failed: {table.failure}" if table.failure else f"{table.table} waits for {table.waits_for}."


def has_died(home: Home, run_id: str) -> bool:
    """Whether the run's process was on this host, and ended in the middle of its work. Says so only once."""
    lock = _lock_file(home, run_id)
    with suppress(OSError, Timeout):
        if lock.with_suffix(".alive").exists():
            with FileLock(lock, timeout=0):
                lock.with_suffix(".alive").unlink()  # raises if the run has just ended well
            _remove(lock)
            return True
    return False


@contextmanager
def _liveness_lock(home: Home, run_id: str) -> Iterator[None]:
    """Holds the run's lock, and keeps an `.alive` file beside it.

    If the process dies, the system frees the lock and the file stays. That is what `has_died` looks for.
    """
    lock = _lock_file(home, run_id)
    lock.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        stack.callback(_remove, lock)
        stack.enter_context(FileLock(lock))
        stack.callback(_remove, lock.with_suffix(".alive"))
        lock.with_suffix(".alive").touch()
        yield


def _lock_file(home: Home, run_id: str) -> Path:
    """Gives the path of a run's lock. It has the host's name, since a lock on a shared drive may not reach another."""
    return home.path / ".mfd" / "runs" / f"{socket.gethostname()}-{run_id}.lock"


def _remove(path: Path) -> None:
    with suppress(OSError):  # it may be gone, or on Windows open in another process
        path.unlink()
