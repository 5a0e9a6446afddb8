"""Which columns are sensitive, from the seeds and from what the ledger knows of each table."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType

from metaflow_dagster.conform.sensitivity import Sensitivity
from metaflow_dagster.ledger.ledger import Ledger
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.specs import ColumnSpec


def sensitivity(
    catalog: Catalog, ledger: Ledger, reading: Mapping[str, Sequence[str]] = MappingProxyType({})
) -> Sensitivity:
    """`reading` gives a table's source columns, where they are not those of its last load."""

    def seen(table: str) -> Sequence[str] | None:
        if table in reading:
            return reading[table]
        records = ledger.history(table).records
        return [name for name, *_ in records[-1].schema] if records and records[-1].schema else None

    def dropped(table: str) -> Sequence[ColumnSpec]:
        return ()

    return Sensitivity(catalog, seen, dropped)
