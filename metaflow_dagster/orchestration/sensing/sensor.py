"""The sensor: it notices new files, changed seeds and unfinished work, and never opens the warehouse."""

import time
from collections.abc import Sequence
from pathlib import Path

import dagster as dg
from dagster._core.definitions.target import ExecutableDefinition

from metaflow_dagster.errors import MetadataError
from metaflow_dagster.home.settling import last_settling
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.orchestration import batches, partitions
from metaflow_dagster.orchestration.jobs import load_config
from metaflow_dagster.orchestration.lifecycle import hook_errors_logged
from metaflow_dagster.orchestration.names import Names
from metaflow_dagster.orchestration.resources import DatasetsResource, RepositoryResource
from metaflow_dagster.orchestration.runs import leading_tags, request_tags
from metaflow_dagster.orchestration.sensing.changes import (
    Changes,
    arrivals,
    digest,
    find_changes,
    seed_marks,
    unharvested,
)
from metaflow_dagster.orchestration.sensing.choosing import Choice, choose
from metaflow_dagster.orchestration.sensing.cursor import Cursor
from metaflow_dagster.orchestration.sensing.follow_up import follow_up
from metaflow_dagster.orchestration.sensing.reloading import Reloader, version

TICK_SECONDS = 5


def home_sensor(
    home: Path, names: Names, jobs: Sequence[ExecutableDefinition], loaded: str, strict: bool
) -> dg.SensorDefinition:
    """`loaded` is the version of the catalog that these definitions show. If `strict`, broken seeds cannot be shown."""
    reloader = Reloader(loaded)

    @dg.sensor(
        name=names.own("sensor"),
        jobs=jobs,
        minimum_interval_seconds=TICK_SECONDS,
        default_status=dg.DefaultSensorStatus.RUNNING,
    )
    def sensor(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        """Loads new and changed files once they are quiet. Follows up pending work, dead runs and changed seeds."""
        tick = _Tick(context, home, names, reloader)
        try:
            return tick.evaluate()
        except MetadataError as error:
            return tick.broken(str(error), strict)

    return sensor


class _Tick:
    def __init__(self, context: dg.SensorEvaluationContext, home: Path, names: Names, reloader: Reloader) -> None:
        self._context, self._names, self._reloader = context, names, reloader
        self._datasets, self._repository = DatasetsResource(path=str(home)), RepositoryResource(path=str(home))
        self._cursor, self._now = Cursor.read(context.cursor), time.time()

    def evaluate(self) -> dg.SensorResult:
        catalog, cursor = self._repository.catalog(), self._cursor
        cursor.problems = ""
        if self._reloader.reload(self._context, version(catalog)):
            return self._skip("The catalog has changed, and the definitions were reloaded.")
        self._tend_keys()
        marks = seed_marks(catalog)
        busy = follow_up(self._context.instance, self._datasets.home, catalog, self._names, cursor, self._now)
        cursor.forget_all_but(set(marks))
        with self._datasets.listing() as listing:
            changes = find_changes(catalog, marks, listing, cursor, self._now)
            new_tables = unharvested(catalog, self._repository.wildcards(), listing)
        if busy:
            return self._skip(f"Run {busy[:8]} is still at work.")
        if self._needs_harvest(new_tables):
            return dg.SensorResult([dg.RunRequest(job_name=self._names.job("harvest"))], cursor=cursor.text())
        self._follow_operator()
        choice = choose(catalog, changes, cursor, self._now)
        return self._request(choice, catalog, changes) if choice.tables else self._skip(self._why_idle(changes))

    def broken(self, problems: str, strict: bool) -> dg.SensorResult:
        if self._cursor.problems != digest(problems):
            self._cursor.problems = digest(problems)
            with hook_errors_logged():  # the hooks are in the settings, which may be what is broken
                self._datasets.home.hooks().failed(problems)
        if not strict:
            self._reloader.reload(self._context, digest(problems))
        return self._skip(f"Nothing loads until the seeds are fixed.\n{problems}")

    def _follow_operator(self) -> None:
        """What waited behind a hold that has been settled can load now."""
        cursor, mark = self._cursor, last_settling(self._datasets.home.path)
        if mark != cursor.settled:
            cursor.settled, cursor.due = mark, cursor.due | cursor.held | cursor.waiting

    def _tend_keys(self) -> None:
        instance, cursor = self._context.instance, self._cursor
        partitions.ensure_a_key(instance, self._names)
        mended = not (cursor.held or cursor.waiting or cursor.retry or cursor.requested)
        if partitions.retire_keys(instance, self._names, cursor.failed_keys if mended else ()) and mended:
            cursor.failed_keys = []

    def _needs_harvest(self, new: list[str]) -> bool:
        """Once for each set of new tables, so that a harvest that fails is not repeated."""
        asked, self._cursor.unharvested = self._cursor.unharvested, digest(new) if new else ""
        return bool(new) and asked != self._cursor.unharvested

    def _request(self, choice: Choice, catalog: Catalog, changes: Changes) -> dg.SensorResult:
        names, key = self._names, partitions.next_key(self._context.instance, self._names)
        tags = leading_tags(names) | request_tags(names, choice.read_after)
        if self._reloader.loaded != version(catalog):  # only the `load` job knows tables that these definitions lack
            request = dg.RunRequest(job_name=names.job("load"), run_config=load_config(choice.tables), tags=tags)
            return dg.SensorResult([request], cursor=self._cursor.text())
        keys = [names.table_key(table) for table in choice.tables]
        return dg.SensorResult(
            [dg.RunRequest(job_name=names.job(batches.JOB), partition_key=key, asset_selection=keys, tags=tags)],
            dynamic_partitions_requests=[names.batches.build_add_request([key])],
            asset_events=arrivals(changes, catalog, names),
            cursor=self._cursor.text(),
        )

    def _skip(self, reason: str) -> dg.SensorResult:
        return dg.SensorResult(skip_reason=reason, cursor=self._cursor.text())

    def _why_idle(self, changes: Changes) -> str:
        cursor = self._cursor
        reasons = [
            *dict.fromkeys(changes.errors),
            cursor.changing and f"Waiting for changes to stop: {_some(set(cursor.changing))}.",
            cursor.retry and f"Failed, and tried again in {cursor.retry_at - self._now:.0f} s: {_some(cursor.retry)}.",
            cursor.held and f"Held until the delivery or the seeds change: {_some(cursor.held)}.",
        ]
        return " ".join(reason for reason in reasons if reason) or "Nothing new."


def _some(tables: set[str], most: int = 5) -> str:
    return ", ".join(sorted(tables)[:most]) + (f" and {len(tables) - most:,} more" if len(tables) > most else "")
