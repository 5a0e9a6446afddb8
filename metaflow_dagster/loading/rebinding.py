"""Today's mapping of a table onto the columns that an earlier delivery had."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import polars as pl

from metaflow_dagster.conform.mapping import Mapping, bind
from metaflow_dagster.conform.source_columns import SourceColumns
from metaflow_dagster.errors import Held
from metaflow_dagster.frames.dtypes import dtype_of
from metaflow_dagster.frames.names import RECORD, source_field, value_field
from metaflow_dagster.frames.reading import SourceColumn, SpooledReading
from metaflow_dagster.frames.spool import Spool
from metaflow_dagster.ledger.ledger import Ledger
from metaflow_dagster.ledger.records import Load, Texts, schema_of
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.column_types import TEXT
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.tables.sensitivity import sensitivity


def empty_reading(place: str, columns: Sequence[SourceColumn]) -> SpooledReading:
    """Builds a reading with these columns and no rows, which is enough to map."""
    dtypes = {source_field(position): dtype_of(column.type or TEXT) for position, column in enumerate(columns)}
    spool = Spool()
    spool.append(pl.DataFrame(schema={RECORD: pl.Int64(), **dtypes}))
    return SpooledReading(place, tuple(columns), spool)


def rebind(catalog: Catalog, spec: TableSpec, schema: Texts) -> Mapping | None:
    """Maps the table onto those columns, of which any may be missing. None if the seeds do not fit them."""
    columns = tuple(replace(column, optional=True) for column in spec.columns)
    try:
        return _bind(catalog, replace(spec, columns=columns), schema, spec.name)
    except Held:
        return None


def mapping_error(catalog: Catalog, spec: TableSpec, load: Load) -> Held | None:
    """Gives the reason why today's seeds do not fit the columns of this load's delivery, if there is one."""
    try:
        if load.schema:
            _bind(catalog, spec, load.schema, load.delivery)
    except Held as error:
        return error
    return None


def _bind(catalog: Catalog, spec: TableSpec, schema: Texts, place: str) -> Mapping:
    parts = {
        column.name: [replace(part, type=part.type or TEXT) for part in catalog.key_parts(column.references or "")]
        for column in spec.references
    }
    return bind(spec, empty_reading(place, schema_of(schema)), {}, parts, (), accepted=["drift"])


def sources_behind(mapping: Mapping | None, schema: Texts, columns: Collection[str]) -> list[str]:
    """The source columns that may have fed these. One that is not found may have had another name then."""
    if mapping is None:
        return [name for name, *_ in schema]
    unknown = (
        mapping.unmapped if {value_field(name) for name in mapping.absent} & set(map(value_field, columns)) else ()
    )
    return [*(name for column in columns for name in mapping.sources_of(column)), *unknown]


def sensitive_sources(catalog: Catalog, ledger: Ledger, spec: TableSpec, schema: Texts) -> frozenset[str]:
    """The source columns of an earlier delivery that are to be masked, named as its quarantined rows name them."""
    names = [name for name, *_ in schema]
    marks, labels = (
        sensitivity(catalog, ledger, {spec.source_label: names}),
        SourceColumns(empty_reading(spec.name, schema_of(schema))).labels,
    )
    hidden = {
        label for name, label in zip(names, labels, strict=True) if marks.of_source_column(spec.source_label, name)
    }
    if columns := [column.name for column in marks.applied(spec.name, spec.columns) if column.sensitive]:
        mapping = rebind(catalog, spec, schema)
        hidden.update(labels if mapping is None else mapping.unmapped if mapping.absent & set(columns) else ())
    return frozenset(hidden)
