"""Puts one home's definitions together."""

import logging
import os
import warnings
from pathlib import Path

import dagster as dg

from metaflow_dagster.errors import MetadataError
from metaflow_dagster.home import Home
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.orchestration import jobs
from metaflow_dagster.orchestration.asset_specs import source_specs
from metaflow_dagster.orchestration.assets import table_asset
from metaflow_dagster.orchestration.names import Names
from metaflow_dagster.orchestration.producers import refuse_own_keys
from metaflow_dagster.orchestration.resources import DatasetsResource, RepositoryResource, WarehouseResource
from metaflow_dagster.orchestration.sensing.seeds import problems_asset, version
from metaflow_dagster.orchestration.sensing.sensor import home_sensor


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
        logging.getLogger("dagster").error("The seeds have problems:\n%s", error)
        return _broken(path, Names(), error)


def _definitions(home: Path, names: Names, alone: bool) -> dg.Definitions:
    catalog = Home(home).catalog()
    refuse_own_keys(catalog, names)
    tables, cron = catalog.select(()), catalog.settings.schedule
    load, its_resources = _load_job(catalog, names)
    sensed = [load, jobs.harvest_job(names)]
    return dg.Definitions(
        assets=[*(table_asset(table, catalog, names) for table in tables), *source_specs(tables, catalog, names)],
        jobs=[*sensed, *jobs.repair_jobs(names)],
        sensors=[home_sensor(home, names, sensed, version(catalog), alone)],
        schedules=[jobs.database_schedule(cron, load, home, names)] if cron else [],
        resources=_resources(home, names) | its_resources,
        executor=load.executor_def if alone else None,
    )


def _load_job(catalog: Catalog, names: Names) -> tuple[dg.JobDefinition, dict[str, object]]:
    if catalog.settings.executor != "celery":
        return jobs.load_job(names), {}
    from metaflow_dagster.orchestration import celery_job, celery_workers

    executor = celery_workers.celery_executor(catalog.settings, names)
    return celery_job.load_job(catalog, executor, names), celery_job.resources(catalog.settings.home, names)


def _broken(home: Path, names: Names, error: MetadataError) -> dg.Definitions:
    sensed = [jobs.load_job(names), jobs.harvest_job(names)]
    return dg.Definitions(
        assets=[problems_asset(error, names)],
        jobs=sensed,
        sensors=[home_sensor(home, names, sensed, version(error), alone=True)],
        resources=_resources(home, names),
    )


def _resources(home: Path, names: Names) -> dict[str, object]:
    kinds = {"datasets": DatasetsResource, "warehouse": WarehouseResource, "repository": RepositoryResource}
    return {names.own(name): kind(path=str(home)) for name, kind in kinds.items()}
