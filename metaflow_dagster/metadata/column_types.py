"""The types that a column can have, and which of them holds every value of which."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal["text", "int", "bigint", "decimal", "double", "boolean", "date", "time", "timestamp", "binary", "uuid"]

MAX_PRECISION = 38
_INTEGER_DIGITS = {"int": 10, "bigint": 19}
_EXACT_DOUBLE_DIGITS = 15


@dataclass(frozen=True)
class ColumnType:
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
