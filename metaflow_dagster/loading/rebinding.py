"""Today's mapping of a table onto the columns that an earlier delivery had."""

from dataclasses import replace

import polars as pl

from metaflow_dagster.conform.mapping import Mapping, bind
from metaflow_dagster.errors import Held
from metaflow_dagster.frames.dtypes import dtype_of
from metaflow_dagster.frames.names import RECORD, source_field
from metaflow_dagster.frames.spool import Spool
from metaflow_dagster.loading.deliveries.readings import Spooled
from metaflow_dagster.loading.ledger.records import Texts, schema_of
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.column_types import TEXT
from metaflow_dagster.metadata.specs import TableSpec


def rebind(catalog: Catalog, spec: TableSpec, schema: Texts) -> Mapping | None:
    """None if the metadata no longer fits those columns."""
    columns, spool = schema_of(schema), Spool()
    dtypes = {source_field(position): dtype_of(column.type or TEXT) for position, column in enumerate(columns)}
    spool.append(pl.DataFrame(schema={RECORD: pl.Int64(), **dtypes}))
    lenient = replace(spec, columns=tuple(replace(column, optional=True) for column in spec.columns))
    parts = {
        column.name: [replace(part, type=part.type or TEXT) for part in catalog.key_parts(column.references or "")]
        for column in spec.references
    }
    try:
        return bind(lenient, Spooled(spec.name, columns, spool), {}, parts, (), accepted=["drift"])
    except Held:
        return None


def sensitive_sources(catalog: Catalog, spec: TableSpec, schema: Texts) -> frozenset[str]:
    """The source columns to mask: all of them, if it cannot be told which feed sensitive columns."""
    if not any(column.sensitive for column in (*spec.columns, *spec.rules)):
        return frozenset()
    mapping = rebind(catalog, spec, schema)
    return mapping.sensitive_sources if mapping else frozenset(name for name, *_ in schema)
