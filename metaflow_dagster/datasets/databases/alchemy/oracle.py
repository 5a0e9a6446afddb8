"""Oracle."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, ClassVar

import sqlalchemy as sa
from sqlalchemy.dialects import oracle

from metaflow_dagster.datasets.databases.alchemy.flavour import Expression, Flavour, SqlType
from metaflow_dagster.datasets.databases.base import CONNECT_SECONDS, Field, decimal_type
from metaflow_dagster.errors import Held
from metaflow_dagster.metadata import column_types as types
from metaflow_dagster.metadata.column_types import ColumnType

_TO_THE_NANOSECOND = "YYYY-MM-DD HH24:MI:SS.FF9"


class Oracle(Flavour):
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

    def field(self, name: str, sql_type: SqlType) -> Field:
        if isinstance(sql_type, oracle.FLOAT | sa.REAL | sa.DOUBLE_PRECISION):  # decimal numbers, despite their names
            return Field(name, numeric=True)
        if isinstance(sql_type, oracle.NUMBER):  # which SQLAlchemy counts among the integers
            precision = sql_type.precision or (None if sql_type.scale is None else 38)
            return Field(name, decimal_type(precision, sql_type.scale or 0) if precision else None, numeric=True)
        if isinstance(sql_type, oracle.BINARY_FLOAT):
            return Field(name, types.DOUBLE, single=True)
        return Field(name, types.TIMESTAMP, zoned=True) if _is_zoned(sql_type) else super().field(name, sql_type)

    def selection(self, column: Expression, sql_type: SqlType) -> Expression:
        """The driver would drop a timestamp's zone, and its digits past the sixth."""
        if _is_zoned(sql_type):
            return sa.func.to_char(sa.func.sys_extract_utc(column), sa.literal_column(f"'{_TO_THE_NANOSECOND}\"Z\"'"))
        if isinstance(sql_type, sa.TIMESTAMP):
            return sa.func.to_char(column, sa.literal_column(f"'{_TO_THE_NANOSECOND}'"))
        return column

    def from_mark(self, column: Expression, sql_type: SqlType, mark: object) -> Expression:
        if not isinstance(mark, datetime):
            return super().from_mark(column, sql_type, mark)
        # Bound as a datetime it would be a DATE, and lose its fraction.
        exact = sa.func.to_timestamp(
            mark.replace(tzinfo=None).isoformat(" ", "microseconds"), "YYYY-MM-DD HH24:MI:SS.FF"
        )
        return sa.or_((sa.func.sys_extract_utc(column) if _is_zoned(sql_type) else column) >= exact, column.is_(None))

    def result_type(self, description: Sequence[Any]) -> SqlType:
        name, driver_type = description[0], description[1].name
        if driver_type in ("DB_TYPE_TIMESTAMP_TZ", "DB_TYPE_TIMESTAMP_LTZ"):
            raise Held(f"the driver would drop the time zone of '{name}'. Select SYS_EXTRACT_UTC({name}) in its place.")
        return super().result_type(description)


def _is_zoned(sql_type: SqlType) -> bool:
    return isinstance(sql_type, sa.TIMESTAMP) and (sql_type.timezone or getattr(sql_type, "local_timezone", False))
