"""Producers: the user's own assets that write a table's datasets. `asset` in datasets.csv names them."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import dagster as dg

from metaflow_dagster.errors import MetadataError, Problem
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.placeholders import fill_known
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.orchestration import dagster_internals
from metaflow_dagster.orchestration.names import DagsterNames


def producer_keys(table: TableSpec) -> list[dg.AssetKey]:
    """Lists the keys of the table's producers as they are written, without the home's prefix."""
    written = (key for dataset in table.datasets for key in dataset.asset)
    keys = (dg.AssetKey([fill_known(part, table.parameters) for part in key.split("/")]) for key in written)
    return list(dict.fromkeys(keys))


def refuse_own_keys(catalog: Catalog, names: DagsterNames) -> None:
    """Raises `MetadataError` if a producer has the key of one of the home's tables, which could load without end."""
    tables = catalog.select(())
    own = {names.table_key(table.name): table.name for table in tables}
    problems = [
        Problem(
            source.dataset.place,
            f"asset: '{key.to_user_string()}' is the key of the table {own[key]}. Name an asset of your own. "
            "If yours has that key too, rename one of the two, or give the home a prefix.",
        )
        for table in tables
        for source in table.by_source
        if source.dataset
        for key in producer_keys(source)
        if key in own
    ]
    if problems:
        raise MetadataError(dict.fromkeys(problems))


@dataclass
class Producers:
    """What Dagster has recorded of the tables' producers, in any code location."""

    materialized_at: dict[dg.AssetKey, float] = field(default_factory=dict)
    unfinished: dict[dg.AssetKey, dg.DagsterRun] = field(default_factory=dict)  # its data may be half written

    @classmethod
    def read(cls, instance: dg.DagsterInstance, tables: Iterable[TableSpec]) -> "Producers":
        producers, keys = cls(), list({key for table in tables for key in producer_keys(table)})
        for key, event, run_id in dagster_internals.last_attempts(instance, keys):
            if event:
                producers.materialized_at[key] = event.timestamp
            run = instance.get_run_by_id(run_id) if run_id and not (event and event.run_id == run_id) else None
            if run and not run.is_success:
                producers.unfinished[key] = run
        return producers

    def last_materialized_at(self, table: TableSpec) -> float:
        """Gives the time of the newest materialization of any of the table's producers, or 0."""
        return max((self.materialized_at.get(key, 0) for key in producer_keys(table)), default=0)

    def why_wait(self, table: TableSpec) -> str | None:
        """Says why the table must not load now, if a producer may have left its data half written."""
        for key in (key for key in producer_keys(table) if key in self.unfinished):
            state = "whose last run did not succeed" if self.unfinished[key].is_finished else "which a run has in hand"
            return f"Waiting for a materialization of {key.to_user_string()}, {state}"
        return None
