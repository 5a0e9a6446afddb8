"""PostgreSQL's catalog and types."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from psycopg.postgres import types as builtin

from metaflow_dagster.datasets.databases.base import (
    ForeignKey,
    ResultColumn,
    SourceTable,
    decimal_type,
    normalizing_steps,
)
from metaflow_dagster.frames.reading import SourceColumn
from metaflow_dagster.metadata import column_types as types
from metaflow_dagster.metadata.column_types import ColumnType

_IN_SCHEMA = """JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE n.nspname = %s AND c.relkind IN ('r', 'p', 'v', 'm', 'f') AND NOT c.relispartition"""
_NAMES_OF = """ARRAY(SELECT a.attname::text FROM unnest(k.{numbers}) WITH ORDINALITY AS part(number, place)
    JOIN pg_attribute a ON a.attrelid = k.{table} AND a.attnum = part.number ORDER BY part.place)"""
_KEY = _NAMES_OF.format(numbers="conkey", table="conrelid")
# The column that has a collation's ICU locale has another name in each version, so its whole row is searched.
_IGNORES_CASE = """t.typname = 'citext' OR EXISTS (SELECT FROM pg_collation o WHERE o.oid = a.attcollation
    AND NOT o.collisdeterministic AND to_jsonb(o)::text ~* 'ks-level[12]|colstrength=(primary|secondary)')"""

SCHEMAS = """SELECT nspname FROM pg_namespace
    WHERE nspname !~ '^pg_' AND nspname <> 'information_schema' AND has_schema_privilege(oid, 'USAGE')"""
TABLES = f"""SELECT c.relname, {_KEY}
    FROM pg_class c LEFT JOIN pg_constraint k ON k.conrelid = c.oid AND k.contype = 'p' {_IN_SCHEMA}"""
# Every role may see the locks. Only a write takes this one on a table.
OPEN_WRITES = """SELECT EXISTS (SELECT FROM pg_locks l JOIN pg_class c ON c.oid = l.relation AND c.relkind = 'r'
    JOIN pg_database d ON d.oid = l.database AND d.datname = current_database() WHERE l.mode = 'RowExclusiveLock')"""
# The columns, and the foreign keys. One that is declared on a partition counts for the whole table.
DETAILS = (
    f"""SELECT c.relname, c.relkind IN ('v', 'm'), a.attname, coalesce(nullif(t.typbasetype, 0), t.oid),
        greatest(a.atttypmod, t.typtypmod), {_IGNORES_CASE}, a.attnotnull
    FROM pg_class c JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
    JOIN pg_type t ON t.oid = a.atttypid {_IN_SCHEMA} ORDER BY a.attnum""",
    f"""SELECT c.relname, {_KEY}, pn.nspname, p.relname, {_NAMES_OF.format(numbers="confkey", table="confrelid")}
    FROM pg_class c JOIN pg_constraint k ON k.contype = 'f' AND k.conparentid = 0
        AND coalesce(pg_partition_root(k.conrelid), k.conrelid) = c.oid
    JOIN pg_class p ON p.oid = k.confrelid JOIN pg_namespace pn ON pn.oid = p.relnamespace
    {_IN_SCHEMA} ORDER BY k.conkey""",
)

_AS_THEY_ARE = {
    **dict.fromkeys(("int2", "int4"), types.INT),
    **dict.fromkeys(("float4", "float8"), types.DOUBLE),
    **dict.fromkeys(("timestamp", "timestamptz"), types.TIMESTAMP),
    **dict.fromkeys(("text", "varchar", "bpchar"), types.TEXT),
    "int8": types.BIGINT,
    "bool": types.BOOLEAN,
    "date": types.DATE,
    "bytea": types.BINARY,
}
_THROUGH_TEXT = {"time": types.TIME, "uuid": types.UUID, "oid": types.BIGINT}  # Arrow has no 24:00
_HEADER = 4  # added to the size in every type modifier


def result_column(name: str, oid: int, modifier: int) -> ResultColumn:
    """Describes a column from its type's OID and modifier, which holds its length, or its precision and scale."""
    type_name = type_name_of(oid)
    if type_name == "numeric" and modifier >= _HEADER:
        precision, scale = (modifier - _HEADER) >> 16, (((modifier - _HEADER) & 0x7FF) ^ 0x400) - 0x400
        return ResultColumn(name, decimal_type(precision, scale), numeric=True)
    if type_name in ("numeric", "money"):
        return ResultColumn(name, numeric=True)
    if type_name in ("varchar", "bpchar") and modifier > _HEADER:
        return ResultColumn(name, ColumnType("text", length=modifier - _HEADER))
    column_type = _AS_THEY_ARE.get(type_name) or _THROUGH_TEXT.get(type_name, types.TEXT)
    return ResultColumn(name, column_type, zoned=type_name == "timestamptz")


def selection(oid: int) -> str:
    """Gives SQL that fetches a column, {}, without loss."""
    type_name = type_name_of(oid)
    if type_name in _AS_THEY_ARE:
        return "{}"
    return {"money": "{}::numeric::text", "array": "to_json({})::text"}.get(type_name, "{}::text")


def type_name_of(oid: int) -> str:
    """Gives the name of a built-in type, "array" for an array of one, and "" for any other."""
    known = builtin.get(oid)
    return "" if known is None else known.name if known.oid == oid else "array"


def source_tables(
    schema: str, keys: Mapping[str, Sequence[str]], column_rows: Iterable[Any], foreign_key_rows: Iterable[Any]
) -> list[SourceTable]:
    """Puts the rows of the DETAILS queries together as tables."""
    columns: dict[tuple[str, bool], list[SourceColumn]] = defaultdict(list)
    steps: dict[str, dict[str, tuple[str, ...]]] = defaultdict(dict)
    not_null: dict[str, tuple[str, ...]] = defaultdict(tuple)
    for table, is_view, name, oid, modifier, ignores_case, required in column_rows:
        not_null[table] += (name,) if required else ()
        steps[table][name] = normalizing_steps(type_name_of(oid) == "bpchar", ignores_case)
        columns[table, is_view].append(SourceColumn(name, result_column(name, oid, modifier).type))
    foreign_keys: dict[str, list[ForeignKey]] = defaultdict(list)
    for table, own, parent_schema, parent, theirs in foreign_key_rows:
        foreign_keys[table].append(ForeignKey(tuple(own), parent_schema, parent, tuple(theirs)))
    return [
        SourceTable(
            schema,
            table,
            tuple(found),
            tuple(keys.get(table, ())),
            tuple(dict.fromkeys(foreign_keys[table])),
            is_view,
            steps[table],
            not_null[table],
        )
        for (table, is_view), found in columns.items()
    ]
