"""Results as strict JSON. What JSON has no exact form for (decimals, NaN, times, bytes) is a string."""

import json
import math
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from datetime import date, time
from decimal import Decimal


def to_json(value: object, indent: int | None = 2) -> str:
    return json.dumps(plain(value), indent=indent, allow_nan=False)


def plain(value: object) -> object:
    match value:
        case float() if not math.isfinite(value):
            return json.dumps(value)
        case None | bool() | int() | float() | str():
            return value
        case Mapping():
            return {str(key): plain(item) for key, item in value.items()}
        case list() | tuple():
            return [plain(item) for item in value]
        case date() | time():
            return value.isoformat()
        case bytes():
            return value.hex()
        case Decimal():
            return f"{value:f}"
    return _record(value) if is_dataclass(value) else str(value)


def _record(result: object) -> object:
    assert is_dataclass(result)
    names = [field.name for field in fields(result) if field.repr]  # a field that may hold a secret has no repr
    return {name: plain(getattr(result, name)) for name in (["ok"] if hasattr(result, "ok") else []) + names}
