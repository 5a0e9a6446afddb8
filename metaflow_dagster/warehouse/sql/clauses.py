"""The parts of one statement about one stored table."""

import operator
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from typing import Any, cast

import polars as pl
import sqlalchemy as sa
from sqlalchemy.types import UserDefinedType

from metaflow_dagster.errors import Unavailable
from metaflow_dagster.metadata.column_types import TEXT, UUID, ColumnType
from metaflow_dagster.warehouse.base import Columns, Condition, Where
from metaflow_dagster.warehouse.sql.server import Server, ServerTable

Expression = sa.ColumnElement[Any]

_LONGEST_LIST = 8
_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


class NativeType(UserDefinedType[Any]):
    """A type by the server's own name for it."""

    cache_ok = True

    def __init__(self, name: str) -> None:
        self.name = name

    def get_col_spec(self, **_: object) -> str:
        return self.name


class Clauses:
    """`staging` keeps the frames that the clauses mention on the server."""

    def __init__(self, server: Server, stored: ServerTable, staging: ExitStack) -> None:
        self._server, self._staging, self.stored = server, staging, stored
        self._types = {column.name: column.type for column in stored.columns}
        columns: list[sa.ColumnClause[Any]] = [sa.column(sa.quoted_name(name, True)) for name in self._types]
        self.table = sa.table(sa.quoted_name(stored.name, True), *columns, schema=sa.quoted_name(stored.schema, True))

    def column(self, name: str) -> Expression:
        if name not in self._types:
            raise Unavailable(f"The warehouse's table {self.stored} has no column {name!r}.")
        return self.table.c[name]

    def ordered(self, name: str) -> Expression:
        """Text sorts by code point, whatever the database's language."""
        column = self.column(name)
        return self._cast(column, TEXT).collate(self._server.bytewise_collation) if self._is_text(name) else column

    def maximum(self, name: str) -> Expression:
        greatest, column_type = sa.func.max(self.ordered(name)), self._types[name]
        return self._cast(greatest, column_type) if column_type else greatest

    def select(self, columns: Columns) -> sa.Select[Any]:
        values = (self._cast(self.column(name), column_type) for name, column_type in columns.items())
        return sa.select(*(value.label(f"c{position}") for position, value in enumerate(values)))

    def count(self) -> sa.Select[Any]:
        return sa.select(sa.func.count()).select_from(self.table)

    def stage(self, rows: pl.DataFrame) -> sa.FromClause:
        return self._staging.enter_context(self._server.staged(rows))

    def tests(self, where: Where) -> list[Expression]:
        return [self._test(condition) for condition in where]

    def among(self, keys: pl.DataFrame) -> Expression:
        staged = self.stage(keys)
        matches = self.matching(keys, staged, keys.columns)
        return sa.exists().select_from(staged).where(*matches).correlate(self.table)

    def matching(self, rows: pl.DataFrame, staged: sa.FromClause, on: Sequence[str]) -> list[Expression]:
        return [self._match(rows.get_column(name), staged.c[rows.get_column_index(name)]) for name in on]

    def assignable(self, values: pl.Series, staged: Expression, column: str) -> Expression:
        """A server converts text to another type only when told to."""
        if values.dtype == pl.Null:
            return sa.null()
        native = NativeType(self.stored.native_types[column])
        return sa.cast(staged, native) if values.dtype == pl.String else staged

    def _cast(self, value: Expression, column_type: ColumnType) -> Expression:
        """A cast to a length would cut the value."""
        return sa.cast(value, self._server.sql_type(TEXT if column_type.kind == "text" else column_type))

    def _is_text(self, name: str) -> bool:
        column_type = self._types[name]
        return column_type is not None and column_type.kind == "text"

    def _match(self, values: pl.Series, staged: Expression) -> Expression:
        stored = self.column(values.name)
        if values.null_count() == len(values):
            return sa.and_(stored.is_(None), staged.is_(None))
        stand_in = _value(values.alias("key").drop_nulls()[0]) if values.has_nulls() else None
        if values.dtype == pl.String and self._types[values.name] == UUID:
            staged = self._cast(staged, UUID)
        elif values.dtype == pl.String:
            stored = self._cast(stored, TEXT)
        if stand_in is None:
            return stored == staged
        equal = sa.func.coalesce(stored, stand_in) == sa.func.coalesce(staged, stand_in)  # this can be hashed
        return sa.and_(equal, stored.is_(None) == staged.is_(None))

    def _test(self, condition: Condition) -> Expression:
        column = self.column(condition.column)
        match condition.operator, condition.value:
            case "=", value:
                return column.is_(None) if value is None else column == _value(value)
            case "!=", value:
                return column.is_not(None) if value is None else column.is_distinct_from(_value(value))
            case "in", values:
                return self._listed(condition.column, list(cast(Collection[object], values)))
            case ordering, value:
                return cast(Expression, _ORDERINGS[ordering](self.ordered(condition.column), _value(value)))

    def _listed(self, name: str, values: list[object]) -> Expression:
        if len(values) <= _LONGEST_LIST:
            return sa.or_(sa.false(), *(self._test(Condition(name, "=", value)) for value in values))
        keys = pl.Series("key", values)
        present = self.among(keys.drop_nulls().alias(name).to_frame()) if keys.null_count() < len(keys) else sa.false()
        return sa.or_(present, self.column(name).is_(None)) if keys.has_nulls() else present


def _value(value: object) -> Expression:
    """Without a type, so that the server reads it as that of the column beside it."""
    return sa.type_coerce(value, sa.types.NullType())
