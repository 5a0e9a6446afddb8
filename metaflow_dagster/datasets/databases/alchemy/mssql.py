"""SQL Server and Azure SQL."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from typing import Any, ClassVar

import polars as pl
import sqlalchemy as sa
from sqlalchemy.dialects import mssql
from sqlalchemy.dialects.mssql.base import MSDialect

from metaflow_dagster.datasets.databases.alchemy.flavour import (
    BATCH_CELLS,
    COLLATIONS,
    Columns,
    Expression,
    Flavour,
    SqlType,
    by_python_type,
)
from metaflow_dagster.datasets.databases.base import (
    CONNECT_SECONDS,
    ResultColumn,
    TableName,
    decimal_type,
    normalizing_steps,
)
from metaflow_dagster.datasets.databases.sql_parameters import SqlSyntax
from metaflow_dagster.metadata import column_types as types
from metaflow_dagster.metadata.column_types import ColumnType

_SYNONYM = sa.text(
    """SELECT SCHEMA_NAME(schema_id), name FROM sys.synonyms
    WHERE SCHEMA_NAME(schema_id) = COALESCE(NULLIF(:schema, ''), SCHEMA_NAME()) AND UPPER(name) = UPPER(:name)"""
)
_AS_IT_IS = {"no_parameters": True}
_REAL_BITS = 24
_ISO_WITH_A_SPACE: Expression = sa.literal_column("121")


class SqlServer(Flavour):
    """The flavour for SQL Server, in which a rowversion is a bigint and can serve as a watermark."""

    driver = "mssqlpython"
    defaults: ClassVar = {
        "mssqlpython": {"timeout": CONNECT_SECONDS},
        "pyodbc": {"timeout": CONNECT_SECONDS},
        "pymssql": {"login_timeout": CONNECT_SECONDS},
    }
    by_name: ClassVar[Mapping[str, ColumnType]] = {
        **dict.fromkeys(("TIMESTAMP", "ROWVERSION"), types.BIGINT),  # a counter, and so a good watermark
        "MONEY": decimal_type(19, 4),
        "SMALLMONEY": decimal_type(10, 4),
    }
    system_schemas = r"information_schema|sys|guest|db_(owner|\w+admin|backupoperator|(deny)?data(reader|writer))"
    syntax = SqlSyntax(brackets=True)
    plain_subqueries = True

    def login_remedy(self, failure: str) -> str | None:
        if "certificate" not in failure.lower():
            return None
        return (
            "This machine does not trust the server's certificate. Install it here, or add TrustServerCertificate=yes "
            "to the url in settings.toml, as in mssql://user:password@host/name?TrustServerCertificate=yes, "
            "which encrypts without checking whose server it is."
        )

    def synonym(self, connection: sa.Connection, schema: str, name: str) -> TableName | None:
        found = connection.execute(_SYNONYM, {"schema": schema, "name": name}).first()
        return TableName(*found) if found else None

    def normalizing(self, connection: sa.Connection, schema: str, name: str) -> dict[str, tuple[str, ...]]:
        """Goes by each column's collation for case. Trailing spaces are ignored under every collation."""
        collations = connection.execute(COLLATIONS, {"schema": schema, "name": name})
        return {column: normalizing_steps(True, "ci" in collation.split("_")) for column, collation in collations}

    def result_column(self, name: str, sql_type: SqlType) -> ResultColumn:
        if isinstance(sql_type, mssql.DATETIMEOFFSET):
            return ResultColumn(name, types.TIMESTAMP, zoned=True)
        if isinstance(sql_type, sa.REAL):
            return ResultColumn(name, types.DOUBLE, single=True)
        return super().result_column(name, sql_type)

    def selection(self, column: Expression, sql_type: SqlType) -> Expression:
        if isinstance(sql_type, mssql.TIMESTAMP):
            return sa.cast(column, sa.BigInteger)
        if isinstance(sql_type, mssql.DATETIME2 | mssql.DATETIMEOFFSET | mssql.TIME):
            # A driver would drop the seventh digit in silence. An offset comes after a space, which ISO 8601 lacks.
            text = sa.func.convert(sa.literal_column("VARCHAR(40)"), column, _ISO_WITH_A_SPACE)
            return _without_space(text) if isinstance(sql_type, mssql.DATETIMEOFFSET) else text
        if isinstance(sql_type, mssql.SQL_VARIANT):
            return sa.cast(column, sa.NVARCHAR(4000))
        return column

    def from_watermark(self, column: Expression, sql_type: SqlType, mark: object) -> Expression:
        if isinstance(sql_type, mssql.TIMESTAMP):
            # As binary, so that an index on the column serves.
            version = mark if isinstance(mark, bytes) else max(int(Decimal(str(mark))), 0).to_bytes(8, "big")
            return sa.or_(column >= sa.cast(sa.literal(version), sa.BINARY(8)), column.is_(None))
        if isinstance(sql_type, sa.DATETIME) and isinstance(mark, datetime):
            # A DATETIME shown as .007 is .00666..., and would lie before its own mark unless that is a DATETIME too.
            return sa.or_(column >= sa.cast(mark, sa.DATETIME), column.is_(None))
        return super().from_watermark(column, sql_type, mark)

    def uncommitted_from(self, connection: sa.Connection, sql_type: SqlType, query: sa.ClauseElement) -> int | None:
        """Asks for the lowest active rowversion, of the database that the column comes from.

        A rowversion is given out when a row is written, not when it commits.
        """
        if not isinstance(sql_type, mssql.TIMESTAMP):
            return None
        sql = "SELECT CAST(MIN_ACTIVE_ROWVERSION() AS BIGINT)"
        with suppress(sa.exc.DBAPIError):  # where the server cannot trace the column, it is taken to be from here
            origin = _describe(connection, query, browse=True)[0]
            if origin["source_database"] and not origin["source_server"]:
                sql = f"EXEC [{origin['source_database'].replace(']', ']]')}].sys.sp_executesql {_unicode(sql)}"
        return int(connection.exec_driver_sql(sql, execution_options=_AS_IT_IS).scalar_one())

    def query_types(self, connection: sa.Connection, query: sa.ClauseElement) -> Columns:
        return [(row["name"] or "", _described_type(row)) for row in _describe(connection, query)]

    def result_type(self, description: Sequence[Any]) -> SqlType:
        return sa.REAL() if description[1] is float and description[4] <= _REAL_BITS else by_python_type(description)

    def batches(self, result: sa.CursorResult[Any], columns: Columns) -> Iterator[Sequence[pl.Series]]:
        """Fetches Arrow, where the driver has that and it holds every column's type."""
        cursor: Any = result.cursor
        unusual = any(isinstance(sql_type, sa.types.NullType | mssql.XML) for _, sql_type in columns)
        if unusual or result.dialect.driver != "mssqlpython":
            yield from super().batches(result, columns)
            return
        uuids = [isinstance(sql_type, sa.Uuid) for _, sql_type in columns]  # which come in capitals
        while (batch := cursor.arrow_batch(BATCH_CELLS // len(columns))).num_rows:
            series = map(pl.Series, batch.columns)
            yield [each.str.to_lowercase() if uuid else each for each, uuid in zip(series, uuids, strict=True)]


def _describe(connection: sa.Connection, query: sa.ClauseElement, browse: bool = False) -> Sequence[sa.RowMapping]:
    """Has the server describe each of a query's columns. With `browse` it also says where each comes from."""
    compiled = query.compile(dialect=MSDialect(paramstyle="named"))  # type: ignore[no-untyped-call]
    sql, values = str(compiled), compiled.params or {}
    for name in values:
        sql = sql.replace(f" :{name} ", f" @{name} ")
    parameters = ", ".join(f"@{name} {_parameter_type(value)}" for name, value in values.items())
    call = (
        f"EXEC sp_describe_first_result_set {_unicode(sql)}, {_unicode(parameters) if values else 'NULL'}, {browse:d}"
    )
    return connection.exec_driver_sql(call, execution_options=_AS_IT_IS).mappings().all()


def _unicode(text: str) -> str:
    """Writes an NVARCHAR literal. The system procedures refuse the VARCHAR as which a driver may bind plain text."""
    return "N'" + text.replace("'", "''") + "'"


def _parameter_type(value: object) -> str:
    if isinstance(value, int):
        return "int" if abs(value) < 2**31 else "bigint"
    if isinstance(value, Decimal):
        whole, _, fraction = f"{abs(value):f}".partition(".")
        return f"decimal({len(whole) + len(fraction)},{len(fraction)})"
    return "nvarchar(4000)" if len(str(value)) <= 4000 else "nvarchar(max)"


def _described_type(row: sa.RowMapping) -> SqlType:
    """Gives a described column's type. Text has no length and integers are bigint, as an edit easily changes those."""
    name = (row["system_type_name"] or "").partition("(")[0]
    if name in ("decimal", "numeric"):
        return sa.Numeric(row["precision"], row["scale"])
    if name in ("tinyint", "smallint", "int"):
        return sa.BigInteger()
    known: Mapping[str, Any] = MSDialect.ischema_names
    sql_type: SqlType = known.get(name, sa.types.NullType)()
    return sql_type


def _without_space(text: Expression) -> Expression:
    for sign in "+-":
        text = sa.func.replace(text, sa.literal_column(f"' {sign}'"), sa.literal_column(f"'{sign}'"))
    return text
