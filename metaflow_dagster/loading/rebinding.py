"""Today's mapping of a table onto the columns that an earlier delivery had."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import polars as pl

from metaflow_dagster.conform.mapping import Mapping, bind
from metaflow_dagster.errors import Held
from metaflow_dagster.frames.dtypes import dtype_of
from metaflow_dagster.frames.names import RECORD, source_field
from metaflow_dagster.frames.reading import SourceColumn, SpooledReading
from metaflow_dagster.frames.spool import Spool
from metaflow_dagster.ledger.records import Texts, schema_of
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.column_types import TEXT
from metaflow_dagster.metadata.specs import TableSpec


def empty_reading(place: str, columns: Sequence[SourceColumn]) -> SpooledReading:
    dtypes = {source_field(position): dtype_of(column.type or TEXT) for position, column in enumerate(columns)}
    spool = Spool()
    spool.append(pl.DataFrame(schema={RECORD: pl.Int64(), **dtypes}))
    return SpooledReading(place, tuple(columns), spool)


def rebind(catalog: Catalog, spec: TableSpec, schema: Texts) -> Mapping | None:
    """None if the metadata no longer fits those columns."""
    lenient = replace(spec, columns=tuple(replace(column, optional=True) for column in spec.columns))
    parts = {
        column.name: [replace(part, type=part.type or TEXT) for part in catalog.key_parts(column.references or "")]
        for column in spec.references
    }
    try:
        return bind(lenient, empty_reading(spec.name, schema_of(schema)), {}, parts, (), accepted=["drift"])
    except Held:
        return None


def sources_behind(mapping: Mapping | None, schema: Texts, columns: Collection[str]) -> list[str]:
    """The source columns that may have fed these. One that is not found may have had another name then."""
    if mapping is None:
        return [name for name, *_ in schema]
    unknown = mapping.unmapped if mapping.absent & set(columns) else ()
    return [*(name for column in columns for name in mapping.sources_of(column)), *unknown]


def sensitive_sources(catalog: Catalog, spec: TableSpec, schema: Texts) -> frozenset[str]:
    """The source columns to mask."""
    parents = (part for column in spec.references for part in catalog.key_parts(column.references or ""))
    if not any(column.sensitive for column in (*spec.columns, *spec.rules, *parents)):
        return frozenset()
    mapping, names = rebind(catalog, spec, schema), [column.name for column in spec.columns if column.sensitive]
    return frozenset([*sources_behind(mapping, schema, names), *(mapping.sensitive_sources if mapping else ())])
