"""Our types beside Data Factory's interim types."""

from collections.abc import Mapping
from contextlib import suppress

from metaflow_dagster.metadata import column_types as types
from metaflow_dagster.metadata.column_types import MAX_PRECISION, ColumnType
from metaflow_dagster.metadata.type_names import parse_type

SOME_DECIMAL = ColumnType("decimal")  # a Decimal whose precision the mapping does not give
_INTERIM = {
    "text": "String",
    "int": "Int32",
    "bigint": "Int64",
    "decimal": "Decimal",
    "double": "Double",
    "boolean": "Boolean",
    "timestamp": "DateTime",
    "date": "DateTime",
    "time": "TimeSpan",
    "binary": "Byte[]",
    "uuid": "Guid",
}
_OURS = {
    "string": types.TEXT,
    **dict.fromkeys(("byte", "sbyte", "int16", "uint16", "int32"), types.INT),
    **dict.fromkeys(("uint32", "int64"), types.BIGINT),
    "uint64": ColumnType("decimal", precision=20),
    "decimal": SOME_DECIMAL,
    **dict.fromkeys(("single", "double"), types.DOUBLE),
    "boolean": types.BOOLEAN,
    **dict.fromkeys(("datetime", "datetimeoffset"), types.TIMESTAMP),
    "date": types.DATE,
    "timespan": types.TIME,
    "byte[]": types.BINARY,
    "guid": types.UUID,
}


def to_interim(type_: ColumnType) -> dict[str, object]:
    """The properties that describe this type on one side of a mapping."""
    properties: dict[str, object] = {"type": _INTERIM[type_.kind]}
    if type_.kind in ("date", "time", "decimal"):
        properties["physicalType"] = type_.kind
    if type_.kind == "decimal":
        properties |= {"precision": type_.precision, "scale": type_.scale}
    return properties | ({"precision": type_.length} if type_.length else {})


def from_interim(side: Mapping[str, object]) -> ColumnType | None:
    """The type that one side of a mapping gives, if any. One that has no counterpart is a ValueError."""
    interim, physical = (str(side.get(name) or "") for name in ("type", "physicalType"))
    if not interim and not physical:
        return None
    base = _OURS.get(interim.casefold()) if interim else _physical(physical)
    if base is None:
        raise ValueError(f"the type '{interim or physical}' has no counterpart")
    if base == types.TIMESTAMP and physical == "date":  # Oracle's DATE, in capitals, has a time of day
        return types.DATE
    return _sized(base, side) or (_exact_decimal(physical) if base == SOME_DECIMAL else None) or base


def _physical(name: str) -> ColumnType | None:
    with suppress(ValueError):
        return parse_type(name)
    return SOME_DECIMAL if name.casefold() in ("decimal", "numeric", "number") else _OURS.get(name.casefold())


def _exact_decimal(physical: str) -> ColumnType | None:
    found = _physical(physical)
    return found if found and found.kind == "decimal" else None


def _sized(base: ColumnType, side: Mapping[str, object]) -> ColumnType | None:
    precision, scale = (str(side.get(name, 0)) for name in ("precision", "scale"))
    if not precision.isdecimal() or not int(precision):
        return None
    if base.kind in ("text", "binary"):
        return ColumnType(base.kind, length=int(precision))
    fits = base == SOME_DECIMAL and scale.isdecimal() and int(scale) <= int(precision) <= MAX_PRECISION
    return ColumnType("decimal", precision=int(precision), scale=int(scale)) if fits else None
