"""Teradata and SAP HANA, whose dialects are packages of their own, and the choice of a flavour for each database."""

from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from typing import Any, ClassVar

import sqlalchemy as sa

from metaflow_dagster.datasets.databases.alchemy.flavour import Expression, Flavour, SqlType, by_python_type
from metaflow_dagster.datasets.databases.base import CONNECT_SECONDS, ResultColumn
from metaflow_dagster.metadata import column_types as types

_BUILT_IN = {
    "sqlite": ("sqlite", "Sqlite"),
    "mysql": ("mysql", "MySql"),
    "mariadb": ("mysql", "MySql"),
    "mssql": ("mssql", "SqlServer"),
    "oracle": ("oracle", "Oracle"),
}
# By the type codes of HANA's protocol.
_HANA_RESULT_TYPES: dict[int, type[SqlType]] = {
    **dict.fromkeys((1, 2, 3, 4), sa.BigInteger),
    **dict.fromkeys((5, 47), sa.Numeric),
    6: sa.REAL,
    7: sa.Double,
    **dict.fromkeys((8, 9, 10, 11), sa.Text),
    **dict.fromkeys((12, 13), sa.LargeBinary),
    **dict.fromkeys((14, 63), sa.Date),
    **dict.fromkeys((15, 64), sa.Time),
    **dict.fromkeys((16, 61), sa.TIMESTAMP),
    62: sa.DateTime,
}


class Teradata(Flavour):
    """The flavour for Teradata, whose driver pads a CHAR with more spaces than it has characters."""

    defaults: ClassVar = {"teradatasql": {"logon_timeout": str(CONNECT_SECONDS)}}
    system_schemas = r"dbc|dbcmngr|all|default|public|crashdumps|sqlj|sys(admin|bar|jdbc|lib|spatial|temfe|u\w+)|td_\w+"
    plain_subqueries = True

    def result_column(self, name: str, sql_type: SqlType) -> ResultColumn:
        if type(sql_type).__name__ == "NUMBER" and (getattr(sql_type, "precision", None) or 0) <= 0:
            return ResultColumn(name, numeric=True)  # no size was declared
        return replace(super().result_column(name, sql_type), padded=isinstance(sql_type, sa.CHAR))

    def result_types(self, cursor: Any) -> list[SqlType]:
        def sql_type(name: str, description: Sequence[Any]) -> SqlType:
            if name.startswith("CHAR"):
                return sa.CHAR()
            return sa.types.NullType() if "ZONE" in name else by_python_type(description)

        return [sql_type(*column) for column in zip(cursor.columntypename, cursor.description, strict=True)]


class Hana(Flavour):
    """The flavour for SAP HANA, whose timestamps have seven decimals."""

    defaults: ClassVar = {"hdbcli": {"connectTimeout": CONNECT_SECONDS * 1000}}
    system_schemas = r"_?sys(_\w+)?|system"
    plain_subqueries = True

    def result_column(self, name: str, sql_type: SqlType) -> ResultColumn:
        if isinstance(sql_type, sa.DECIMAL) and sql_type.scale is None:
            return ResultColumn(name, numeric=True)  # though the catalog gives it a length, 34
        if isinstance(sql_type, sa.REAL):
            return ResultColumn(name, types.DOUBLE, single=True)
        return super().result_column(name, sql_type)

    def result_type(self, description: Sequence[Any]) -> SqlType:
        return _HANA_RESULT_TYPES.get(description[1], sa.types.NullType)()

    def selection(self, column: Expression, sql_type: SqlType) -> Expression:
        if type(sql_type).__name__ in ("TIMESTAMP", "LONGDATE"):  # the driver would drop the seventh digit
            return sa.func.to_varchar(column, sa.literal_column("'YYYY-MM-DD HH24:MI:SS.FF7'"))
        return column


def flavour_of(backend: str) -> Flavour:
    """Gives the flavour for a SQLAlchemy backend's name, or the general one."""
    if backend not in _BUILT_IN:
        return {"teradatasql": Teradata, "hana": Hana}.get(backend, Flavour)()
    module, name = _BUILT_IN[backend]  # importing a dialect takes as long as reading twenty small tables
    flavour: Flavour = getattr(import_module(f"{__package__}.{module}"), name)()
    return flavour
