"""A DuckDB file as a source, through DuckDB's own client."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from datetime import datetime
from decimal import Decimal
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import duckdb

from metaflow_dagster.datasets.databases import arrow
from metaflow_dagster.datasets.databases.base import (
    ForeignKey,
    ReadRequest,
    ResultColumn,
    ResultSet,
    SourceTable,
    decimal_type,
)
from metaflow_dagster.datasets.databases.sql_parameters import ParameterBinder, SqlSyntax
from metaflow_dagster.errors import Unavailable
from metaflow_dagster.frames.reading import SourceColumn
from metaflow_dagster.metadata import column_types as types
from metaflow_dagster.metadata.specs import ConnectionSpec
from metaflow_dagster.metadata.sql import double_quoted

_HERE = "database_name = current_database() AND schema_name = $1"
_SCHEMAS = "SELECT schema_name FROM duckdb_schemas() WHERE database_name = current_database()"
_TABLES = f"""SELECT table_name, false FROM duckdb_tables() WHERE {_HERE}
    UNION ALL SELECT view_name, true FROM duckdb_views() WHERE {_HERE} AND NOT internal"""
_COLUMNS = f"""SELECT table_name, column_name, data_type, is_nullable FROM duckdb_columns()
    WHERE {_HERE} ORDER BY column_index"""
_KEYS = f"""SELECT table_name, constraint_column_names FROM duckdb_constraints()
    WHERE {_HERE} AND constraint_type = 'PRIMARY KEY'"""
_FOREIGN_KEYS = f"""SELECT table_name, constraint_column_names, referenced_table, referenced_column_names
    FROM duckdb_constraints() WHERE {_HERE} AND constraint_type = 'FOREIGN KEY'"""

_ZONED = "TIMESTAMP WITH TIME ZONE"
_AS_THEY_ARE = {
    **dict.fromkeys(("TINYINT", "SMALLINT", "INTEGER", "UTINYINT", "USMALLINT"), types.INT),
    **dict.fromkeys(("BIGINT", "UINTEGER"), types.BIGINT),
    **dict.fromkeys(("FLOAT", "DOUBLE"), types.DOUBLE),
    **dict.fromkeys(("TIMESTAMP", "TIMESTAMP_NS", _ZONED), types.TIMESTAMP),
    "UBIGINT": decimal_type(20, 0),
    "VARCHAR": types.TEXT,
    "BOOLEAN": types.BOOLEAN,
    "DATE": types.DATE,
    "BLOB": types.BINARY,
}
_COARSE = dict.fromkeys(("TIMESTAMP_S", "TIMESTAMP_MS"), types.TIMESTAMP)
_THROUGH_TEXT = {
    **dict.fromkeys(("TIME", "TIME_NS"), types.TIME),  # Arrow has no 24:00
    **dict.fromkeys(("HUGEINT", "UHUGEINT"), decimal_type(38, 0)),
    "UUID": types.UUID,
}
_DECIMAL = re.compile(r"DECIMAL\((\d+), ?(\d+)\)")
_NESTED = re.compile(r"(?:STRUCT|MAP)\(.*|.*\]", re.DOTALL)


class DuckSource:
    """The `SourceDatabase` for a DuckDB file, which it opens read-only."""

    default_schema = "main"

    def __init__(self, connection: ConnectionSpec) -> None:
        path = Path(unquote(connection.url.partition(":///")[2].partition("?")[0]))
        if not path.is_file():
            raise Unavailable(f"there is no file {path}. Correct the url in settings.toml.")
        options: dict[str, Any] = dict(connection.options)
        self._root = duckdb.connect(path, read_only=True, config=options)
        self._ask = cache(self._fetch)

    def schemas(self) -> Sequence[str]:
        return [name for (name,) in self._ask(_SCHEMAS)]

    def names(self, schema: str) -> Sequence[str]:
        return [name for name, _ in self._ask(_TABLES, schema)]

    def synonym(self, schema: str, name: str) -> None:
        return None

    def primary_keys(self, schema: str, names: Sequence[str]) -> Mapping[str, tuple[str, ...]]:
        return {table: tuple(columns) for table, columns in self._ask(_KEYS, schema)}

    def describe(self, schema: str) -> list[SourceTable]:
        columns: dict[str, list[SourceColumn]] = defaultdict(list)
        not_null: dict[str, tuple[str, ...]] = defaultdict(tuple)
        for table, name, type_name, nullable in self._ask(_COLUMNS, schema):
            not_null[table] += () if nullable else (name,)
            columns[table].append(SourceColumn(name, _field(name, type_name).type))
        foreign_keys: dict[str, list[ForeignKey]] = defaultdict(list)
        for table, own, parent, theirs in self._ask(_FOREIGN_KEYS, schema):
            foreign_keys[table].append(ForeignKey(tuple(own), schema, parent, tuple(theirs)))
        keys = self.primary_keys(schema, ())
        return [
            SourceTable(
                schema,
                name,
                tuple(columns[name]),
                keys.get(name, ()),
                tuple(foreign_keys[name]),
                is_view,
                not_null=not_null[name],
            )
            for name, is_view in self._ask(_TABLES, schema)
        ]

    @contextmanager
    def rows(self, request: ReadRequest) -> Iterator[ResultSet]:
        binder = ParameterBinder(SqlSyntax(), _literal, double_quoted)
        with self._root.cursor() as cursor:
            cursor.execute("SET enable_progress_bar = false")
            shape = cursor.sql(arrow.unfiltered(request, binder))
            declared = [(name, str(type_)) for name, type_ in zip(shape.columns, shape.types, strict=True)]
            fields = [_field(*column) for column in declared]
            sql = arrow.statement(request, binder, fields, [_selection(type_name) for _, type_name in declared])
            with closing(arrow.batches(cursor.sql(sql))) as batches:
                yield ResultSet([fields[n] for n in request.positions(fields)], batches)

    def close(self) -> None:
        self._root.close()

    def _fetch(self, sql: str, schema: str = "") -> list[Any]:
        with self._root.cursor() as cursor:
            return cursor.execute(sql.replace("$1", _literal(schema))).fetchall()


def _literal(value: object) -> str:
    """Writes a value as SQL. A relation with bound parameters would be computed whole, and not streamed."""
    if isinstance(value, bytes):
        return f"unhex('{value.hex()}')"
    if isinstance(value, int | Decimal):
        return f"({value})"
    quoted = str(duckdb.ConstantExpression(str(value)))
    if isinstance(value, datetime):
        return f"{quoted}::{'TIMESTAMPTZ' if value.tzinfo else 'TIMESTAMP'}"
    return quoted


def _field(name: str, type_name: str) -> ResultColumn:
    if size := _DECIMAL.fullmatch(type_name):
        return ResultColumn(name, decimal_type(int(size[1]), int(size[2])))
    known = _AS_THEY_ARE.get(type_name) or _COARSE.get(type_name) or _THROUGH_TEXT.get(type_name)
    return ResultColumn(name, known or types.TEXT, zoned=type_name == _ZONED)


def _selection(type_name: str) -> str:
    """Gives SQL that fetches a column, {}, without loss."""
    if type_name in _AS_THEY_ARE or _DECIMAL.fullmatch(type_name):
        return "{}"
    if type_name in _COARSE:
        return "{}::TIMESTAMP"
    return "to_json({})::VARCHAR" if _NESTED.fullmatch(type_name) else "{}::VARCHAR"
