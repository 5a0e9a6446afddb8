"""How T-SQL compares, sorts and converts values in a statement.

A collation may ignore case and accents, and every collation ignores trailing spaces. So text is matched twice: by the
column's own rules, which an index serves, and then by its code points with a character appended.
"""

from typing import Any, cast

import polars as pl
import sqlalchemy as sa

from metaflow_dagster.frames.dtypes import type_of
from metaflow_dagster.metadata.column_types import TEXT, ColumnType
from metaflow_dagster.warehouse.base import Columns
from metaflow_dagster.warehouse.mssql.catalog import SqlServerTable
from metaflow_dagster.warehouse.mssql.copy_in import as_sent, sent_type
from metaflow_dagster.warehouse.mssql.types import sql_type
from metaflow_dagster.warehouse.sql.clauses import ORDERINGS, Clauses, Expression, NativeType, untyped

_BYTEWISE = "Latin1_General_100_BIN2"
_LOWEST_CHARACTER: Expression = sa.literal_column("NCHAR(1)")


class TsqlClauses(Clauses):
    stored: SqlServerTable

    def _ordered(self, name: str) -> Expression:
        return _exact(self.column(name)) if self._is_text(name) else self.column(name)

    def order_by(self, name: str) -> list[Expression]:
        """Sorts NULL last, which T-SQL puts first. A NOT NULL column needs no such term, so its index can serve."""
        nulls_last = sa.case((self.column(name).is_(None), sa.literal_column("1")), else_=sa.literal_column("0"))
        return [self._ordered(name)] if name in self.stored.not_null else [nulls_last, self._ordered(name)]

    def maximum(self, name: str) -> Expression:
        column = self.column(name)
        return sa.func.max(_collated(column, _BYTEWISE) if self._is_text(name) else column)

    def select(self, columns: Columns) -> sa.Select[Any]:
        """Selects the columns uncast. Polars casts them, since the server writes floats and times its own way."""
        return sa.select(*(self._read(name).label(f"c{position}") for position, name in enumerate(columns)))

    def count(self) -> sa.Select[Any]:
        return sa.select(sa.func.count_big(sa.literal_column("*"))).select_from(self.table)

    def assignable(self, values: pl.Series, staged: Expression, column: str) -> Expression:
        """Casts staged text for a column of another type. A cast to text would cut it without an error."""
        if values.dtype == pl.Null:
            return sa.null()
        target = self._types[column]
        converts = values.dtype == pl.String and target and target.kind != "text"
        return sa.cast(staged, NativeType(sql_type(target))) if target and converts else staged

    def _read(self, name: str) -> Expression:
        """Gives a column's value without the padding of `char`, and as text if its type is unknown."""
        column, native = self.column(name), self.stored.native_types[name]
        if native in ("char", "nchar"):
            return sa.func.rtrim(column)
        return column if self._types[name] else _as_text(column)

    def _match(self, values: pl.Series, staged: Expression) -> Expression:
        both_null = sa.and_(self.column(values.name).is_(None), staged.is_(None))
        equal = self._equal(values.name, staged, type_of(values.dtype))
        return sa.or_(equal, both_null) if values.has_nulls() else equal

    def _equal(self, name: str, value: Expression, value_type: ColumnType) -> Expression:
        """Tests that a column equals a value exactly, as it would in Polars."""
        stored, stored_type = self.column(name), self._types[name]
        if value_type.kind == "binary":  # the shorter would be padded with zeros
            return sa.and_(stored == value, sa.func.datalength(stored) == sa.func.datalength(value))
        if value_type.kind != "text":
            return stored == value
        if stored_type and stored_type.kind == "uuid":
            return stored == sa.cast(value, NativeType(sql_type(stored_type)))
        if not self._is_text(name):
            return _exact(stored) == _exact(value)
        own = self.stored.collations.get(name)
        return sa.and_(stored == (_collated(value, own) if own else value), _exact(self._read(name)) == _exact(value))

    def _compare(self, name: str, operator: str, value: object) -> Expression:
        bound, value_type = parameter(value)
        if operator in ORDERINGS:
            return cast(
                Expression, ORDERINGS[operator](self._ordered(name), _exact(bound) if self._is_text(name) else bound)
            )
        equal = self._equal(name, bound, value_type)
        return equal if operator == "=" else sa.or_(self.column(name).is_(None), sa.not_(equal))


def parameter(value: object) -> tuple[Expression, ColumnType]:
    """Binds a value with an explicit cast, since the driver guesses a type from how a text looks."""
    values = pl.Series("value", [value])
    sent = value if isinstance(value, bytes | int) else as_sent(values).item()
    return sa.cast(untyped(sent), NativeType(sent_type(values))), type_of(values.dtype)


def _as_text(value: Expression) -> Expression:
    return sa.cast(value, NativeType(sql_type(TEXT)))


def _collated(text: Expression, collation: str) -> Expression:
    return text.collate(sa.quoted_name(collation, False))


def _exact(text: Expression) -> Expression:
    """Makes text compare and sort by code point, trailing spaces included."""
    return _collated(_as_text(text), _BYTEWISE).op("+")(_LOWEST_CHARACTER)
