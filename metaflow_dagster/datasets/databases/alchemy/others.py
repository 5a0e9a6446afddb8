"""Teradata and SAP HANA, whose dialects are packages of their own, and the choice of a flavour."""

from importlib import import_module
from typing import ClassVar

import sqlalchemy as sa

from metaflow_dagster.datasets.databases.alchemy.flavour import Expression, Flavour, SqlType
from metaflow_dagster.datasets.databases.base import CONNECT_SECONDS, Field

_BUILT_IN = {
    "sqlite": ("sqlite", "Sqlite"),
    "mysql": ("mysql", "MySql"),
    "mariadb": ("mysql", "MySql"),
    "mssql": ("mssql", "SqlServer"),
    "oracle": ("oracle", "Oracle"),
}


class Teradata(Flavour):
    defaults: ClassVar = {"teradatasql": {"logon_timeout": str(CONNECT_SECONDS)}}
    system_schemas = r"dbc|dbcmngr|all|default|public|crashdumps|sqlj|sys(admin|bar|jdbc|lib|spatial|temfe|u\w+)|td_\w+"

    def field(self, name: str, sql_type: SqlType) -> Field:
        if type(sql_type).__name__ == "NUMBER" and (getattr(sql_type, "precision", None) or 0) <= 0:
            return Field(name, numeric=True)  # no size was declared
        return super().field(name, sql_type)


class Hana(Flavour):
    defaults: ClassVar = {"hdbcli": {"connectTimeout": CONNECT_SECONDS * 1000}}
    system_schemas = r"_?sys(_\w+)?|system"

    def selection(self, column: Expression, sql_type: SqlType) -> Expression:
        if type(sql_type).__name__ in ("TIMESTAMP", "LONGDATE"):  # the driver would drop the seventh digit
            return sa.func.to_varchar(column, sa.literal_column("'YYYY-MM-DD HH24:MI:SS.FF7'"))
        return column


def flavour_of(backend: str) -> Flavour:
    if backend not in _BUILT_IN:
        return {"teradatasql": Teradata, "hana": Hana}.get(backend, Flavour)()
    module, name = _BUILT_IN[backend]  # importing a dialect takes as long as reading twenty small tables
    flavour: Flavour = getattr(import_module(f"{__package__}.{module}"), name)()
    return flavour
