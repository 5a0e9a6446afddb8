"""Maps column types to PostgreSQL's types, and back."""

from metaflow_dagster.metadata import column_types as types
from metaflow_dagster.metadata.column_types import MAX_PRECISION, ColumnType
from metaflow_dagster.warehouse.base import StoredColumn

_NATIVE = {
    "int": "int4",
    "bigint": "int8",
    "decimal": "numeric",
    "double": "float8",
    "boolean": "bool",
    "binary": "bytea",
}
_EXACT = {
    **dict.fromkeys(["text", "varchar", "bpchar", "json", "jsonb", "citext"], types.TEXT),
    **dict.fromkeys(["timestamp", "timestamptz"], types.TIMESTAMP),
    "int4": types.INT,
    "int8": types.BIGINT,
    "float8": types.DOUBLE,
    "bool": types.BOOLEAN,
    "date": types.DATE,
    "time": types.TIME,
    "bytea": types.BINARY,
    "uuid": types.UUID,
}
_NARROWER = {"int2": types.INT, "float4": types.DOUBLE, "enum": types.TEXT}
_MODIFIER_OFFSET = 4
_MICROSECOND_DIGITS = 6
_LONGEST_VARCHAR = 10_485_760


def native_name(column_type: ColumnType) -> str:
    """Gives the server's name for the type, without a length or precision."""
    return _NATIVE.get(column_type.kind, column_type.kind)


def sql_type(column_type: ColumnType) -> str:
    """Gives the type as a column definition writes it, such as `numeric(9,2)`."""
    if column_type.kind == "decimal":
        return f"numeric({column_type.precision},{column_type.scale})"
    if column_type.kind == "text" and column_type.length and column_type.length <= _LONGEST_VARCHAR:
        return f"varchar({column_type.length})"
    return native_name(column_type)


def stored_column(name: str, native: str, modifier: int) -> StoredColumn:
    """Describes a column of the catalog. `modifier` is its typmod: the length or precision, or -1 for none."""
    if native == "numeric":
        return StoredColumn(name, _decimal(modifier))
    if native in ("varchar", "bpchar") and modifier >= 0:
        return StoredColumn(name, ColumnType("text", modifier - _MODIFIER_OFFSET))
    if native in _NARROWER:
        return StoredColumn(name, _NARROWER[native], exact=False)
    rounds = native in ("timestamp", "timestamptz", "time") and 0 <= modifier < _MICROSECOND_DIGITS
    return StoredColumn(name, _EXACT.get(native), exact=not rounds)


def _decimal(modifier: int) -> ColumnType | None:
    precision, scale = divmod(modifier - _MODIFIER_OFFSET, 1 << 16)
    return ColumnType("decimal", precision=precision, scale=scale) if scale <= precision <= MAX_PRECISION else None
