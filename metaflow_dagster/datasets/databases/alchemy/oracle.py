"""Oracle."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import Any, ClassVar

import sqlalchemy as sa
from sqlalchemy.dialects import oracle

from metaflow_dagster.datasets.databases.alchemy.flavour import Expression, Flavour, SqlType
from metaflow_dagster.datasets.databases.base import CONNECT_SECONDS, ResultColumn, TableName, decimal_type
from metaflow_dagster.metadata import column_types as types
from metaflow_dagster.metadata.column_types import ColumnType

_TO_THE_NANOSECOND = "YYYY-MM-DD HH24:MI:SS.FF9"
# The schema's own synonym comes before a public one, which serves only a name without a schema.
_SYNONYM = sa.text(
    """SELECT owner, synonym_name FROM all_synonyms WHERE owner IN (:owner, :fallback)
    AND synonym_name IN (:name, UPPER(:name)) ORDER BY CASE owner WHEN 'PUBLIC' THEN 1 ELSE 0 END, synonym_name DESC"""
)
_FLOAT_SCALE = -127  # how the driver describes a FLOAT, and a NUMBER of no size
_DECIMAL_FLOATS = (oracle.FLOAT, sa.REAL, sa.DOUBLE_PRECISION)  # decimal numbers, despite their names
_BIGINT_DIGITS = 18
_LONGEST_CHAR = 2000
_RESULT_TYPES: dict[str, SqlType] = {
    **dict.fromkeys(("CHAR", "NCHAR", "VARCHAR", "NVARCHAR", "CLOB", "NCLOB", "LONG", "LONG_NVARCHAR"), sa.Text()),
    **dict.fromkeys(("RAW", "LONG_RAW", "BLOB"), sa.LargeBinary()),
    "BINARY_FLOAT": oracle.BINARY_FLOAT(),
    "BINARY_DOUBLE": oracle.BINARY_DOUBLE(),
    "DATE": sa.DateTime(),
    "TIMESTAMP": oracle.TIMESTAMP(),
    "TIMESTAMP_TZ": oracle.TIMESTAMP(timezone=True),
    "TIMESTAMP_LTZ": oracle.TIMESTAMP(local_timezone=True),
}


class Oracle(Flavour):
    """The flavour for Oracle, whose driver must be kept from rounding numbers and timestamps."""

    driver = "oracledb"
    defaults: ClassVar = {"oracledb": {"tcp_connect_timeout": CONNECT_SECONDS}}
    by_name: ClassVar[Mapping[str, ColumnType]] = {
        "INTEGER": decimal_type(38, 0),
        "RAW": types.BINARY,
        "ROWID": types.TEXT,
    }
    system_schemas = (
        r"sys|system|sys(backup|dg|km|rac)|audsys|ctxsys|dbsfwuser|dbsnmp|dv(f|sys)|gsm\w+|lbacsys|md(data|sys)"
        r"|ojvmsys|olapsys|ord(data|sys|plugins)|outln|wmsys|xdb|xs\$null|appqossys|anonymous"
    )

    def engine(self, url: sa.URL, options: Mapping[str, object]) -> sa.Engine:
        engine = super().engine(url, options)
        handler = partial(text_as_char, engine.dialect.loaded_dbapi.DB_TYPE_CHAR)
        sa.event.listen(engine, "connect", lambda connection, _: setattr(connection, "inputtypehandler", handler))
        return engine

    def synonym(self, connection: sa.Connection, schema: str, name: str) -> TableName | None:
        dialect = connection.dialect
        owner = dialect.denormalize_name(schema or dialect.default_schema_name or "")
        found = connection.execute(_SYNONYM, {"owner": owner, "fallback": owner if schema else "PUBLIC", "name": name})
        for owner, synonym in found.fetchall():
            return TableName(
                "" if owner == "PUBLIC" else dialect.normalize_name(owner), dialect.normalize_name(synonym)
            )
        return None

    def result_column(self, name: str, sql_type: SqlType) -> ResultColumn:
        if isinstance(sql_type, _DECIMAL_FLOATS):
            return ResultColumn(name, numeric=True)
        if isinstance(sql_type, oracle.NUMBER):  # which SQLAlchemy counts among the integers
            precision = sql_type.precision or (None if sql_type.scale is None else 38)
            return ResultColumn(name, decimal_type(precision, sql_type.scale or 0) if precision else None, numeric=True)
        if isinstance(sql_type, oracle.BINARY_FLOAT):
            return ResultColumn(name, types.DOUBLE, single=True)
        return (
            ResultColumn(name, types.TIMESTAMP, zoned=True)
            if _is_zoned(sql_type)
            else super().result_column(name, sql_type)
        )

    def selection(self, column: Expression, sql_type: SqlType) -> Expression:
        """Selects timestamps as text and floats as NUMBER, so that nothing is lost.

        The driver would drop a timestamp's zone, and its digits past the sixth. The dialect fetches a FLOAT or a
        NUMBER(p,-s) through a double, but a NUMBER of no size by its digits.
        """
        if isinstance(sql_type, _DECIMAL_FLOATS) or (isinstance(sql_type, oracle.NUMBER) and (sql_type.scale or 0) < 0):
            return sa.cast(column, _AnyNumber())
        if _is_zoned(sql_type):
            return sa.func.to_char(sa.func.sys_extract_utc(column), sa.literal_column(f"'{_TO_THE_NANOSECOND}\"Z\"'"))
        if isinstance(sql_type, sa.TIMESTAMP):
            return sa.func.to_char(column, sa.literal_column(f"'{_TO_THE_NANOSECOND}'"))
        return column

    def from_watermark(self, column: Expression, sql_type: SqlType, mark: object) -> Expression:
        if not isinstance(mark, datetime):
            return super().from_watermark(column, sql_type, mark)
        # Bound as a datetime it would be a DATE, and lose its fraction.
        exact = sa.func.to_timestamp(
            mark.replace(tzinfo=None).isoformat(" ", "microseconds"), "YYYY-MM-DD HH24:MI:SS.FF"
        )
        return sa.or_((sa.func.sys_extract_utc(column) if _is_zoned(sql_type) else column) >= exact, column.is_(None))

    def result_type(self, description: Sequence[Any]) -> SqlType:
        kind, precision, scale = description[1].name.removeprefix("DB_TYPE_"), description[4], description[5]
        if kind != "NUMBER" or not precision:
            return _RESULT_TYPES.get(kind, sa.types.NullType())
        if scale == _FLOAT_SCALE:
            return sa.DOUBLE_PRECISION()
        if scale == 0 and precision <= _BIGINT_DIGITS:
            return sa.BigInteger()
        return oracle.NUMBER(precision, scale)  # type: ignore[no-untyped-call]


class _AnyNumber(sa.types.UserDefinedType[Any]):
    """NUMBER in a cast. The dialect's own class would bring its own way of fetching."""

    cache_ok = True

    def get_col_spec(self, **_: object) -> str:
        return "NUMBER"


def text_as_char(char: object, cursor: Any, value: object, count: int) -> Any:
    """Binds text as a CHAR, which compares as a literal does. As a VARCHAR2, 'AB' would not equal a padded 'AB '."""
    size = len(value.encode()) if isinstance(value, str) else 0
    return cursor.var(char, size, count) if 0 < size <= _LONGEST_CHAR else None


def _is_zoned(sql_type: SqlType) -> bool:
    return isinstance(sql_type, sa.TIMESTAMP) and (sql_type.timezone or getattr(sql_type, "local_timezone", False))
