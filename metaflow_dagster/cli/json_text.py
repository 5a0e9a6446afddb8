"""Writes results as strict JSON. Decimals, NaN, times and bytes become strings, so that they stay exact."""

import json
import math
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from datetime import date, time
from decimal import Decimal


def to_json(value: object, indent: int | None = 2) -> str:
    return json.dumps(to_json_value(value), indent=indent, allow_nan=False)


def to_json_value(value: object) -> object:
    """Converts a value, at any depth, to the types that JSON has."""
    match value:
        case float() if not math.isfinite(value):
            return json.dumps(value)
        case None | bool() | int() | float() | str():
            return value
        case Mapping():
            return {str(key): to_json_value(item) for key, item in value.items()}
        case list() | tuple():
            return [to_json_value(item) for item in value]
        case date() | time():
            return value.isoformat()
        case bytes():
            return value.hex()
        case Decimal():
            return f"{value:f}"
    return _record(value) if is_dataclass(value) else str(value)


def _record(result: object) -> object:
    """Converts a dataclass to a dict, with its `ok` first if it has one."""
    assert is_dataclass(result)
    names = [field.name for field in fields(result) if field.repr]  # a field that may hold a secret has no repr
    return {name: to_json_value(getattr(result, name)) for name in (["ok"] if hasattr(result, "ok") else []) + names}
