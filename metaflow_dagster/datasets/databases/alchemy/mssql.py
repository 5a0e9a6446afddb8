"""SQL Server and Azure SQL."""

from collections.abc import Mapping
from datetime import datetime
from typing import ClassVar

import sqlalchemy as sa
from sqlalchemy.dialects import mssql

from metaflow_dagster.datasets.databases.alchemy.flavour import Expression, Flavour, SqlType
from metaflow_dagster.datasets.databases.base import CONNECT_SECONDS, Field, decimal_type
from metaflow_dagster.datasets.databases.binding import Syntax
from metaflow_dagster.metadata import column_types as types
from metaflow_dagster.metadata.column_types import ColumnType

_ISO_WITH_A_SPACE: Expression = sa.literal_column("121")


class SqlServer(Flavour):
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
    syntax = Syntax(brackets=True)

    def field(self, name: str, sql_type: SqlType) -> Field:
        if isinstance(sql_type, mssql.DATETIMEOFFSET):
            return Field(name, types.TIMESTAMP, zoned=True)
        if isinstance(sql_type, sa.REAL):
            return Field(name, types.DOUBLE, single=True)
        return super().field(name, sql_type)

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

    def from_mark(self, column: Expression, sql_type: SqlType, mark: object) -> Expression:
        if isinstance(sql_type, mssql.TIMESTAMP):
            return super().from_mark(sa.cast(column, sa.BigInteger), sql_type, mark)
        if isinstance(sql_type, sa.DATETIME) and isinstance(mark, datetime):
            # A DATETIME shown as .007 is .00666..., and would lie before its own mark unless that is a DATETIME too.
            return sa.or_(column >= sa.cast(mark, sa.DATETIME), column.is_(None))
        return super().from_mark(column, sql_type, mark)

    def split_query(self, query: str) -> tuple[str, str]:
        """A subquery may hold no WITH, nor an ORDER BY without TOP or OFFSET."""
        words: dict[str, int] = {}
        depth = 0
        for piece in self.syntax.pieces(query):
            depth += {"(": 1, ")": -1}.get(piece[0], 0)
            if depth == 0 and piece["word"]:
                words.setdefault(piece[0].upper(), piece.start())
        start = words.get("SELECT", 0) if next(iter(words), "") == "WITH" else 0
        ordered = "ORDER" in words and not words.keys() & {"TOP", "OFFSET"}
        return query[:start], query[start:] + (" OFFSET 0 ROWS" if ordered else "")


def _without_space(text: Expression) -> Expression:
    for sign in "+-":
        text = sa.func.replace(text, sa.literal_column(f"' {sign}'"), sa.literal_column(f"'{sign}'"))
    return text
