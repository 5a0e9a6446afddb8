"""The jobs, which mirror the commands, and the schedule on which databases are read."""

from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import dagster as dg

from metaflow_dagster.errors import UsageError
from metaflow_dagster.home import Home, scheduling
from metaflow_dagster.home.runs import with_failures, with_hooks
from metaflow_dagster.loading.results import RunResult
from metaflow_dagster.orchestration.names import DagsterNames
from metaflow_dagster.orchestration.resources import RepositoryResource
from metaflow_dagster.orchestration.runs import OpRun, op_run

Config = Mapping[str, Any]

_SELECT = 'Tables, as for `mfd run` or by asset key. For example: ["dw.region", "+dw/sale", "project:lake"].'
_PARAMS = dg.Field({str: str}, default_value={}, description='Values for {parameters}. For example: {"site": "north"}.')
_TABLE = dg.Field(str, description="The table, such as dw.customer or dw/customer.")
_FROM = dg.Field(str, is_required=False, description="Only the deliveries from this date on, such as '2026-03-01'.")

LOAD_CONFIG = {"select": dg.Field([str], default_value=[], description=f"{_SELECT} Default: all."), "params": _PARAMS}
LOAD_DESCRIPTION = (
    f"Loads all that is pending, and reads each database source once. Fails if anything is held.\n\n`select`: {_SELECT}"
)


def load_job(names: DagsterNames) -> dg.JobDefinition:
    """Builds the job `load`. It has one step, in which independent tables load on threads as under `mfd run`."""
    return _job("load", LOAD_DESCRIPTION, _load, LOAD_CONFIG, names)


def harvest_job(names: DagsterNames) -> dg.JobDefinition:
    return _job("harvest", _harvest.__doc__ or "", _harvest, {}, names)


def repair_jobs(names: DagsterNames) -> list[dg.JobDefinition]:
    reload_config = {"select": dg.Field([str], description=_SELECT), "from": _FROM, "params": _PARAMS}
    commands = {
        "accept": (_accept, {"table": _TABLE, "params": _PARAMS}),
        "skip": (_skip, {"table": _TABLE}),
        "undo": (_undo, {"table": _TABLE}),
        "reload": (_reload, reload_config),
    }
    return [_job(name, work.__doc__ or "", work, config, names) for name, (work, config) in commands.items()]


def home_of(context: dg.OpExecutionContext, names: DagsterNames) -> Home:
    repository: RepositoryResource = getattr(context.resources, names.namespaced("repository"))
    return repository.home


def _job(
    name: str, description: str, work: Callable[[OpRun, Config], None], config: Config, names: DagsterNames
) -> dg.JobDefinition:
    """Builds a job of one op. Its run configuration is the op's, without Dagster's nesting."""

    @dg.op(
        name=names.namespaced(name),
        description=description,
        config_schema=dict(config),
        required_resource_keys={names.namespaced("repository")},
        out=dg.Out(dg.Nothing),
    )
    def op(context: dg.OpExecutionContext) -> None:
        with op_run(context, home_of(context, names), names) as run:
            work(run, context.op_config)

    @dg.job(
        name=names.prefixed(name),
        description=description,
        executor_def=dg.in_process_executor,
        run_tags={names.job_tag: name},
        config=dg.ConfigMapping(lambda given: {"ops": {op.name: {"config": given}}}, dict(config)),
    )
    def job() -> None:
        op()

    return job


def _load(run: OpRun, config: Config) -> None:
    catalog, tables, search_failures = run.select(config["select"])

    def load() -> RunResult:
        result = run.load(catalog, tables, config["params"])
        run.report(catalog, scheduling.tables_touched(catalog, tables), result)
        return with_failures(result, search_failures)

    run.finish(catalog, with_hooks(catalog.settings, tables, load))


def _harvest(run: OpRun, _: Config) -> None:
    """Records in the repository what each active connection holds, and finds the tables of `schema.*` rows."""
    harvested = run.home.harvest()
    for each in harvested.connections:
        run.context.log.info(f"{each.connection}: {each.sources:,} sources, {each.changed:,} new or changed")
    if not harvested.ok:
        raise dg.Failure("\n".join(failure for each in harvested.connections for failure in each.failures))


def _accept(run: OpRun, config: Config) -> None:
    """Loads a table's held delivery past the guard that held it. Its bad rows go to quarantine."""
    table = run.names.selector(config["table"])
    _after_repair(run, [table], run.home.accept(table, run.progress, config["params"]))


def _skip(run: OpRun, config: Config) -> None:
    """Passes over a table's held delivery, until that changes."""
    skipped = Home(run.home.path, run.progress).skip(run.names.selector(config["table"]))
    run.context.log.info(f"Skipped {skipped.delivery} for {skipped.table}.")
    _after_repair(run, [skipped.table])


def _undo(run: OpRun, config: Config) -> None:
    """Takes back a table's last load, and skips its delivery."""
    undone = Home(run.home.path, run.progress).undo(run.names.selector(config["table"]))
    run.context.log.info(f"Undid the load of {undone.delivery} into {undone.table}.")
    _after_repair(run, [undone.table])


def _reload(run: OpRun, config: Config) -> None:
    """Loads the tables' deliveries again, under the seeds as they are now."""
    if not config["select"]:
        raise UsageError('`select` names no table. Name those to reload, or write ["*"] for all.')
    select = [run.names.selector(each) for each in config["select"]]
    result = run.home.reload(select, _time(config.get("from")), config["params"], run.progress)
    _after_repair(run, [table.table for table in result.tables], result)


def _after_repair(run: OpRun, tables: Sequence[str], result: RunResult | None = None) -> None:
    """Reports the tables that a repair touched, and fails the step if its loads did not all succeed."""
    catalog = run.home.catalog()
    run.report(catalog, scheduling.tables_touched(catalog, [catalog.table(name).name for name in tables]), result)
    if result:
        run.finish(catalog, result)


def _time(text: str | None) -> datetime | None:
    try:
        time = datetime.fromisoformat(text) if text else None
    except ValueError:
        raise UsageError(f"`from` is '{text}', which is no date. Write one such as '2026-03-01'.") from None
    return time.astimezone(UTC).replace(tzinfo=None) if time and time.tzinfo else time


def database_schedule(cron: str, load: dg.JobDefinition, home: Path, names: DagsterNames) -> dg.ScheduleDefinition:
    @dg.schedule(
        cron,
        name=names.namespaced("databases"),
        job=load,
        execution_timezone="UTC",
        default_status=dg.DefaultScheduleStatus.RUNNING,
    )
    def schedule() -> dg.RunRequest | dg.SkipReason:
        """Reads the database sources, and loads what depends on them."""
        repository = RepositoryResource(path=str(home))
        catalog = repository.catalog()
        sources = [table.name for table in catalog.select(()) if scheduling.is_scheduled(table, catalog)]
        select = scheduling.tables_to_load(catalog, sources, queued=(), unready=())
        select += [f"{row.name}+" for row in repository.wildcards() if row.active and scheduling.reads_database(row)]
        return dg.RunRequest(run_config={"select": select}) if select else dg.SkipReason("No table reads a database.")

    return schedule
