"""Maps column types to DuckDB's types, and back."""

import re
from functools import lru_cache

from metaflow_dagster.metadata import column_types as types
from metaflow_dagster.metadata.column_types import MAX_PRECISION, ColumnType
from metaflow_dagster.warehouse.base import StoredColumn

_SQL_TYPES = {"text": "VARCHAR", "int": "INTEGER", "binary": "BLOB"}
_EXACT = {
    **dict.fromkeys(["VARCHAR", "JSON"], types.TEXT),
    **dict.fromkeys(["TIMESTAMP", "TIMESTAMP WITH TIME ZONE", "TIMESTAMP_NS"], types.TIMESTAMP),
    **dict.fromkeys(["TIME", "TIME_NS"], types.TIME),
    "INTEGER": types.INT,
    "BIGINT": types.BIGINT,
    "HUGEINT": ColumnType("decimal", precision=MAX_PRECISION),
    "DOUBLE": types.DOUBLE,
    "BOOLEAN": types.BOOLEAN,
    "DATE": types.DATE,
    "BLOB": types.BINARY,
    "UUID": types.UUID,
}
_NARROWER = {
    **dict.fromkeys(["TINYINT", "SMALLINT", "UTINYINT", "USMALLINT"], types.INT),
    **dict.fromkeys(["TIMESTAMP_S", "TIMESTAMP_MS"], types.TIMESTAMP),
    "UINTEGER": types.BIGINT,
    "UBIGINT": ColumnType("decimal", precision=20),
    "FLOAT": types.DOUBLE,
}
_DECIMAL = re.compile(r"DECIMAL\((\d+), ?(\d+)\)")
_ENUM = re.compile(r"ENUM\(.*\)", re.DOTALL)


def sql_type(column_type: ColumnType) -> str:
    return str(column_type) if column_type.kind == "decimal" else _SQL_TYPES.get(column_type.kind, column_type.kind)


@lru_cache(maxsize=1024)
def stored_column(name: str, duckdb_type: str) -> StoredColumn:
    if decimal := _DECIMAL.fullmatch(duckdb_type):
        return StoredColumn(name, ColumnType("decimal", precision=int(decimal[1]), scale=int(decimal[2])))
    if _ENUM.fullmatch(duckdb_type):
        return StoredColumn(name, types.TEXT, exact=False)
    if duckdb_type in _NARROWER:
        return StoredColumn(name, _NARROWER[duckdb_type], exact=False)
    return StoredColumn(name, _EXACT.get(duckdb_type))
