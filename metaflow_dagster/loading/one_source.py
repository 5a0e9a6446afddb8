"""Maps the delivery of one source of several: it is a delivery that lacks the other sources' columns."""

from dataclasses import replace

from metaflow_dagster.metadata.specs import ColumnSpec, TableSpec
from metaflow_dagster.tables.transaction import LoadTransaction


def as_fed_by(txn: LoadTransaction, spec: TableSpec, source: str) -> TableSpec:
    """Gives the table to map this source's delivery onto: all its columns, of which the others' match nothing."""
    if not spec.later_sources:
        return spec
    own = spec.for_source(source)
    fed = {column.name: column for column in own.columns}
    typed = {column.name: column for column in txn.planner(spec).declared_columns()}
    names = [*(column.name for column in spec.columns), *(typed if source else ())]  # `*` brings from the first
    columns = (fed.get(name) or _unfed(txn, typed[name]) for name in dict.fromkeys(names) if name in fed | typed)
    return replace(own, columns=tuple(columns))


def _unfed(txn: LoadTransaction, column: ColumnSpec) -> ColumnSpec:
    parts = len(txn.key_parts(column.references)) if column.references else 1
    return replace(column, source=((),) * parts, expression=None, optional=True, required=False)
