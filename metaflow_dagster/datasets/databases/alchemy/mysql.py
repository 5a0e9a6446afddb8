"""MySQL and MariaDB."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import sqlalchemy as sa
from sqlalchemy.dialects import mysql

from metaflow_dagster.datasets.databases.alchemy.flavour import COLLATIONS, Expression, Flavour, SqlType
from metaflow_dagster.datasets.databases.base import CONNECT_SECONDS, ResultColumn, decimal_type, normalizing_steps
from metaflow_dagster.datasets.databases.sql_parameters import SqlSyntax
from metaflow_dagster.metadata import column_types as types
from metaflow_dagster.metadata.column_types import ColumnType

_UNSIGNED_BIGINT = decimal_type(20, 0)
# By the protocol's type codes. A result does not say whether an integer is unsigned, nor a string binary.
_TINY, _DECIMAL = 1, 246
_RESULT_TYPES: dict[int, type[SqlType]] = {
    **dict.fromkeys((_TINY, 2, 9, 13), sa.Integer),
    3: sa.BigInteger,
    4: mysql.FLOAT,
    5: sa.Double,
    7: mysql.TIMESTAMP,
    10: sa.Date,
    11: sa.Time,
    12: sa.DateTime,
    16: sa.LargeBinary,
    _DECIMAL: sa.Numeric,
}


class MySql(Flavour):
    """The flavour for MySQL and MariaDB, whose sessions it sets to UTC."""

    driver = "pymysql"
    defaults: ClassVar = {name: {"connect_timeout": CONNECT_SECONDS} for name in ("pymysql", "mysqldb")}
    by_name: ClassVar[Mapping[str, ColumnType]] = {
        **dict.fromkeys(("TINYBLOB", "MEDIUMBLOB", "LONGBLOB"), types.BINARY),
        **dict.fromkeys(("TINYTEXT", "MEDIUMTEXT", "LONGTEXT", "SET"), types.TEXT),
        "YEAR": types.INT,
    }
    system_schemas = "information_schema|performance_schema|mysql|sys"
    schemas_are_databases = True
    syntax = SqlSyntax(mysql=True)

    def engine(self, url: sa.URL, options: Mapping[str, object]) -> sa.Engine:
        engine = super().engine(url, options)
        sa.event.listen(engine, "connect", _use_utc)
        if engine.driver == "pymysql":
            sa.event.listen(engine, "do_connect", _connect_in_time)
        return engine

    def result_column(self, name: str, sql_type: SqlType) -> ResultColumn:
        match sql_type:
            case mysql.TINYINT(display_width=1) | mysql.BIT(length=1):
                return ResultColumn(name, types.BOOLEAN)
            case mysql.BIGINT(unsigned=True) | mysql.BIT():
                return ResultColumn(name, _UNSIGNED_BIGINT)
            case mysql.INTEGER(unsigned=True):
                return ResultColumn(name, types.BIGINT)
            case mysql.FLOAT():
                return ResultColumn(name, types.DOUBLE, single=True)
            case mysql.TIMESTAMP():
                return ResultColumn(name, types.TIMESTAMP, zoned=True)
        return super().result_column(name, sql_type)

    def normalizing(self, connection: sa.Connection, schema: str, name: str) -> dict[str, tuple[str, ...]]:
        """Goes by each column's collation. Only MariaDB's `nopad` and MySQL's `0900` ones count trailing spaces."""
        return {
            column: normalizing_steps("_nopad" not in collation and "_0900_" not in collation, "_ci" in collation)
            for column, collation in connection.execute(COLLATIONS, {"schema": schema, "name": name})
        }

    def selection(self, column: Expression, sql_type: SqlType) -> Expression:
        if isinstance(sql_type, mysql.BIT):
            return column.op("+")(sa.literal_column("0"))
        if isinstance(sql_type, mysql.FLOAT):  # sent as it is, a FLOAT is cut to six digits
            return column.op("+")(sa.literal_column("0e0"))
        return column

    def from_watermark(self, column: Expression, sql_type: SqlType, mark: object) -> Expression:
        """Also takes the rows with a zero date, which like NULL stands for an unknown one."""
        condition = super().from_watermark(column, sql_type, mark)
        return sa.or_(condition, column < "0001-01-01") if isinstance(sql_type, sa.Date | sa.DateTime) else condition

    def result_type(self, description: Sequence[Any]) -> SqlType:
        if description[1] == _TINY and description[3] == 1:
            return mysql.TINYINT(display_width=1)
        return _RESULT_TYPES.get(description[1], sa.types.NullType)()


def _connect_in_time(dialect: Any, _: object, arguments: Sequence[object], options: Mapping[str, object]) -> Any:
    """Connects with a read timeout that ends with the login. PyMySQL would wait for ever for a greeting."""
    connection = dialect.connect(*arguments, **{**options, "read_timeout": options["connect_timeout"]})
    connection._read_timeout = options.get("read_timeout")
    return connection


def _use_utc(connection: Any, _: object) -> None:
    """Sets the session's zone to UTC. The server writes a TIMESTAMP in that zone, without saying which it is."""
    cursor = connection.cursor()
    cursor.execute("SET time_zone = '+00:00'")
    cursor.close()
