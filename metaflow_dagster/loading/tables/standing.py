"""How a table stands against what the ledger remembers of it, told without opening it."""

from dataclasses import replace
from shlex import quote

from metaflow_dagster.errors import Held
from metaflow_dagster.frames.names import value_field
from metaflow_dagster.loading.ledger.ledger import Ledger
from metaflow_dagster.loading.tables.layout import FILE, Layout, layout_of
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.column_types import ColumnType
from metaflow_dagster.metadata.specs import ColumnSpec, TableSpec
from metaflow_dagster.metadata.type_names import parse_type


def known_layout(table: str, ledger: Ledger) -> Layout | None:
    """None unless it was last loaded into the warehouse."""
    stored = ledger.history(table).layout
    return Layout(**stored) if stored and stored["load"] != FILE else None


def refuse_if_lost(spec: TableSpec, ledger: Ledger) -> None:
    if not spec.target and known_layout(spec.name, ledger) and ledger.warehouse.describe(spec.name) is None:
        raise Held(
            f"{spec.name} has been loaded before, and is no longer in the warehouse. Restore it, or rebuild it with "
            f"`mfd reload {quote(spec.name)}`."
        )


def design_is_current(spec: TableSpec, catalog: Catalog, ledger: Ledger) -> bool:
    """Whether the metadata asks for no change to a table that has been loaded."""
    if spec.target or not (old := known_layout(spec.name, ledger)):
        return True
    typed = [replace(column, type=kind) for column in spec.columns if (kind := _type(column, old))]
    new = layout_of(spec, typed, catalog.settings.audit_columns, old)
    return replace(new, tracked=sorted(new.tracked)) == replace(old, tracked=sorted(old.tracked))


def _type(column: ColumnSpec, layout: Layout) -> ColumnType | None:
    stored = layout.types.get(value_field(column.renamed_from or "")) or layout.types.get(value_field(column.name))
    return column.type or (parse_type(stored) if stored else None)
