"""A table's journal in the warehouse. Its columns are named as fields, and it is made when first needed."""

import hashlib
import re
from datetime import datetime

import polars as pl

from metaflow_dagster.frames.names import SEQUENCE
from metaflow_dagster.merge.fields import AT, DELIVERY, KIND, LOAD_ID, Kind
from metaflow_dagster.merge.journal import ENTRY
from metaflow_dagster.metadata.column_types import BIGINT, INT, TEXT, TIMESTAMP
from metaflow_dagster.tables.field_table import FieldTable
from metaflow_dagster.tables.table import Table
from metaflow_dagster.warehouse.base import BOOKKEEPING_SCHEMA, Condition, Where
from metaflow_dagster.warehouse.schema_changes import (
    AddColumn,
    CreateIndex,
    CreateTable,
    DropTable,
    RenameColumn,
    WidenColumn,
)

_OWN_TYPES = {AT: TIMESTAMP, DELIVERY: BIGINT, KIND: INT, LOAD_ID: BIGINT}
_TELLING = Condition(KIND, "!=", int(Kind.SAME))
_NAME_BYTES = 63


def journal_name(table: str) -> str:
    """Names a table's journal: a readable part, and a hash that keeps similar names apart."""
    readable = re.sub(r"[^a-z0-9]+", "_", table.casefold())[:36]
    return f"{BOOKKEEPING_SCHEMA}.journal_{readable}_{hashlib.sha256(table.casefold().encode()).hexdigest()[:8]}"


def journal_column(field: str) -> str:
    """Names a field's column in the journal: the field itself, or a hash if that is too long for a name."""
    return field if len(field.encode()) <= _NAME_BYTES else f"#{hashlib.sha256(field.encode()).hexdigest()[:16]}"


class Journal:
    """Keeps what each dated delivery said of a member, so that a late file can be worked in without the others."""

    def __init__(self, table: Table) -> None:
        self._table, self._warehouse = table, table.stored.warehouse
        types = {field: kind for field, kind in table.schema.types.items() if field.startswith(".")} | _OWN_TYPES
        columns = self._warehouse.describe(journal_name(table.name))
        has_sequence = any(column.name == SEQUENCE for column in columns or ())
        self._sequence = [SEQUENCE] if has_sequence or table.spec.sequence else []
        types |= dict.fromkeys(self._sequence, TEXT)
        self.stored = FieldTable(
            self._warehouse, journal_name(table.name), {f: journal_column(f) for f in types}, types
        )
        self.exists = columns is not None

    def and_table(self) -> list[FieldTable]:
        """Lists the places that hold the table's values: the table, and the journal if there is one."""
        return [self._table.stored, *([self.stored] if self.exists else [])]

    def follow_table(self) -> None:
        """Makes the same changes to the journal's columns as were made to the table's."""
        name = self.stored.name
        stored = {column.name: column.type for column in self._warehouse.describe(name) or ()}
        for former, field in self._table.schema.renamed.items():
            if journal_column(former) in stored and field in self.stored.types:
                self._warehouse.alter(RenameColumn(name, journal_column(former), journal_column(field)))
                stored[journal_column(field)] = stored.pop(journal_column(former))
        for field, kind in self.stored.types.items():
            if journal_column(field) not in stored:
                self._warehouse.alter(AddColumn(name, journal_column(field), kind))
            elif not (old := stored[journal_column(field)]) or not old.holds(kind):
                self._warehouse.alter(WidenColumn(name, journal_column(field), kind))

    def fetch(self, members: pl.DataFrame, markers_since: datetime | None) -> pl.DataFrame | None:
        """The members' entries. Those that only say "the same" matter only from the time of a change on."""
        if not self.exists:
            return None
        entries = self.stored.read(self.stored.types, [_TELLING], members)
        if markers_since is None:
            return entries
        markers = [Condition(KIND, "=", int(Kind.SAME)), Condition(AT, ">=", markers_since)]
        return pl.concat([entries, self.stored.read(self.stored.types, markers, members)])

    def members(self, where: Where = ()) -> pl.DataFrame:
        """Lists the members that have an entry which meets the conditions, and says more than "the same"."""
        key = self._table.layout.key
        if not self.exists:
            return self.stored.empty(key)
        return pl.concat(chunk.unique() for chunk in self.stored.stream(key, [_TELLING, *where])).unique()

    def add(self, entries: pl.DataFrame) -> None:
        if not self.exists and not entries.is_empty():
            columns = {self.stored.names[field]: kind for field, kind in self.stored.types.items()}
            self._warehouse.alter(CreateTable(self.stored.name, columns))
            self._warehouse.alter(CreateIndex(self.stored.name, tuple(map(journal_column, self._table.layout.key))))
            self.exists = True
        self.stored.insert(entries)

    def remove(self, entries: pl.DataFrame) -> None:
        """Deletes these entries, and keeps them as undo data."""
        if not entries.is_empty():
            self._table.blobs.put("entries", entries.select(self.stored.types.keys()))
            self.stored.delete(keys=entries.select(*self._table.layout.key, *ENTRY, *self._sequence))

    def remove_markers(self, deliveries: list[int]) -> None:
        """Deletes all the entries that these deliveries still have, and keeps them as undo data."""
        if self.exists and deliveries:
            where = [Condition(DELIVERY, "in", deliveries)]
            fields = [*self._table.layout.key, *_OWN_TYPES, *self._sequence]
            self._table.blobs.put("entries", self.stored.read(fields, where))
            self.stored.delete(where)

    def drop(self) -> None:
        if self.exists:
            self._warehouse.alter(DropTable(self.stored.name))
            self.exists = False
