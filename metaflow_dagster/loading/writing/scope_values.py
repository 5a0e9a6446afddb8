"""The members that a complete delivery speaks for: those whose business key has the values that its path gives."""

from dataclasses import replace

import polars as pl

from metaflow_dagster.conform.mapping import bind
from metaflow_dagster.errors import Held
from metaflow_dagster.frames.names import value_field
from metaflow_dagster.frames.one_row import OneRow
from metaflow_dagster.loading.deliveries.delivery import Delivery
from metaflow_dagster.loading.deliveries.scope import scoping_columns
from metaflow_dagster.loading.tables.table import Table
from metaflow_dagster.loading.tables.work import Work
from metaflow_dagster.loading.writing.references import Reference
from metaflow_dagster.metadata.specs import TableSpec


def scope_values(work: Work, table: Table, delivery: Delivery) -> dict[str, str] | None:
    """By field, as text. None if the path names a parent that is not there, so that no member is in scope."""
    fields = [value_field(column.name) for column in scoping_columns(table.spec)]
    if not fields:
        return {}
    row = _conformed_path(work, table, delivery, fields)
    for field in fields:
        if (column := table.columns[field]).references:
            policy = column.on_missing
            row = Reference(work, table, field).resolved(row, policy in (None, "infer"), policy == "unknown")
    values = row.select(pl.col(field).cast(table.shape.dtypes[field]).cast(pl.String) for field in fields)
    return None if None in values.row(0) else values.row(0, named=True)


def _conformed_path(work: Work, table: Table, delivery: Delivery, fields: list[str]) -> pl.DataFrame:
    """The path goes through the mapping as a row of its own, so that a file with no rows has a scope too."""
    columns = tuple(replace(table.columns[field], key=None, optional=False) for field in fields)
    spec = TableSpec(table.name, table.spec.dataset, load="append", columns=columns)
    parts = {column.name: work.key_parts(column.references) for column in columns if column.references}
    path = OneRow(delivery.name, delivery.parameters)
    try:
        conformed = bind(spec, path, {}, parts, ()).conform(next(path.chunks()))
    except Held:
        raise Held(
            f"{table.spec.place}: {table.name} cannot tell which members {delivery.name} speaks for, since its path "
            "feeds only part of a key column. Give the path's parameter a business-key column of its own."
        ) from None
    if conformed.bad.height:
        raise Held(f"{delivery.name}: in its path, {conformed.bad['reason'][0]}")
    return conformed.rows
