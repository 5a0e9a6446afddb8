"""Converts types, date formats and JSON paths between Data Factory's spelling and ours.

Data Factory calls its own types "interim types", and uses .NET's date formats. What has no counterpart raises
ValueError.
"""

import re
from collections.abc import Mapping
from contextlib import suppress

from metaflow_dagster.metadata import column_types as types
from metaflow_dagster.metadata.column_types import MAX_PRECISION, ColumnType, parse_type

UNSIZED_DECIMAL = ColumnType("decimal")  # a Decimal whose precision the mapping does not give
_TO_INTERIM = {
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
_FROM_INTERIM = {
    "string": types.TEXT,
    **dict.fromkeys(("byte", "sbyte", "int16", "uint16", "int32"), types.INT),
    **dict.fromkeys(("uint32", "int64"), types.BIGINT),
    "uint64": ColumnType("decimal", precision=20),
    "decimal": UNSIZED_DECIMAL,
    **dict.fromkeys(("single", "double"), types.DOUBLE),
    "boolean": types.BOOLEAN,
    **dict.fromkeys(("datetime", "datetimeoffset"), types.TIMESTAMP),
    "date": types.DATE,
    "timespan": types.TIME,
    "byte[]": types.BINARY,
    "guid": types.UUID,
}

_TO_DOTNET = {
    **{"%Y": "yyyy", "%y": "yy", "%m": "MM", "%-m": "M", "%b": "MMM", "%B": "MMMM"},
    **{"%d": "dd", "%-d": "d", "%a": "ddd", "%A": "dddd", "%p": "tt", "%:z": "zzz", "%z": "K"},
    **{"%H": "HH", "%-H": "H", "%I": "hh", "%-I": "h", "%M": "mm", "%-M": "m", "%S": "ss", "%-S": "s"},
    **{"%.f": ".FFFFFFF", "%.3f": ".fff", "%.6f": ".ffffff"},
}
_TO_STRFTIME = {dotnet: directive for directive, dotnet in _TO_DOTNET.items()}
_DOTNET_PIECE = re.compile(r"""\.[fF]+|([A-Za-z])\1*|'[^']*'|"[^"]*"|\\.|.""", re.DOTALL)
_STRFTIME_PIECE = re.compile(r"\.%f|%[-:.]?[0-9]?.|[A-Za-z]+|.", re.DOTALL)
_SPECIFIERS = "dfFghHKmMstyz"

_PATH_STEP = re.compile(r"""\['((?:\\.|[^'\\])*)'\]|\["((?:\\.|[^"\\])*)"\]|\.([^.\[\]*]+)""")


def to_interim(type_: ColumnType) -> dict[str, object]:
    """Returns the properties that describe this type on one side of a mapping."""
    properties: dict[str, object] = {"type": _TO_INTERIM[type_.kind]}
    if type_.kind in ("date", "time", "decimal"):
        properties["physicalType"] = type_.kind
    if type_.kind == "decimal":
        properties |= {"precision": type_.precision, "scale": type_.scale}
    return properties | ({"precision": type_.length} if type_.length else {})


def from_interim(side: Mapping[str, object]) -> ColumnType | None:
    """Returns the type that one side of a mapping gives, if any."""
    interim, physical = (str(side.get(name) or "") for name in ("type", "physicalType"))
    if not interim and not physical:
        return None
    base = _FROM_INTERIM.get(interim.casefold()) if interim else _physical(physical)
    if base is None:
        raise ValueError(f"the type '{interim or physical}' has no counterpart")
    if base == types.TIMESTAMP and physical == "date":  # Oracle's DATE, in capitals, has a time of day
        return types.DATE
    return _with_size(base, side) or (_exact_decimal(physical) if base == UNSIZED_DECIMAL else None) or base


def _physical(name: str) -> ColumnType | None:
    """Parses a `physicalType`, which is the database's own name for the type."""
    with suppress(ValueError):
        return parse_type(name)
    return (
        UNSIZED_DECIMAL if name.casefold() in ("decimal", "numeric", "number") else _FROM_INTERIM.get(name.casefold())
    )


def _exact_decimal(physical: str) -> ColumnType | None:
    found = _physical(physical)
    return found if found and found.kind == "decimal" else None


def _with_size(base: ColumnType, side: Mapping[str, object]) -> ColumnType | None:
    """Applies the side's `precision` and `scale` to a type. None if it gives no size that fits."""
    precision, scale = (str(side.get(name, 0)) for name in ("precision", "scale"))
    if not precision.isdecimal() or not int(precision):
        return None
    if base.kind in ("text", "binary"):
        return ColumnType(base.kind, length=int(precision))
    fits = base == UNSIZED_DECIMAL and scale.isdecimal() and int(scale) <= int(precision) <= MAX_PRECISION
    return ColumnType("decimal", precision=int(precision), scale=int(scale)) if fits else None


def to_strftime(dotnet: str) -> str:
    if len(dotnet) == 1:
        raise ValueError(f"the format '{dotnet}' is one of .NET's standard ones, which depend on the culture")
    return "".join(_directive(piece[0], dotnet) for piece in _DOTNET_PIECE.finditer(dotnet))


def to_dotnet(layout: str) -> str:
    spelt_out = layout.replace("%F", "%Y-%m-%d").replace("%T", "%H:%M:%S")
    return "".join(_specifier(piece, layout) for piece in _STRFTIME_PIECE.findall(spelt_out))


def _directive(piece: str, dotnet: str) -> str:
    if piece in _TO_STRFTIME:
        return _TO_STRFTIME[piece]
    if re.fullmatch(r"\.[fF]+", piece):
        return "%.f"
    if piece[0] in _SPECIFIERS or piece == "%" or "|" in piece:
        raise ValueError(f"'{piece}' in the format '{dotnet}' has no counterpart")
    text = piece[1:] if piece[0] == "\\" else piece[1:-1] if piece[0] in "'\"" else piece
    return text.replace("%", "%%")


def _specifier(piece: str, layout: str) -> str:
    if piece == ".%f":
        return _TO_DOTNET["%.f"]
    if piece in _TO_DOTNET:
        return _TO_DOTNET[piece]
    if piece.startswith("%") and piece != "%%":
        raise ValueError(f"'{piece}' in the format '{layout}' has no counterpart")
    return f"'{piece}'" if piece.isalpha() else f"\\{piece[0]}" if piece[0] in "%'\"\\" else piece


def to_json_path(name: str) -> str:
    """Turns `address.city` into `$['address']['city']`."""
    steps = (re.sub(r"['\\]", r"\\\g<0>", step) for step in name.split("."))
    return "$" + "".join(f"['{step}']" for step in steps)


def from_json_path(path: str) -> str:
    """The reverse of `to_json_path`. Raises ValueError for a path that leads into an array."""
    steps = list(_PATH_STEP.finditer(path))
    if not steps or path != "$" + "".join(step[0] for step in steps):
        raise ValueError(f"the path {path} leads into an array, and arrays are not taken apart")
    return ".".join(step[3] or re.sub(r"\\(.)", r"\1", step[1] or step[2] or "") for step in steps)
