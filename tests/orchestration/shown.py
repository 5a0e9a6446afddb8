"""Reads what a Dagster instance shows of a table."""

import dagster as dg

from metaflow_dagster.orchestration import dagster_internals
from metaflow_dagster.orchestration.names import DagsterNames


def key(table):
    return dg.AssetKey(table.split("."))


def values(metadata):
    return {label: value.value for label, value in metadata.items()}


class Shown:
    def __init__(self, instance):
        self.instance = instance

    def latest(self, table):
        """The metadata of the latest materialization, which the asset's overview has."""
        event = self.instance.get_latest_materialization_event(key(table))
        return values(event.asset_materialization.metadata) if event else {}

    def partition(self, table, name):
        """The metadata of one partition."""
        found = self.instance.fetch_materializations(dg.AssetRecordsFilter(key(table), asset_partitions=[name]), 1)
        return values(found.records[0].asset_materialization.metadata)

    def rows(self, table):
        return self.latest(table).get("dagster/row_count")

    def materialized(self, table):
        """The partition of each materialization, oldest first."""
        records = self.instance.fetch_materializations(key(table), limit=1000, ascending=True).records
        return [record.partition_key for record in records]

    def partitions(self, table):
        """Each key with its status: MATERIALIZED, FAILED, IN_PROGRESS or MISSING."""
        name = DagsterNames().partitions(table)
        keys = self.instance.get_dynamic_partitions(name)
        statuses = self.instance.get_status_by_partition(key(table), keys, dg.DynamicPartitionsDefinition(name=name))
        return {each: statuses[each].value if statuses and statuses[each] else "MISSING" for each in keys}

    def check(self, table):
        return dagster_internals.last_evaluation(self.instance, dg.AssetCheckKey(key(table), "deliveries"))

    def verdict(self, table):
        """Such as `passed`, or `WARN: Needs reload`."""
        check = self.check(table)
        return "passed" if check.passed else f"{check.severity.value}: {check.description}"

    def findings(self, table):
        return " ".join(values(self.check(table).metadata).values())

    def log(self, result):
        return "\n".join(entry.user_message for entry in self.instance.all_logs(result.run_id))


def failure(result):
    return result.get_step_failure_events()[0].step_failure_data.error.message
