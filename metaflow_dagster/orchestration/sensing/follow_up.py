"""Reads finished runs, and notes in the cursor what they left undone."""

from collections.abc import Sequence
from datetime import UTC, datetime

import dagster as dg
from dagster._core.storage.tags import PARTITION_NAME_TAG, SENSOR_NAME_TAG

from metaflow_dagster.home import Home
from metaflow_dagster.loading.results import RunResult, TableResult
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.orchestration import lifecycle
from metaflow_dagster.orchestration.batches import NEVER_RAN, outcome
from metaflow_dagster.orchestration.names import Names
from metaflow_dagster.orchestration.partitions import KEYS_KEPT
from metaflow_dagster.orchestration.runs import Run, leading_tags
from metaflow_dagster.orchestration.sensing.cursor import Cursor

RETRY_SECONDS = (0, 60, 600, 3600)  # after these, a failure waits for a change or for a person
_LOST_SECONDS = 120


def follow_up(
    instance: dg.DagsterInstance, home: Home, catalog: Catalog, names: Names, cursor: Cursor, now: float
) -> str | None:
    """Gives the id of a run that is still at work, if there is one."""
    for record in _new_runs(instance, names, cursor):
        run = Run(instance, record.dagster_run, names)
        if not run.run.is_finished and not lifecycle.fail_if_dead(run, home):
            return run.run.run_id
        _take_in(run, record, home, catalog, cursor, now)
        cursor.last_run = record.storage_id, record.create_timestamp.timestamp()
    if cursor.requested and now - cursor.requested_at > _LOST_SECONDS:
        _note_failure(cursor.requested, cursor, now)
        cursor.requested = set()
    return None


def _new_runs(instance: dg.DagsterInstance, names: Names, cursor: Cursor) -> list[dg.RunRecord]:
    if cursor.last_run is None:  # every table is new to this cursor, so only the latest run can matter
        latest = instance.get_run_records(dg.RunsFilter(tags=leading_tags(names)), limit=1)
        cursor.last_run = (latest[0].storage_id - 1, latest[0].create_timestamp.timestamp()) if latest else (0, 0)
    last_id, created = cursor.last_run
    since = datetime.fromtimestamp(created - 60, UTC) if created else None
    records = instance.get_run_records(dg.RunsFilter(tags=leading_tags(names), created_after=since), ascending=True)
    return [record for record in records if record.storage_id > last_id]


def _take_in(run: Run, record: dg.RunRecord, home: Home, catalog: Catalog, cursor: Cursor, now: float) -> None:
    lifecycle.fail_later_batches(run)
    batches = [run.run, *run.later_batches()]
    results = [result for batch in batches for result in run.results(batch.run_id)]
    ours = run.run.tags.get(SENSOR_NAME_TAG) == run.names.own("sensor")
    asked = {name for batch in batches for name in _tables(batch, catalog, run.names)}
    if ours:
        asked, cursor.requested = asked | cursor.requested, set()
    tables = outcome(catalog, [name for name in catalog.tables if name in asked], results)
    died = not run.is_reported() and not run.run.is_success and not _ended_by_a_table(run, tables)
    seconds = (record.end_time or now) - (record.start_time or now)
    lifecycle.report(run, home, None if died else RunResult(tables, len(batches), seconds))
    _note_tables(tables, catalog, cursor, now)
    _note_failed_keys(batches, cursor)
    if run.run.status == dg.DagsterRunStatus.CANCELED:
        cursor.waiting |= {table.table for table in tables if table.failure}
        return
    _note_leftovers(tables, catalog, cursor, ours)
    cut_short = run.run.status != dg.DagsterRunStatus.SUCCESS and all(table.ok for table in tables)
    failed = {table.table for table in tables if table.failure or died or (cut_short and table.pending)}
    if failed:
        cursor.read_after = cursor.read_after or _read_after(run, record)
        _note_failure(failed, cursor, now)
    elif not cursor.retry:
        cursor.failures, cursor.read_after = 0, None


def _ended_by_a_table(run: Run, tables: Sequence[TableResult]) -> bool:
    """Under another project's executor, a held table fails the run with nobody there to call the hooks."""
    return run.state() == "begun" and any(table.hold or table.failure not in (None, NEVER_RAN) for table in tables)


def _tables(run: dg.DagsterRun, catalog: Catalog, names: Names) -> list[str]:
    steps = set(run.step_keys_to_execute or ())
    return [name for name in catalog.tables if names.step(name) in steps]


def _read_after(run: Run, record: dg.RunRecord) -> datetime | None:
    asked = run.read_after
    return asked and min(asked, record.create_timestamp.astimezone(UTC).replace(tzinfo=None))


def _note_tables(tables: Sequence[TableResult], catalog: Catalog, cursor: Cursor, now: float) -> None:
    ran = {table.table for table in tables}
    cursor.retry -= {table.table for table in tables if not table.failure}
    cursor.held = cursor.held - ran | {table.table for table in tables if table.hold}
    cursor.waiting = cursor.waiting - ran | {table.table for table in tables if table.waits_for or table.pending}
    for table in tables:
        _note_age(table, catalog, cursor, now)


def _note_failed_keys(batches: Sequence[dg.DagsterRun], cursor: Cursor) -> None:
    keys = [batch.tags.get(PARTITION_NAME_TAG) for batch in batches if not batch.is_success]
    cursor.failed_keys = [*cursor.failed_keys, *filter(None, keys)][-KEYS_KEPT:]


def _note_age(table: TableResult, catalog: Catalog, cursor: Cursor, now: float) -> None:
    """The time of a delivery that was loaded outside Dagster is not known here, so such a table is looked at sooner."""
    max_age = catalog.tables[table.table].max_age
    known = cursor.stale_at.pop(table.table, 0)
    if max_age and table.ok and not table.stale:
        age = max_age.total_seconds()
        cursor.stale_at[table.table] = now + age if table.loads else known if known > now else now + age / 4


def _note_leftovers(tables: Sequence[TableResult], catalog: Catalog, cursor: Cursor, ours: bool) -> None:
    """Only a run that loaded something, or that a person started, is followed by another: so none repeats for ever."""
    ran = {table.table for table in tables}
    loaded = [table.table for table in tables if table.loads]
    cursor.due |= {name for table in loaded for name in catalog.dependents(table)} - ran - cursor.held
    if (loaded or not ours) and all(table.ok for table in tables):
        cursor.due |= {table.table for table in tables if table.pending}


def _note_failure(tables: set[str], cursor: Cursor, now: float) -> None:
    if cursor.failures < len(RETRY_SECONDS):
        cursor.retry |= tables
        cursor.retry_at = now + RETRY_SECONDS[cursor.failures]
        cursor.failures += 1
    else:
        cursor.waiting |= tables
        cursor.failures, cursor.read_after = 0, None
