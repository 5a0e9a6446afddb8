"""Works out how each table of a warehouse is made in another.

Views, keys and indexes come from the ledger and not from the origin's catalog, since DuckDB has no keys or indexes.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from metaflow_dagster.errors import Refused
from metaflow_dagster.frames.names import value_field
from metaflow_dagster.ledger import format as ledger_format
from metaflow_dagster.loading.loader import Loader
from metaflow_dagster.merge.fields import KEY
from metaflow_dagster.metadata.column_types import ColumnType, parse_type
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.tables.constraints import constraints, current_view, lookups
from metaflow_dagster.tables.journal import journal_column, journal_name
from metaflow_dagster.tables.layout import StoredLayout
from metaflow_dagster.warehouse.base import Columns
from metaflow_dagster.warehouse.schema_changes import Comment, CreateIndex, CreateTable, CreateView, SchemaChange
from metaflow_dagster.warehouse.seed_queries import MIGRATED_QUERIES


@dataclass(frozen=True)
class TableCopy:
    """How one table is made in the destination."""

    table: str
    columns: Columns
    finishing: tuple[SchemaChange, ...]  # what is made once the rows are in
    updated: bool = False  # whether loads will change its rows

    @property
    def creation(self) -> CreateTable:
        return CreateTable(self.table, self.columns, self.updated)

    @property
    def views(self) -> list[str]:
        return [change.view for change in self.finishing if isinstance(change, CreateView)]


def table_copies(loader: Loader) -> tuple[list[TableCopy], list[str]]:
    """Plans the copy of each table. Also names the views and tables of others that have to be left behind."""
    origin, copies, left_behind = loader.ledger.warehouse, [], []
    layouts = {name: layout for name in loader.ledger.tables() if (layout := loader.definitions.stored_layout(name))}
    journals = {journal_name(name): layout for name, layout in layouts.items()}
    for table in (name for name in origin.tables() if name != MIGRATED_QUERIES):
        stored, layout = origin.describe(table) or (), layouts.get(table.casefold())
        columns = {column.name: column.type for column in stored if column.type}
        if foreign := [column.name for column in stored if not column.type]:
            if layout:
                raise Refused(
                    f"'{foreign[0]}' of {table} has a type that cannot be copied, such as a list. Change it to text in "
                    "the warehouse, or drop it. Nothing was changed."
                )
            left_behind.append(table)
        elif layout:
            copies.append(_loaded_table(table, columns, layout, layouts, loader.catalog.find(table)))
        elif table in journals:
            copies.append(
                TableCopy(table, columns, (CreateIndex(table, tuple(map(journal_column, journals[table].key))),))
            )
        else:
            copies.append(TableCopy(table, columns, tuple(c for c in ledger_format.INDEXES if c.table == table)))
    ours = {view.casefold() for copy in copies for view in copy.views}
    ours |= {view.name.casefold() for view in loader.catalog.views}
    return copies, sorted([*left_behind, *(view for view in origin.views() if view.casefold() not in ours)])


def _loaded_table(
    table: str, columns: Columns, layout: StoredLayout, layouts: Mapping[str, StoredLayout], spec: TableSpec | None
) -> TableCopy:
    versioned = [name for name, other in layouts.items() if other.versioned and other.has_numbered_key]
    names = {value_field(name): name for name in columns}
    names |= {f"_{role}": names[value_field(name)] for role, name in layout.audit.items() if value_field(name) in names}
    names |= {KEY: names[layout.surrogate]} if layout.surrogate else {}
    finishing: tuple[SchemaChange, ...] = (
        constraints(table, layout, names, spec),
        *lookups(table, layout, names, versioned),
        *([current_view(table, layout, names)] if layout.view else []),
        *(_comments(table, spec, names) if spec else ()),
    )
    declared = {name: _with_length(kind, layout.types.get(value_field(name))) for name, kind in columns.items()}
    return TableCopy(table, declared, finishing, updated=layout.load == "merge")


def _with_length(stored: ColumnType, declared: str | None) -> ColumnType:
    """Gives a text column its declared length, from the ledger, since DuckDB keeps none."""
    is_unlimited_text = stored.kind == "text" and stored.length is None
    return parse_type(declared) if is_unlimited_text and declared and declared.startswith("text") else stored


def _comments(table: str, spec: TableSpec, names: Mapping[str, str]) -> Iterator[Comment]:
    if spec.description:
        yield Comment(table, None, spec.description)
    for column in spec.columns:
        if column.description and value_field(column.name) in names:
            yield Comment(table, names[value_field(column.name)], column.description)
