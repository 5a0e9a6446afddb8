"""Puts one home's definitions together."""

import logging
import os
import warnings
from collections.abc import Sequence
from pathlib import Path

import dagster as dg
from dagster._core.definitions.definitions_load_context import DefinitionsLoadContext, DefinitionsLoadType
from dagster._core.definitions.unresolved_asset_job_definition import UnresolvedAssetJobDefinition

from metaflow_dagster.errors import MetadataError, MetaflowError
from metaflow_dagster.home import Home
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.orchestration import batches, jobs, markdown
from metaflow_dagster.orchestration.asset_specs import source_specs, table_spec
from metaflow_dagster.orchestration.executor import table_executor
from metaflow_dagster.orchestration.names import Names
from metaflow_dagster.orchestration.resources import DatasetsResource, RepositoryResource, WarehouseResource
from metaflow_dagster.orchestration.sensing.changes import digest
from metaflow_dagster.orchestration.sensing.reloading import version
from metaflow_dagster.orchestration.sensing.sensor import home_sensor
from metaflow_dagster.orchestration.steps import table_asset

Job = dg.JobDefinition | UnresolvedAssetJobDefinition
_log = logging.getLogger("dagster")


def build_definitions(home: Home | Path | str | None = None, prefix: str = "") -> dg.Definitions:
    """A home's assets, checks, jobs, sensor, schedule and resources, fit to merge with a project's own.

    `prefix` goes before every asset key and name, so that two homes can share a code location.
    Broken seeds raise `MetadataError`. Neither the warehouse nor a source is opened.
    """
    path = home.path if isinstance(home, Home) else Home(home).path
    return _definitions(path, Names(prefix), alone=False)


def code_location() -> dg.Definitions:
    """The home as a code location of its own, which stays up to show broken seeds and to notice their repair."""
    path = Home().path
    warnings.filterwarnings("ignore", "Parameter `owners`")  # Dagster passes it to itself when it copies a sensor
    try:
        return _definitions(path, Names(), alone=True)
    except MetadataError as error:
        if os.environ.get("DAGSTER_IS_DEFS_VALIDATION_CLI"):
            raise
        _log.error("The seeds have problems:\n%s", error)
        return _broken(path, Names(), str(error))


def batch_job(home: str, prefix: str, tables: list[str], key: str) -> dg.JobDefinition:
    """The partitioned job with only `tables`. Dagster caches it by these arguments, so `key` keeps it fresh."""
    path, names, catalog = Path(home), Names(prefix), Home(home).catalog()
    assets = _assets(catalog.select(tables), catalog, names)
    job = _batch_job(assets, table_executor(path, catalog, names), names)
    return dg.Definitions(assets, jobs=[job], resources=_resources(path, names)).resolve_job_def(job.name)


def _definitions(home: Path, names: Names, alone: bool) -> dg.Definitions:
    repository = RepositoryResource(path=str(home))
    catalog = repository.catalog()
    _take_in_seeds(repository)
    assets = _assets(catalog.select(()), catalog, names)
    executor = table_executor(home, catalog, names)
    load = jobs.load_job(names)
    all_jobs: list[Job] = [load, jobs.harvest_job(names), *([_batch_job(assets, executor, names)] if assets else [])]
    cron = catalog.settings.schedule
    return dg.Definitions(
        assets=[*assets, *source_specs(catalog.select(()), catalog, names)],
        jobs=all_jobs,
        sensors=[home_sensor(home, names, all_jobs, version(catalog), strict=not alone)],
        schedules=[jobs.database_schedule(cron, load, home, names)] if cron else [],
        resources=_resources(home, names),
        executor=executor if alone else None,
    )


def _assets(tables: Sequence[TableSpec], catalog: Catalog, names: Names) -> list[dg.AssetsDefinition]:
    return [
        table_asset(table, table_spec(table, catalog, names), len(tables) - position, catalog, names)
        for position, table in enumerate(tables)
    ]


def _batch_job(
    assets: list[dg.AssetsDefinition], executor: dg.ExecutorDefinition, names: Names
) -> UnresolvedAssetJobDefinition:
    return dg.define_asset_job(
        names.job(batches.JOB),
        dg.AssetSelection.assets(*(asset.key for asset in assets)),
        description="One pass over the tables. Any partition will do: each table loads what its ledger says is next.",
        executor_def=executor,
    )


def _resources(home: Path, names: Names) -> dict[str, object]:
    kinds = {"datasets": DatasetsResource, "warehouse": WarehouseResource, "repository": RepositoryResource}
    return {names.own(name): kind(path=str(home)) for name, kind in kinds.items()}


def _take_in_seeds(repository: RepositoryResource) -> None:
    """Once for a start or a reload, and not again in the process of every run and step."""
    if DefinitionsLoadContext.get().load_type == DefinitionsLoadType.INITIALIZATION:
        try:
            repository.record_seeds()
        except MetaflowError as error:
            _log.warning("The seeds were not recorded in the repository. %s", error)


def _broken(home: Path, names: Names, problems: str) -> dg.Definitions:
    advice = "The seeds have problems, and nothing loads. The tables come back when these are fixed."

    @dg.asset(key=names.key("seeds_have_problems"), description=f"{advice}\n\n{markdown.block(problems)}")
    def seeds() -> None:
        raise dg.Failure(problems)

    all_jobs = [jobs.load_job(names), jobs.harvest_job(names)]
    sensor = home_sensor(home, names, all_jobs, digest(problems), strict=False)
    return dg.Definitions([seeds], sensors=[sensor], jobs=all_jobs, resources=_resources(home, names))
