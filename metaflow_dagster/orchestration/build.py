"""Builds one home's Dagster definitions: for a project of the user's, as a code location, or as a `dg` component."""

import logging
import os
import warnings
from pathlib import Path

import dagster as dg
from pydantic import Field

from metaflow_dagster.errors import MetadataError
from metaflow_dagster.home import Home
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.orchestration import jobs
from metaflow_dagster.orchestration.asset_specs import source_specs
from metaflow_dagster.orchestration.assets import table_asset
from metaflow_dagster.orchestration.names import DagsterNames
from metaflow_dagster.orchestration.producers import refuse_own_keys
from metaflow_dagster.orchestration.resources import DatasetsResource, RepositoryResource, WarehouseResource
from metaflow_dagster.orchestration.sensing.seeds import problems_asset, version
from metaflow_dagster.orchestration.sensing.sensor import home_sensor


def build_definitions(home: Home | Path | str | None = None, prefix: str = "") -> dg.Definitions:
    """Builds a home's assets, checks, jobs, sensor, schedule and resources, to merge with a project's own.

    `prefix` goes before every asset key and name, so that two homes can share a code location.
    Broken seeds raise `MetadataError`. Neither the warehouse nor a source is opened.
    """
    path = home.path if isinstance(home, Home) else Home(home).path
    return _definitions(path, DagsterNames(prefix), standalone=False)


def code_location() -> dg.Definitions:
    """Builds the home as a code location of its own. With broken seeds it stays up, to show them and see the fix."""
    path = Home().path
    warnings.filterwarnings("ignore", "Parameter `owners`")  # Dagster passes it to itself when it copies a sensor
    try:
        return _definitions(path, DagsterNames(), standalone=True)
    except MetadataError as error:
        if os.environ.get("DAGSTER_IS_DEFS_VALIDATION_CLI"):
            raise
        logging.getLogger("dagster").error("The seeds have problems:\n%s", error)
        return _broken(path, DagsterNames(), error)


def _definitions(home: Path, names: DagsterNames, standalone: bool) -> dg.Definitions:
    catalog = Home(home).catalog()
    refuse_own_keys(catalog, names)
    tables, cron = catalog.select(()), catalog.settings.schedule
    load, its_resources = _load_job(catalog, names)
    sensor_jobs = [load, jobs.harvest_job(names)]
    return dg.Definitions(
        assets=[*(table_asset(table, catalog, names) for table in tables), *source_specs(tables, catalog, names)],
        jobs=[*sensor_jobs, *jobs.repair_jobs(names)],
        sensors=[home_sensor(home, names, sensor_jobs, version(catalog), standalone)],
        schedules=[jobs.database_schedule(cron, load, home, names)] if cron else [],
        resources=_resources(home, names) | its_resources,
        executor=load.executor_def if standalone else None,
    )


def _load_job(catalog: Catalog, names: DagsterNames) -> tuple[dg.JobDefinition, dict[str, object]]:
    """Builds the job `load` for the executor of settings.toml, with the resources that it needs."""
    if catalog.settings.executor != "celery":
        return jobs.load_job(names), {}
    from metaflow_dagster.orchestration import celery_job, celery_workers

    executor = celery_workers.celery_executor(catalog.settings, names)
    return celery_job.load_job(catalog, executor, names), celery_job.resources(catalog.settings.home, names)


def _broken(home: Path, names: DagsterNames, error: MetadataError) -> dg.Definitions:
    """Builds the definitions for broken seeds: one asset that shows the problems, and the sensor."""
    sensor_jobs = [jobs.load_job(names), jobs.harvest_job(names)]
    return dg.Definitions(
        assets=[problems_asset(error, names)],
        jobs=sensor_jobs,
        sensors=[home_sensor(home, names, sensor_jobs, version(error), standalone=True)],
        resources=_resources(home, names),
    )


def _resources(home: Path, names: DagsterNames) -> dict[str, object]:
    kinds = {"datasets": DatasetsResource, "warehouse": WarehouseResource, "repository": RepositoryResource}
    return {names.namespaced(name): kind(path=str(home)) for name, kind in kinds.items()}


class HomeComponent(dg.Component, dg.Model, dg.Resolvable):
    """The tables of a metaflow_dagster home, with their jobs, sensor and schedule."""

    home: str = Field(".", description="The folder that holds metadata_seeds, from the project's root.")
    prefix: str = Field("", description="Goes before every asset key and name. Needed for a second home.")

    def build_defs(self, context: dg.ComponentLoadContext) -> dg.Definitions:
        return build_definitions(context.project_root / self.home, self.prefix)
