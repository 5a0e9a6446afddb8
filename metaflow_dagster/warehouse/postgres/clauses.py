"""How PostgreSQL compares, sorts and converts values in a statement."""

from typing import Any, cast

import polars as pl
import sqlalchemy as sa

from metaflow_dagster.metadata.column_types import TEXT, UUID, ColumnType
from metaflow_dagster.warehouse.base import Columns
from metaflow_dagster.warehouse.postgres.types import sql_type
from metaflow_dagster.warehouse.sql.clauses import ORDERINGS, Clauses, Expression, NativeType, untyped


class PostgresClauses(Clauses):
    def order_by(self, name: str) -> list[Expression]:
        return [self._ordered(name)]

    def maximum(self, name: str) -> Expression:
        greatest, column_type = sa.func.max(self._ordered(name)), self._types[name]
        return _cast(greatest, column_type) if column_type else greatest

    def select(self, columns: Columns) -> sa.Select[Any]:
        values = (_cast(self.column(name), column_type) for name, column_type in columns.items())
        return sa.select(*(value.label(f"c{position}") for position, value in enumerate(values)))

    def assignable(self, values: pl.Series, staged: Expression, column: str) -> Expression:
        """Casts staged text to the column's type, since the server does not do so by itself."""
        if values.dtype == pl.Null:
            return sa.null()
        native = NativeType(self.stored.native_types[column])
        return sa.cast(staged, native) if values.dtype == pl.String else staged

    def _ordered(self, name: str) -> Expression:
        """Gives the column for sorting. Text sorts by code point, whatever the database's language."""
        column = self.column(name)
        return _cast(column, TEXT).collate("C") if self._is_text(name) else column

    def _match(self, values: pl.Series, staged: Expression) -> Expression:
        stored = self.column(values.name)
        placeholder = untyped(values.alias("key").drop_nulls()[0]) if values.has_nulls() else None
        if values.dtype == pl.String and self._types[values.name] == UUID:
            staged = _cast(staged, UUID)
        elif values.dtype == pl.String:
            stored = _cast(stored, TEXT)
        if placeholder is None:
            return stored == staged
        equal = sa.func.coalesce(stored, placeholder) == sa.func.coalesce(staged, placeholder)  # this can be hashed
        return sa.and_(equal, stored.is_(None) == staged.is_(None))

    def _compare(self, name: str, operator: str, value: object) -> Expression:
        if operator in ORDERINGS:
            return cast(Expression, ORDERINGS[operator](self._ordered(name), untyped(value)))
        column = self.column(name)
        return column == untyped(value) if operator == "=" else column.is_distinct_from(untyped(value))


def _cast(value: Expression, column_type: ColumnType) -> Expression:
    """Casts a value to the type. A text's length is left out, since the cast would cut the value to it."""
    return sa.cast(value, NativeType(sql_type(TEXT if column_type.kind == "text" else column_type)))
