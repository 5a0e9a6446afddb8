"""The rules for one value written as text. They have the last word; `quick` only gets there sooner."""

import re
from collections.abc import Callable

from metaflow_dagster.conform import moments, numbers
from metaflow_dagster.conform.conversion import FALSE, FIX_OR_WIDEN, TRUE, Conversion, Unfit
from metaflow_dagster.metadata.column_types import Kind

_UUID = re.compile(r"(?:urn:uuid:|\{)?([0-9a-f]{8})-?([0-9a-f]{4})-?([0-9a-f]{4})-?([0-9a-f]{4})-?([0-9a-f]{12})\}?")
_HEX = re.compile(r"(?:0x|\\x)?((?:[0-9a-f]{2})*)")


def convert_value(text: str, conversion: Conversion) -> object:
    """Raises Unfit. Blank text is NULL in every type but text."""
    if conversion.type.kind == "text":
        return _to_text(text, conversion)
    text = text.strip()
    return _RULES[conversion.type.kind](text, conversion) if text else None


def _to_text(text: str, conversion: Conversion) -> str:
    if conversion.type.length is not None and len(text) > conversion.type.length:
        raise Unfit(f"is longer than the {conversion.type.length} characters of its type", FIX_OR_WIDEN)
    return text


def _to_boolean(text: str, _: Conversion) -> bool:
    if text.lower() not in TRUE + FALSE:
        raise Unfit("is not true or false", "Write true/false, yes/no, on/off or 1/0, or map it in an expression.")
    return text.lower() in TRUE


def _to_uuid(text: str, _: Conversion) -> str:
    found = _UUID.fullmatch(text.lower())
    if not found:
        raise Unfit("is not a UUID")
    return "-".join(found.groups())


def _to_binary(text: str, conversion: Conversion) -> bytes:
    found = _HEX.fullmatch(text.lower())
    if not found:
        raise Unfit("is not hexadecimal, with two digits to a byte")
    if conversion.type.length is not None and len(found[1]) > 2 * conversion.type.length:
        raise Unfit(f"is longer than the {conversion.type.length} bytes of its type", FIX_OR_WIDEN)
    return bytes.fromhex(found[1])


_RULES: dict[Kind, Callable[[str, Conversion], object]] = {
    "int": numbers.to_integer,
    "bigint": numbers.to_integer,
    "decimal": numbers.to_decimal,
    "double": numbers.to_double,
    "boolean": _to_boolean,
    "date": moments.to_date,
    "time": moments.to_time,
    "timestamp": moments.to_timestamp,
    "binary": _to_binary,
    "uuid": _to_uuid,
}
