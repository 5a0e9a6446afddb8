"""The source schemas that loads have noted."""

from collections.abc import Iterator

from metaflow_dagster.loading.ledger.ledger import Ledger
from metaflow_dagster.loading.ledger.records import drift_of, schema_of
from metaflow_dagster.loading.results import NotedSchema
from metaflow_dagster.metadata.specs import TableSpec


def noted_schemas(ledger: Ledger, spec: TableSpec) -> Iterator[NotedSchema]:
    dataset, before = spec.dataset.name if spec.dataset else None, None
    for load in ledger.history(spec.name).records:
        if load.schema and load.schema != before:
            columns, before = schema_of(load.schema), load.schema
            yield NotedSchema(spec.name, dataset, load.delivery, load.loaded_at, columns, drift_of(load.drift), False)
    if (hold := ledger.hold(spec.name)) and hold.schema and hold.schema != before:
        columns = schema_of(hold.schema)
        yield NotedSchema(spec.name, dataset, hold.delivery, hold.since, columns, drift_of(hold.drift), True)
