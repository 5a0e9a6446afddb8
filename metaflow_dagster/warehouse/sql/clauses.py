"""Builds the clauses of a SQL statement on one stored table."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from typing import Any, cast

import polars as pl
import sqlalchemy as sa
from sqlalchemy.types import UserDefinedType

from metaflow_dagster.errors import Unavailable
from metaflow_dagster.warehouse.base import Columns, Condition, Where
from metaflow_dagster.warehouse.sql.server import Server, ServerTable

Expression = sa.ColumnElement[Any]

_LONGEST_LIST = 8
ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


class NativeType(UserDefinedType[Any]):
    """A SQLAlchemy type that is written as the given name, such as `nvarchar(max)`."""

    cache_ok = True

    def __init__(self, name: str) -> None:
        self.name = name

    def get_col_spec(self, **_: object) -> str:
        return self.name


def table_clause(stored: ServerTable) -> sa.TableClause:
    columns: list[sa.ColumnClause[Any]] = [sa.column(sa.quoted_name(each.name, True)) for each in stored.columns]
    return sa.table(sa.quoted_name(stored.name, True), *columns, schema=sa.quoted_name(stored.schema, True))


def untyped(value: object) -> Expression:
    """Binds a value without a type, so that the server reads it as that of the column or cast around it."""
    return sa.type_coerce(value, sa.types.NullType())


class Clauses(ABC):
    """Builds clauses on one table. A subclass for each kind of server says how it compares, sorts and converts.

    Frames that a clause joins are sent to the server, and stay there until `staging` is closed.
    """

    def __init__(self, server: Server, stored: ServerTable, staging: ExitStack) -> None:
        self._server, self._staging, self.stored = server, staging, stored
        self._types = {column.name: column.type for column in stored.columns}
        self.table = table_clause(stored)

    @abstractmethod
    def select(self, columns: Columns) -> sa.Select[Any]:
        """Selects the columns as c0, c1 and so on, for `Server.copy_out`."""

    @abstractmethod
    def order_by(self, name: str) -> list[Expression]:
        """Sorts by a column: text by code point, and NULL last."""

    @abstractmethod
    def maximum(self, name: str) -> Expression: ...

    @abstractmethod
    def assignable(self, values: pl.Series, staged: Expression, column: str) -> Expression:
        """Converts the staged values to a type that the column takes."""

    @abstractmethod
    def _match(self, values: pl.Series, staged: Expression) -> Expression:
        """Tests that the stored column of the same name equals the staged values, of which some are not NULL."""

    @abstractmethod
    def _compare(self, name: str, operator: str, value: object) -> Expression:
        """Compares a column with one value that is not NULL."""

    def column(self, name: str) -> Expression:
        if name not in self._types:
            raise Unavailable(f"The warehouse's table {self.stored} has no column {name!r}.")
        return self.table.c[name]

    def count(self) -> sa.Select[Any]:
        return sa.select(sa.func.count()).select_from(self.table)

    def stage(self, rows: pl.DataFrame) -> sa.FromClause:
        """Sends the rows to the server as a relation to join, with columns c0, c1 and so on."""
        return self._staging.enter_context(self._server.staged(rows))

    def conditions(self, where: Where) -> list[Expression]:
        return [self._condition(condition) for condition in where]

    def has_key_in(self, keys: pl.DataFrame) -> Expression:
        """Tests that the stored row matches a row of `keys`."""
        staged = self.stage(keys)
        matches = self.join_conditions(keys, staged, keys.columns)
        return sa.exists().select_from(staged).where(*matches).correlate(self.table)

    def join_conditions(self, rows: pl.DataFrame, staged: sa.FromClause, on: Sequence[str]) -> list[Expression]:
        """Gives the conditions that join the table to the staged rows `on` these columns. NULL matches NULL."""
        pairs = ((rows.get_column(name), staged.c[rows.get_column_index(name)]) for name in on)
        return [
            sa.and_(self.column(values.name).is_(None), value.is_(None))
            if values.null_count() == len(values)
            else self._match(values, value)
            for values, value in pairs
        ]

    def _is_text(self, name: str) -> bool:
        column_type = self._types[name]
        return column_type is not None and column_type.kind == "text"

    def _condition(self, condition: Condition) -> Expression:
        column = self.column(condition.column)
        match condition.operator, condition.value:
            case "=", None:
                return column.is_(None)
            case "!=", None:
                return column.is_not(None)
            case "in", values:
                return self._is_in(condition.column, list(cast(Collection[object], values)))
            case comparison, value:
                return self._compare(condition.column, comparison, value)

    def _is_in(self, name: str, values: list[object]) -> Expression:
        """Tests that a column has one of the values. A long list is staged and joined."""
        if len(values) <= _LONGEST_LIST:
            return sa.or_(sa.false(), *(self._condition(Condition(name, "=", value)) for value in values))
        keys = pl.Series("key", values)
        present = (
            self.has_key_in(keys.drop_nulls().alias(name).to_frame()) if keys.null_count() < len(keys) else sa.false()
        )
        return sa.or_(present, self.column(name).is_(None)) if keys.has_nulls() else present
