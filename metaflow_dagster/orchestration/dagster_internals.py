"""All that the package uses of Dagster beyond its documented API. tests/orchestration covers each function."""

import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager

import dagster as dg

_LAST_EVENT = str(2**31 - 1)


def last_evaluation(
    instance: dg.DagsterInstance, check: dg.AssetCheckKey, materialized: dg.EventLogEntry | None = None
) -> dg.AssetCheckEvaluation | None:
    """Gives the result that the UI shows for a check.

    It shows none if a run has planned a newer one, or if another run has `materialized` the asset since.
    """
    record = instance.get_latest_asset_check_evaluation_record(check)
    if record and materialized and record.run_id != materialized.run_id:
        record = record if materialized.timestamp < record.create_timestamp else None
    return record.evaluation if record and isinstance(record.evaluation, dg.AssetCheckEvaluation) else None


def last_attempts(
    instance: dg.DagsterInstance, assets: Sequence[dg.AssetKey]
) -> Iterator[tuple[dg.AssetKey, dg.EventLogEntry | None, str | None]]:
    """Gives each asset's last materialization, and the id of the last run that planned one or made one."""
    for record in instance.get_asset_records(assets) if assets else ():
        yield record.asset_entry.asset_key, record.asset_entry.last_materialization, record.asset_entry.last_run_id


def fail_run(instance: dg.DagsterInstance, run: dg.DagsterRun, reason: str) -> None:
    instance.report_run_failed(run, reason)


def reload_definitions(context: dg.SensorEvaluationContext) -> None:
    """Does what the UI's Reload button does. A server that cannot reload, such as `dagster api grpc`, ignores it."""
    if create_client := getattr(context.code_location_origin, "create_client", None):
        create_client().reload_code(timeout=context.instance.code_server_reload_timeout)


@contextmanager
def event_log_kept_open(instance: dg.DagsterInstance, run_id: str) -> Iterator[None]:
    """Makes a run's events cheaper to write where they are stored in SQLite.

    Dagster connects anew for each statement, and SQLite empties its log whenever the last connection closes.
    """
    with ExitStack() as stack:
        if path_for_shard := getattr(instance.event_log_storage, "path_for_shard", None):
            for shard in ("index", run_id):
                connection = stack.enter_context(closing(sqlite3.connect(path_for_shard(shard))))
                connection.execute("pragma schema_version").fetchall()  # it opens the file only to read something
        yield


def in_sync_with(parents: Mapping[dg.AssetKey, dg.AssetMaterialization | None]) -> dict[str, str]:
    """Gives the tags that keep a partition from showing as "Unsynced" when a parent gets a new delivery.

    Only a user's asset has data versions, and the partition is in sync with that of its last materialization.
    """
    tags = {"dagster/code_version": "ledger"}
    for parent, last in parents.items():
        version = last and last.tags and last.tags.get("dagster/data_version")
        tags[f"dagster/input_data_version/{parent.to_user_string()}"] = version or "INITIAL"
        tags[f"dagster/input_event_pointer/{parent.to_user_string()}"] = _LAST_EVENT
    return tags
