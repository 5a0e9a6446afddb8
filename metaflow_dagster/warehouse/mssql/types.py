"""Maps column types to SQL Server's types, and back."""

from metaflow_dagster.metadata import column_types as types
from metaflow_dagster.metadata.column_types import ColumnType
from metaflow_dagster.warehouse.base import StoredColumn

LONGEST_NVARCHAR = 4000
# An index takes 1,700 bytes, and no column of length `max`. So this length, and no declared one, stands for "any".
KEY_LENGTH = 850

_TYPES_WITH_LENGTH = {"text": "nvarchar", "binary": "varbinary"}
_SQL_TYPES = {
    "double": "float",
    "boolean": "bit",
    "time": "time(6)",
    "timestamp": "datetime2(6)",
    "uuid": "uniqueidentifier",
}
_EXACT = {
    **dict.fromkeys(["datetime2", "datetimeoffset"], types.TIMESTAMP),
    "int": types.INT,
    "bigint": types.BIGINT,
    "float": types.DOUBLE,
    "bit": types.BOOLEAN,
    "date": types.DATE,
    "time": types.TIME,
    "uniqueidentifier": types.UUID,
}
_NARROWER = {
    **dict.fromkeys(["tinyint", "smallint"], types.INT),
    **dict.fromkeys(["datetime", "smalldatetime"], types.TIMESTAMP),
    **dict.fromkeys(["text", "ntext"], types.TEXT),
    "real": types.DOUBLE,
    "image": types.BINARY,
}
_MICROSECOND_DIGITS = 6


def sql_type(column_type: ColumnType, indexed: bool = False) -> str:
    """Gives the type as a column definition writes it, such as `nvarchar(40)`."""
    if column_type.kind not in _TYPES_WITH_LENGTH:
        return _SQL_TYPES.get(column_type.kind, str(column_type))
    length = column_type.length
    if not length or length > LONGEST_NVARCHAR:
        return f"{_TYPES_WITH_LENGTH[column_type.kind]}({KEY_LENGTH if indexed else 'max'})"
    return f"{_TYPES_WITH_LENGTH[column_type.kind]}({length + 1 if length == KEY_LENGTH else length})"


def stored_column(name: str, native: str, size: int, precision: int, scale: int) -> StoredColumn:
    """Describes a column of the catalog. `size` is in bytes, and -1 for `max`.

    Of the text types only nvarchar is exact: varchar loses letters, and char adds spaces.
    """
    if native in ("decimal", "numeric", "money", "smallmoney"):
        return StoredColumn(name, ColumnType("decimal", precision=precision, scale=scale), "money" not in native)
    if native.endswith(("char", "binary")):
        length = size // 2 if native.startswith("n") else size
        limit = None if size < 0 or length == KEY_LENGTH else length
        column_type = ColumnType("text" if native.endswith("char") else "binary", limit)
        return StoredColumn(name, column_type, exact=native in ("nvarchar", "varbinary"))
    if native in _NARROWER:
        return StoredColumn(name, _NARROWER[native], exact=False)
    rounds = native in ("datetime2", "datetimeoffset", "time") and scale < _MICROSECOND_DIGITS
    return StoredColumn(name, _EXACT.get(native), exact=not rounds)
