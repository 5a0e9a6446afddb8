"""The `load` and `harvest` jobs, and the schedule on which databases are read."""

from collections.abc import Sequence
from pathlib import Path

import dagster as dg

from metaflow_dagster.errors import MetaflowError
from metaflow_dagster.metadata.relatives import reach
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.orchestration.batches import Batches, problems
from metaflow_dagster.orchestration.lifecycle import conducting
from metaflow_dagster.orchestration.names import Names
from metaflow_dagster.orchestration.resources import RepositoryResource
from metaflow_dagster.orchestration.runs import Run, leading_tags
from metaflow_dagster.sources.queries import is_polled

_LOAD_CONFIG = {
    "select": dg.Field([str], default_value=[], description="Tables, as for `mfd run`. Default: all."),
    "params": dg.Field({str: str}, default_value={}, description="Values for the datasets' {parameters}."),
}


def load_job(names: Names) -> dg.JobDefinition:
    @dg.op(
        name=names.own("load"),
        config_schema=_LOAD_CONFIG,
        required_resource_keys={names.own("repository")},
        out=dg.Out(dg.Nothing),
    )
    def load(context: dg.OpExecutionContext) -> None:
        """Opens batches until nothing more can load. Each batch is a run of its own, with a step for each table."""
        try:
            _load(context, names)
        except MetaflowError as error:
            raise dg.Failure(str(error)) from None

    @dg.job(
        name=names.job("load"),
        executor_def=dg.in_process_executor,
        config=dg.ConfigMapping(lambda config: {"ops": {load.name: {"config": config}}}, _LOAD_CONFIG),
        run_tags=leading_tags(names),
    )
    def job() -> None:
        """Loads all that is pending, and reads each database source once. Fails if anything is held."""
        load()

    return job


def load_config(select: Sequence[str]) -> dict[str, object]:
    return {"select": list(select)}


def harvest_job(names: Names) -> dg.JobDefinition:
    @dg.op(name=names.own("harvest"), required_resource_keys={names.own("repository")}, out=dg.Out(dg.Nothing))
    def harvest(context: dg.OpExecutionContext) -> None:
        try:
            harvested = getattr(context.resources, names.own("repository")).harvest()
        except MetaflowError as error:
            raise dg.Failure(str(error)) from None
        for each in harvested.connections:
            context.log.info(f"{each.connection}: {each.sources:,} sources, {each.changed:,} new or changed")
        if not harvested.ok:
            raise dg.Failure("\n".join(failure for each in harvested.connections for failure in each.failures))

    @dg.job(name=names.job("harvest"), executor_def=dg.in_process_executor)
    def job() -> None:
        """Records in the repository what each active connection holds, and finds the tables of `schema.*` rows."""
        harvest()

    return job


def database_schedule(cron: str, load: dg.JobDefinition, home: Path, names: Names) -> dg.ScheduleDefinition:
    @dg.schedule(
        cron,
        name=names.own("databases"),
        job=load,
        execution_timezone="UTC",
        default_status=dg.DefaultScheduleStatus.RUNNING,
    )
    def schedule() -> dg.RunRequest | dg.SkipReason:
        """Reads the database sources, and loads what depends on them."""
        repository = RepositoryResource(path=str(home))
        catalog = repository.catalog()
        sources = [table.name for table in catalog.select(()) if reads_database(table) or is_polled(table, catalog)]
        select = reach(sources, catalog.dependents)
        select += [f"{table.name}+" for table in repository.wildcards() if table.active and reads_database(table)]
        return dg.RunRequest(run_config=load_config(select)) if select else dg.SkipReason("No table reads a database.")

    return schedule


def reads_database(table: TableSpec) -> bool:
    return table.dataset is not None and table.dataset.connection.kind == "database"


def _load(context: dg.OpExecutionContext, names: Names) -> None:
    run, repository = Run(context.instance, context.run, names), getattr(context.resources, names.own("repository"))
    catalog, failures = repository.expand(search=run.read_after is not None)
    select = context.op_config["select"]
    tables = [table.name for table in catalog.select(select)]
    schemas = {f"{name.partition('.')[0]}.*".casefold() for name in tables}
    unsearched = {name: reason for name, reason in failures.items() if not select or name.casefold() in schemas}
    batches = Batches(run, catalog, tables, context.op_config["params"], run.read_after, unsearched)
    with conducting(run, repository.home, tables, batches.result):
        batches.finish(tables)
    context.log.info(batches.summary())
    if warning := batches.warning():
        context.log.warning(warning)
    if not batches.result().ok:
        raise dg.Failure(problems(batches.result()))
