"""The column types, which type can hold which, and the parsing of type names such as `nvarchar(50)`."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Literal

from metaflow_dagster.errors import suggestion

Kind = Literal["text", "int", "bigint", "decimal", "double", "boolean", "date", "time", "timestamp", "binary", "uuid"]

MAX_PRECISION = 38
_INTEGER_DIGITS = {"int": 10, "bigint": 19}
_EXACT_DOUBLE_DIGITS = 15

_TYPE_SYNTAX = re.compile(r"([a-z][a-z0-9 ]*?) ?(?:\(([^()]*)\)( with(?:out)? time zone)?)?")


@dataclass(frozen=True)
class ColumnType:
    """A column's type, for any warehouse. `length` is for text and binary; `precision` and `scale` for decimal."""

    kind: Kind
    length: int | None = None
    precision: int = 0
    scale: int = 0

    def __str__(self) -> str:
        if self.kind == "decimal":
            return f"decimal({self.precision},{self.scale})"
        return self.kind if self.length is None else f"{self.kind}({self.length})"

    @property
    def whole_digits(self) -> int:
        """How many digits an exact number of this type can have before the decimal mark."""
        return _INTEGER_DIGITS.get(self.kind, self.precision - self.scale)

    def holds(self, other: "ColumnType") -> bool:
        """Whether every value of `other` converts to this type and back without loss."""
        match self.kind, other.kind:
            case ("text", "text") | ("binary", "binary"):
                return self.length is None or (other.length is not None and other.length <= self.length)
            case "text", _:
                return self.length is None and other.kind != "binary"
            case "decimal", "int" | "bigint" | "decimal":
                return self.whole_digits >= other.whole_digits and self.scale >= other.scale
            case "double", "decimal":
                return other.precision <= _EXACT_DOUBLE_DIGITS
            case ("bigint" | "double", "int") | ("timestamp", "date"):
                return True
        return self.kind == other.kind


TEXT = ColumnType("text")
INT = ColumnType("int")
BIGINT = ColumnType("bigint")
DOUBLE = ColumnType("double")
BOOLEAN = ColumnType("boolean")
DATE = ColumnType("date")
TIME = ColumnType("time")
TIMESTAMP = ColumnType("timestamp")
BINARY = ColumnType("binary")
UUID = ColumnType("uuid")


_SPELLINGS = {
    TEXT: "text, string, varchar, nvarchar, char, nchar, character, character varying, varchar2, nvarchar2, "
    "ntext, clob, nclob, tinytext, mediumtext, longtext",
    INT: "int, integer, smallint, tinyint, mediumint, int2, int4, int16, int32",
    BIGINT: "bigint, long, int8, int64",
    ColumnType("decimal"): "decimal, numeric, number, dec",
    ColumnType("decimal", precision=19, scale=4): "money",
    ColumnType("decimal", precision=10, scale=4): "smallmoney",
    DOUBLE: "double, double precision, float, real, float4, float8, float64",
    BOOLEAN: "boolean, bool, bit",
    DATE: "date",
    TIME: "time, time without time zone",
    TIMESTAMP: "timestamp, datetime, datetime2, smalldatetime, datetimeoffset, timestamptz, "
    "timestamp with time zone, timestamp without time zone",
    BINARY: "binary, varbinary, blob, bytea, bytes, image, raw",
    UUID: "uuid, uniqueidentifier, guid",
}
TYPE_NAMES = {name: type_ for type_, names in _SPELLINGS.items() for name in names.split(", ")}


def parse_type(text: str, custom_types: Iterable[str] = ()) -> ColumnType:
    """Parses a type name, or raises ValueError. `custom_types` are only used to suggest a spelling."""
    parsed = _TYPE_SYNTAX.fullmatch(" ".join(text.casefold().split()))
    if parsed and (name := parsed[1] + (parsed[3] or "")) in TYPE_NAMES:
        return _with_size(text, name, parsed[2])
    if text.count("(") > text.count(")"):
        raise ValueError(f"the type '{text}' lacks its ')'. Put a cell that holds a comma in double quotes.")
    nearest = suggestion(text.partition("(")[0], [*TYPE_NAMES, *custom_types])
    kinds = ", ".join(dict.fromkeys(type_.kind for type_ in _SPELLINGS))
    raise ValueError(f"unknown type '{text}'.{nearest or f' Use one of {kinds}.'}")


@cache
def _with_size(text: str, name: str, arguments: str | None) -> ColumnType:
    """Returns the type `name` with the size in its brackets applied. `text` is the cell, for messages."""
    base = TYPE_NAMES[name]
    sizes = _sizes(text, arguments)
    if base == ColumnType("decimal"):
        return _decimal(text, sizes)
    if not sizes:
        return base
    if base.kind in ("text", "binary") and len(sizes) == 1 and sizes[0] > 0:
        return ColumnType(base.kind, length=sizes[0])
    if base.kind in ("int", "bigint", "double", "time", "timestamp") and len(sizes) == 1:
        return base  # a display width or a count of fraction digits, which limits nothing here
    if (name, sizes) == ("bit", [1]):
        return base
    raise ValueError(f"the type '{text}' cannot have that size. Write '{name}' alone.")


def _sizes(text: str, arguments: str | None) -> list[int]:
    if arguments is None or arguments.strip() == "max":
        return []
    sizes = [size.strip().removesuffix(" char") for size in re.split("[,;]", arguments)]
    if not all(size.isdecimal() for size in sizes):
        raise ValueError(f"the size in '{text}' is not a whole number. Write it like text(50) or decimal(9,2).")
    return [int(size) for size in sizes]


def _decimal(text: str, sizes: list[int]) -> ColumnType:
    if len(sizes) not in (1, 2):
        raise ValueError(f"the type '{text}' needs its precision and scale, as in decimal(9,2).")
    precision, scale = (*sizes, 0)[:2]
    if not 1 <= precision <= MAX_PRECISION or scale > precision:
        raise ValueError(f"in '{text}' the precision must be 1 to {MAX_PRECISION}, and the scale no greater than it.")
    return ColumnType("decimal", precision=precision, scale=scale)
