"""What every op does: load or repair as the command line would, tell Dagster the outcome, and fail if need be."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from time import monotonic

import dagster as dg

from metaflow_dagster.errors import MetaflowError, command
from metaflow_dagster.home import Home, runs, scheduling
from metaflow_dagster.home.harvest import expand_wildcards
from metaflow_dagster.home.overview import Overview, open_ledger
from metaflow_dagster.loading.results import Progress, RunResult, TableResult
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.seeds import read_seeds
from metaflow_dagster.orchestration.liveness import sign_of_life
from metaflow_dagster.orchestration.names import Names
from metaflow_dagster.orchestration.reporting.checks import ways_out
from metaflow_dagster.orchestration.reporting.materializations import labelled
from metaflow_dagster.orchestration.reporting.reporter import Reporter, remove_batch_keys
from metaflow_dagster.orchestration.slow_sources import PATIENCE, Background, ListedSources, Unanswered
from metaflow_dagster.orchestration.undocumented import event_log_kept_open

_SECONDS_BETWEEN_PROGRESS = 10


@dataclass
class Run:
    """One op's work on a home."""

    context: dg.OpExecutionContext
    home: Home
    names: Names

    def __post_init__(self) -> None:
        self._started = self._last_progress = monotonic()

    def select(self, selectors: Sequence[str]) -> tuple[Catalog, list[str], dict[str, str]]:
        """The catalog and the selected tables; and by `schema.*` row, why its tables could not be searched for."""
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
        patience = PATIENCE + monotonic() - self._started  # a source that was slow to load is slow to list
        remove_batch_keys(instance, self.names)
        try:
            with (
                ListedSources(listed, Background(), patience) as sources,
                event_log_kept_open(instance, self.context.run_id),
            ):
                reporter = Reporter(instance, self.context.log_event, catalog, self.names, tables)
                with open_ledger(catalog, sources, self.progress) as loader:
                    for name in tables:
                        with suppress(Unanswered):
                            table, keys = Overview(loader, catalog.table(name)), (again or {}).get(name, ())
                            reporter.report(table, loads.get(name, ()), keys, trim=again is None)
        except MetaflowError as error:
            self.context.log.warning(f"The tables' pages were not brought up to date. {error}")

    def conclude(self, catalog: Catalog, result: RunResult) -> None:
        """Logs what was loaded, and fails the step unless every table is in order."""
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
def running(context: dg.OpExecutionContext, home: Home, names: Names) -> Iterator[Run]:
    """Shows an error that the user can mend as a plain failure, and lets the sensor see if the process dies."""
    in_one_process = context.job_def.has_specified_executor and context.job_def.executor_def is dg.in_process_executor
    with ExitStack() as stack:
        if in_one_process:  # otherwise a run may outlive a step's process
            with suppress(OSError):  # a home that cannot be written can still load into a server
                stack.enter_context(sign_of_life(home, context.run_id))
        try:
            yield Run(context, home, names)
        except MetaflowError as error:
            raise dg.Failure(str(error)) from None


def files_only_tag(names: Names) -> dict[str, str]:
    """Marks a run that reads no database source."""
    return {names.own("reads"): "files only"}


def reads_databases(run: dg.DagsterRun, names: Names) -> bool:
    return not files_only_tag(names).items() <= run.tags.items()


def joined(first: RunResult, second: RunResult) -> RunResult:
    """Two runs as one. Each table has its later result, with the loads of both."""
    tables = {table.table: table for table in first.tables}
    for table in second.tables:
        earlier = tables[table.table].loads if table.table in tables else ()
        tables[table.table] = replace(table, loads=earlier + table.loads)
    return RunResult(tuple(tables.values()), first.batches + second.batches, first.seconds + second.seconds)


def _summary(catalog: Catalog, table: TableResult) -> str:
    counts = [labelled(catalog.table(table.table), load.counts) for load in table.loads]
    totals = {label: sum(each[label] for each in counts) for label in counts[0]}
    return f"{table.table}: {', '.join(f'{label} {count:,}' for label, count in totals.items() if count) or 'no rows'}"


def _problem(table: TableResult, names: Names) -> str:
    if table.hold:
        ways = (f"the job `{names.job(way)}` (`{command(way, table.table)}`)" for way in ways_out(table.hold))
        advice = ", or use ".join(["Mend it and load again", *ways])
        return f"{table.table} is held: {table.hold.reason}\n{advice}."
    return f"{table.table} failed: {table.failure}" if table.failure else f"{table.table} waits for {table.waits_for}."
