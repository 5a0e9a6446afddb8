"""A warehouse table, read and written by field and not by column name."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import polars as pl

from metaflow_dagster.frames.dtypes import dtype_of
from metaflow_dagster.ledger.copies import TableWrites
from metaflow_dagster.merge.fields import ROW_HASH
from metaflow_dagster.metadata.column_types import ColumnType
from metaflow_dagster.warehouse.base import Condition, Warehouse, Where


@lru_cache(maxsize=64)
def _no_rows(fields: tuple[tuple[str, ColumnType], ...]) -> pl.DataFrame:
    return pl.DataFrame(schema={field: dtype_of(kind) for field, kind in fields})


@dataclass(frozen=True)
class FieldTable:
    """Reads and writes a warehouse table by field, converting names and types, and notes each write for its copies."""

    warehouse: Warehouse
    name: str
    names: Mapping[str, str]  # field: column
    types: Mapping[str, ColumnType]  # by field
    writes: TableWrites | None = None  # for a table that may be published

    def empty(self, fields: Iterable[str]) -> pl.DataFrame:
        return self._from_stored(_no_rows(tuple((field, self.types[field]) for field in fields)).clone())

    def read(self, fields: Iterable[str], where: Where = (), keys: pl.DataFrame | None = None) -> pl.DataFrame:
        """Reads these fields of the rows that meet the conditions, and that match a row of `keys` if that is given."""
        fields = list(fields)
        if keys is not None and keys.is_empty():
            return self.empty(fields)
        wanted = None if keys is None else self._to_stored(keys)
        rows = self.warehouse.read(self.name, self._columns(fields), self._where(where), wanted)
        rows.columns = fields
        return self._from_stored(rows)

    def stream(self, fields: Iterable[str], where: Where = (), order_by: Sequence[str] = ()) -> Iterator[pl.DataFrame]:
        fields, order = list(fields), [self.names[field] for field in order_by]
        for rows in self.warehouse.stream(self.name, self._columns(fields), self._where(where), order):
            rows.columns = fields
            yield self._from_stored(rows)

    def distinct(self, fields: Sequence[str]) -> pl.DataFrame:
        return pl.concat(chunk.unique() for chunk in self.stream(fields)).unique()

    def count(self, where: Where = ()) -> int:
        return self.warehouse.count(self.name, self._where(where))

    def insert(self, rows: pl.DataFrame) -> None:
        """Inserts the rows. Fields that the table lacks are left out, here and in `update`."""
        if not rows.is_empty():
            self.warehouse.insert(self.name, self._to_stored(rows))
            if self.writes:
                self.writes.added(rows.height)

    def update(self, rows: pl.DataFrame, on: Sequence[str]) -> int:
        """Writes each row's values to the stored rows that match it in the fields `on`, and counts those."""
        if rows.is_empty():
            return 0
        return self._changed(self.warehouse.update(self.name, self._to_stored(rows), [self.names[f] for f in on]))

    def overwrite(self, rows: pl.DataFrame, on: Sequence[str], changed: Iterable[str]) -> None:
        """Writes the `changed` fields of whole rows, each of which matches exactly one stored row."""
        columns = [self.names[field] for field in changed if field in self.names and field not in on]
        if columns and not rows.is_empty():
            self.warehouse.overwrite(self.name, self._to_stored(rows), [self.names[field] for field in on], columns)
            self._changed(rows.height)

    def move(self, old: pl.DataFrame, new: pl.DataFrame) -> int:
        """Writes each row of `new` to the rows that match its counterpart in `old`, whose fields it may change."""
        if old.is_empty():
            return 0
        match, values = self._to_stored(old), self._to_stored(new)
        prefix = "_" * (1 + max(len(name) - len(name.lstrip("_")) for name in match.columns))
        to = {f"{prefix}{number}": name for number, name in enumerate(values.columns)}
        values.columns = list(to)
        return self._changed(self.warehouse.update(self.name, match.hstack(values), match.columns, to))

    def delete(self, where: Where = (), keys: pl.DataFrame | None = None) -> int:
        if keys is not None and keys.is_empty():
            return 0
        wanted = None if keys is None else self._to_stored(keys)
        return self._changed(self.warehouse.delete(self.name, self._where(where), wanted))

    def _changed(self, rows: int) -> int:
        if rows and self.writes:
            self.writes.changed()
        return rows

    def _columns(self, fields: Sequence[str]) -> dict[str, ColumnType]:
        return {self.names[field]: self.types[field] for field in fields}

    def _where(self, where: Where) -> list[Condition]:
        return [replace(condition, column=self.names[condition.column]) for condition in where]

    def _is_binary_hash(self, field: str) -> bool:
        return field == ROW_HASH and self.types[field].kind == "binary"

    def _from_stored(self, rows: pl.DataFrame) -> pl.DataFrame:
        if ROW_HASH in rows.columns and self._is_binary_hash(ROW_HASH):
            return rows.with_columns(pl.col(ROW_HASH).bin.encode("hex"))
        return rows

    def _to_stored(self, rows: pl.DataFrame) -> pl.DataFrame:
        return pl.DataFrame([self._stored_column(column) for column in rows.get_columns() if column.name in self.names])

    def _stored_column(self, values: pl.Series) -> pl.Series:
        field, dtype = values.name, dtype_of(self.types[values.name])
        if self._is_binary_hash(field):
            values = values.str.decode("hex")
        return (values if values.dtype == dtype else values.cast(dtype)).alias(self.names[field])
