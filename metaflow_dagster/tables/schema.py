"""Works out the schema changes that bring a table in line with its metadata."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Literal

from metaflow_dagster.errors import Held, command
from metaflow_dagster.frames.names import named, value_field
from metaflow_dagster.merge.fields import BEGINNING, KEY, NO_DELIVERY
from metaflow_dagster.metadata.column_types import INT, TEXT, ColumnType, parse_type
from metaflow_dagster.metadata.specs import ColumnSpec, TableSpec
from metaflow_dagster.tables.constraints import current_view
from metaflow_dagster.tables.definition import Definitions
from metaflow_dagster.tables.layout import AUDIT_TYPES, StoredLayout, layout_of
from metaflow_dagster.warehouse.base import StoredColumn
from metaflow_dagster.warehouse.schema_changes import (
    AddColumn,
    Comment,
    CreateTable,
    DropColumn,
    DropView,
    RenameColumn,
    SchemaChange,
    WidenColumn,
)


@dataclass(frozen=True)
class SchemaPlan:
    """A table as it will be, and the way there."""

    layout: StoredLayout
    names: dict[str, str]  # field: column
    types: dict[str, ColumnType]
    changes: list[SchemaChange]
    renamed: dict[str, str]
    added: list[str]  # fields


class SchemaPlanner:
    """Compares the stored columns with the wanted ones. It starts with every renaming in the seeds already made."""

    def __init__(
        self, spec: TableSpec, definitions: Definitions, stored: Sequence[StoredColumn] | None, old: StoredLayout | None
    ) -> None:
        audit, self._definitions = definitions.catalog.settings.audit_columns, definitions
        self.spec, self.exists = spec, stored is not None
        self._audit = audit
        self._stored = {value_field(column.name): column for column in stored or ()}
        self.view_is_gone = False  # set by a migration that had to drop it
        self._renamings: list[SchemaChange] = []
        self._renamed: dict[str, str] = {}
        formerly = [(column.renamed_from, column.name) for column in spec.columns if column.renamed_from]
        for former, name in formerly + [(name, audit[role]) for role, name in (old.audit if old else {}).items()]:
            self._rename(value_field(former), name)
        self.old = old and old.renamed(self._renamed)

    def _rename(self, former: str, name: str) -> None:
        if former in self._stored and value_field(name) not in self._stored:
            self._renamings.append(RenameColumn(self.spec.name, self._stored[former].name, name))
            self._stored = {
                value_field(name) if field == former else field: replace(old, name=name) if field == former else old
                for field, old in self._stored.items()
            }
            self._renamed[former] = value_field(name)

    def stored_types(self) -> dict[str, ColumnType]:
        """Gives the types of the stored columns but the audit ones, as declared: a warehouse may not keep a length."""
        audit = {value_field(name) for name in self._audit.values()}
        known = self.old.types if self.old else {}
        return {
            column.name: parse_type(known[field]) if field in known else column.type
            for field, column in self._stored.items()
            if field not in audit and column.type
        }

    def declared_columns(self) -> list[ColumnSpec]:
        """The columns whose type is known without a delivery. An untyped business key is text until it is loaded."""
        stored = {value_field(name): kind for name, kind in self.stored_types().items()}
        typed = (
            replace(column, type=column.type or stored.get(value_field(column.name), TEXT if column.key else None))
            for column in self.spec.columns
        )
        return [column for column in typed if column.type and column.key != "surrogate"] + self._auto_mapped()

    def _auto_mapped(self) -> list[ColumnSpec]:
        """The stored columns that came by a `*` rule, by on_drift=add or as a source's primary key."""
        if not (self.old and (self.spec.rules or self.spec.on_drift == "add")):
            return []
        declared, columns = {value_field(column.name) for column in self.spec.columns}, []
        for name, kind in self.stored_types().items():
            if (field := value_field(name)) not in declared and field in self.old.types:
                rule = next((rule for rule in self.spec.rules if rule.takes_source_column(name)), ColumnSpec(name))
                key: Literal["business"] | None = "business" if field in self.old.key else None
                columns.append(
                    replace(rule, name=name, type=kind, key=key, scd=2 if field in self.old.tracked else rule.scd)
                )
        return columns

    def schema(self, mapped: Sequence[ColumnSpec], time: datetime, loading: bool = False) -> SchemaPlan:
        """Plans the changes that give the table these columns, or holds it if they could lose values.

        A table from before there were fingerprints gets their column when it is next `loading`.
        """
        columns = [*filter(None, [self.spec.surrogate_key]), *mapped]
        adopted = [role for role, name in self._audit.items() if value_field(name) in self._stored]
        has = [*(self.old.audit if self.old else adopted), *["fingerprint"] * (loading or not self.exists)]
        audit = self._definitions.audit_columns(self.spec, has)
        layout = layout_of(self.spec, columns, audit, self.old, self._definitions.business_key_references(self.spec))
        if self.old and self.exists:
            self._refuse_what_the_source_changed(self.old, layout)
        wanted = {KEY if column.key == "surrogate" else value_field(column.name): column for column in columns}
        wanted |= {f"_{role}": ColumnSpec(name, AUDIT_TYPES[role]) for role, name in layout.audit.items()}
        schema = SchemaPlan(layout, {}, {}, list(self._renamings), self._renamed, [])
        for field, column in wanted.items():
            self._fit(schema, field, column, time)
        self._keep_unmapped(schema)
        if not self.exists:
            types = {schema.names[field]: kind for field, kind in schema.types.items()}
            schema.changes[:] = [CreateTable(self.spec.name, types, updated=self.spec.load == "merge")]
        self._finish(schema, columns)
        return schema

    def _refuse_what_the_source_changed(self, old: StoredLayout, new: StoredLayout) -> None:
        """Holds a delivery that brings another primary key, or takes a column from under a type 2 `*` row."""
        name = self.spec.name
        if new.load == "merge" and set(old.key) != set(new.key):
            fault = f"had the business key {named(old.key)} and now has {named(new.key)}, which would mix up members"
        elif dropped := [field for field in old.tracked if field not in new.tracked]:
            fault = f"kept the history of {named(dropped)} and no longer does, which would overwrite it"
        else:
            return
        raise Held(
            f"{self.spec.place}: {name} {fault}. Declare it in columns.csv, or run `{command('rebuild', name)}`."
        )

    def _fit(self, schema: SchemaPlan, field: str, column: ColumnSpec, time: datetime) -> None:
        """Adds one wanted column to the plan, with the change that adds or widens it if it needs one."""
        assert column.type
        stored = self._stored.get(value_field(column.name))
        schema.names[field] = stored.name if stored else column.name
        schema.types[field] = self._fitting_type(field, column, stored) if stored else column.type
        if stored is None:
            schema.added.append(field)
            schema.changes.append(AddColumn(self.spec.name, column.name, column.type, _fill(field, time)))
        elif schema.types[field] != stored.type or not stored.exact:
            schema.changes.append(WidenColumn(self.spec.name, stored.name, schema.types[field]))

    def _fitting_type(self, field: str, column: ColumnSpec, stored: StoredColumn) -> ColumnType:
        """Chooses the type that holds both the stored values and the new ones, or holds the table."""
        assert column.type
        declared = self.old and self.old.types.get(value_field(column.name))
        narrowed = declared and declared != str(column.type) and not column.type.holds(parse_type(declared))
        if field == KEY and stored.type == INT and declared in (None, str(column.type)):
            return INT  # an adopted key is likely a primary key, which DuckDB cannot widen
        if stored.type and not narrowed:
            if stored.type.holds(column.type) or (field == "_row_hash" and stored.type.kind == "binary"):
                return stored.type
            if column.type.holds(stored.type):
                return column.type
        was = declared or stored.type or "of a type that cannot be loaded"
        raise Held(
            f"{column.place or self.spec.place}: '{column.name}' of {self.spec.name} is {was}, and changing it to "
            f"{column.type} could lose stored values. Declare a type that holds both, or load it into a new column."
        )

    def _keep_unmapped(self, schema: SchemaPlan) -> None:
        """Adds the stored columns that are no longer mapped to the plan. Only an unwanted row hash is dropped."""
        used = {value_field(name) for name in schema.names.values()}
        loses_hash = self.old and "row_hash" in self.old.audit and "row_hash" not in schema.layout.audit
        for field, column in self._stored.items():
            if loses_hash and field == value_field(self._audit["row_hash"]):
                schema.changes.append(DropColumn(self.spec.name, column.name))
            elif field not in used and column.type:
                schema.names[field], schema.types[field] = column.name, column.type

    def _finish(self, schema: SchemaPlan, columns: Sequence[ColumnSpec]) -> None:
        """Adds the changes to the table's view and comments."""
        old, layout, view = self.old if self.exists else None, schema.layout, f"{self.spec.name}_current"
        if layout.view and (schema.changes or not (old and old.view) or self.view_is_gone):
            schema.changes.append(current_view(self.spec.name, layout, schema.names))
        elif old and old.view and not layout.view:
            schema.changes.insert(0, DropView(view))
        if layout.comments != (old.comments if old else ""):
            schema.changes.extend(self._comments(schema, columns))

    def _comments(self, schema: SchemaPlan, columns: Sequence[ColumnSpec]) -> Iterator[Comment]:
        if self.spec.description:
            yield Comment(self.spec.name, None, self.spec.description)
        for column in columns:
            if column.description:
                field = KEY if column.key == "surrogate" else value_field(column.name)
                yield Comment(self.spec.name, schema.names[field], column.description)


def _fill(field: str, time: datetime) -> object:
    """What an added column holds in the rows already stored."""
    return {
        "_inserted": time,
        "_last_updated": time,
        "_load_id": NO_DELIVERY,
        "_is_deleted": False,
        "_is_inferred": False,
        "_valid_from": BEGINNING,
        "_is_current": True,
    }.get(field)
