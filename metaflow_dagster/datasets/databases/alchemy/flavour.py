"""How to connect to a database and read its types exactly. Each subclass holds what one database does otherwise."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any, ClassVar

import polars as pl
import sqlalchemy as sa
from sqlalchemy.types import TypeEngine

from metaflow_dagster.datasets.databases.alchemy.clauses import QueryParts, split_clauses
from metaflow_dagster.datasets.databases.alchemy.values import as_series
from metaflow_dagster.datasets.databases.base import ResultColumn, TableName, decimal_type
from metaflow_dagster.datasets.databases.sql_parameters import SqlSyntax
from metaflow_dagster.metadata import column_types as types
from metaflow_dagster.metadata.column_types import ColumnType

Expression = sa.ColumnElement[Any]
SqlType = TypeEngine[Any]
Columns = Sequence[tuple[str, SqlType]]

_GENERIC: tuple[tuple[type[SqlType], ColumnType], ...] = (
    (sa.Boolean, types.BOOLEAN),
    (sa.BigInteger, types.BIGINT),
    (sa.Integer, types.INT),
    (sa.Float, types.DOUBLE),
    (sa.DateTime, types.TIMESTAMP),
    (sa.Date, types.DATE),
    (sa.Time, types.TIME),
    (sa.Uuid, types.UUID),
    (sa.LargeBinary, types.BINARY),
    (sa.BINARY, types.BINARY),
    (sa.VARBINARY, types.BINARY),
    (sa.Enum, types.TEXT),
    (sa.Text, types.TEXT),
    (sa.JSON, types.TEXT),
)
# For the drivers that describe a result's column by the Python type of its values.
_BY_PYTHON_TYPE: dict[object, type[SqlType]] = {
    str: sa.Text,
    bool: sa.Boolean,
    int: sa.BigInteger,
    float: sa.Double,
    Decimal: sa.Numeric,
    bytes: sa.LargeBinary,
    date: sa.Date,
    time: sa.Time,
    datetime: sa.DateTime,
}
BATCH_CELLS = 200_000
COLLATIONS = sa.text(  # in upper case, for a SQL Server whose names are case-sensitive
    "SELECT COLUMN_NAME, LOWER(COLLATION_NAME) FROM INFORMATION_SCHEMA.COLUMNS "
    "WHERE TABLE_SCHEMA = :schema AND TABLE_NAME = :name AND COLLATION_NAME IS NOT NULL"
)


class Flavour:
    """How to read any database that has a SQLAlchemy dialect. A subclass overrides what one does differently."""

    driver: ClassVar[str | None] = None  # for a URL that names none
    defaults: ClassVar[Mapping[str, Mapping[str, object]]] = {}  # by driver, its arguments for connecting
    by_name: ClassVar[Mapping[str, ColumnType]] = {}  # by the name of the dialect's type class
    system_schemas: ClassVar[str] = "information_schema"  # a regular expression
    schemas_are_databases: ClassVar[bool] = False  # then a URL that names one is about that one alone
    syntax: ClassVar[SqlSyntax] = SqlSyntax()
    plain_subqueries: ClassVar[bool] = False  # a subquery may not hold every clause that a query may

    def engine(self, url: sa.URL, options: Mapping[str, object]) -> sa.Engine:
        if self.driver and "+" not in url.drivername:
            url = url.set(drivername=f"{url.drivername}+{self.driver}")
        defaults = self.defaults.get(url.get_driver_name(), {})
        arguments = {name: value for name, value in defaults.items() if name not in url.query} | dict(options)
        return sa.create_engine(
            url, connect_args=arguments, poolclass=sa.QueuePool, pool_pre_ping=True, max_overflow=-1
        )

    def login_remedy(self, failure: str) -> str | None:
        """Says what to do about a failure to connect, where the driver's message does not."""
        return None

    def synonym(self, connection: sa.Connection, schema: str, name: str) -> TableName | None:
        """Finds the synonym of that name, if there is one. `schema` is empty for the default."""
        return None

    def result_column(self, name: str, sql_type: SqlType) -> ResultColumn:
        """Describes a column from its SQLAlchemy type."""
        if known := self.by_name.get(type(sql_type).__name__):
            return ResultColumn(name, known)
        if generic := next((ours for theirs, ours in _GENERIC if isinstance(sql_type, theirs)), None):
            zoned = bool(getattr(sql_type, "timezone", False))
            return (
                ResultColumn(name, types.TEXT)
                if zoned and generic == types.TIME
                else ResultColumn(name, generic, zoned)
            )
        if isinstance(sql_type, sa.Numeric):
            size = decimal_type(sql_type.precision, sql_type.scale or 0) if sql_type.precision else None
            return ResultColumn(name, size, numeric=True)
        if isinstance(sql_type, sa.String):
            return ResultColumn(name, ColumnType("text", length=sql_type.length or None))
        return ResultColumn(name)

    def selection(self, column: Expression, sql_type: SqlType) -> Expression:
        """Gives what to select so that the driver loses nothing of the column."""
        return column

    def from_watermark(self, column: Expression, sql_type: SqlType, mark: object) -> Expression:
        """Gives the condition for the rows at or past a watermark, and those where it is NULL."""
        return sa.or_(column >= sa.literal(mark), column.is_(None))

    def uncommitted_from(self, connection: sa.Connection, sql_type: SqlType, query: sa.ClauseElement) -> int | None:
        """Gives the lowest value that an open transaction may yet commit in the column that `query` selects."""
        return None

    def bound(self, value: object) -> object:
        """Gives a parameter's value in a form that the driver takes."""
        return value

    def normalizing(self, connection: sa.Connection, schema: str, name: str) -> dict[str, tuple[str, ...]]:
        """Gives `SourceTable.normalize` for a table. In standard SQL, `char(n)` ignores trailing spaces."""
        columns = self.table_types(connection, schema, name)
        return {column: ("trim",) for column, sql_type in columns if isinstance(sql_type, sa.CHAR | sa.NCHAR)}

    def not_null(self, connection: sa.Connection, schema: str, name: str) -> tuple[str, ...]:
        columns = sa.inspect(connection).get_columns(name, schema)
        return tuple(str(column["name"]) for column in columns if not column["nullable"])

    def table_types(self, connection: sa.Connection, schema: str, name: str) -> list[tuple[str, SqlType]]:
        return [(column["name"], column["type"]) for column in sa.inspect(connection).get_columns(name, schema)]

    def query_types(self, connection: sa.Connection, query: sa.ClauseElement) -> Columns | None:
        """Gives the names and declared types of a query's columns, if the database tells them without running it."""
        return None

    def result_types(self, cursor: Any) -> list[SqlType]:
        """Gives the types of a result's columns, as far as the driver's cursor tells them."""
        return [self.result_type(description) for description in cursor.description]

    def result_type(self, description: Sequence[Any]) -> SqlType:
        """Gives the type of a result's column, from its entry in the cursor's description."""
        return sa.types.NullType()

    def split_query(self, query: str) -> QueryParts:
        return split_clauses(query, self.syntax) if self.plain_subqueries else QueryParts("", query, "")

    def batches(self, result: sa.CursorResult[Any], columns: Columns) -> Iterator[Sequence[pl.Series]]:
        """Yields the result's rows, with one series for each column."""
        fields = [self.result_column(*column) for column in columns]
        for rows in result.partitions(BATCH_CELLS // len(fields)):
            yield [as_series(values, field) for values, field in zip(zip(*rows, strict=True), fields, strict=True)]


def by_python_type(description: Sequence[Any]) -> SqlType:
    return _BY_PYTHON_TYPE.get(description[1], sa.types.NullType)()
