"""The partition keys. Each is a batch, named by the time at which it was opened; none says what to load."""

from collections.abc import Collection

import dagster as dg
from dagster._core.storage.dagster_run import NOT_FINISHED_STATUSES
from dagster._core.storage.tags import PARTITION_NAME_TAG

from metaflow_dagster.orchestration.names import Names
from metaflow_dagster.orchestration.runs import now

KEYS_KEPT = 100


def next_key(instance: dg.DagsterInstance, names: Names) -> str:
    """A new key, unless the one that was made for the first start is still unused."""
    keys = _keys(instance, names)
    if len(keys) == 1 and not instance.get_runs_count(dg.RunsFilter(tags={PARTITION_NAME_TAG: keys[0]})):
        return keys[0]
    return f"{now():%Y-%m-%d_%H-%M-%S.%f}"[:-3]


def open_key(instance: dg.DagsterInstance, names: Names) -> str:
    key = next_key(instance, names)
    instance.add_dynamic_partitions(names.own("batches"), [key])
    return key


def ensure_a_key(instance: dg.DagsterInstance, names: Names) -> None:
    """The UI cannot materialize a partitioned asset that has no partition."""
    if not _keys(instance, names):
        open_key(instance, names)


def retire_keys(instance: dg.DagsterInstance, names: Names, mended: Collection[str]) -> bool:
    """Drops old keys, so that "All" stays quick, and `mended` ones, which would show their tables as failed for ever.

    Their runs and events stay. Gives False if it must wait, because a run may still need one.
    """
    keys = _keys(instance, names)
    old = [*keys[:-KEYS_KEPT][:KEYS_KEPT], *(key for key in keys[-KEYS_KEPT:-1] if key in mended)]
    if old and instance.get_runs_count(dg.RunsFilter(statuses=NOT_FINISHED_STATUSES)):
        return False
    for key in old:
        instance.delete_dynamic_partition(names.own("batches"), key)
    return True


def _keys(instance: dg.DagsterInstance, names: Names) -> list[str]:
    return list(instance.get_dynamic_partitions(names.own("batches")))
