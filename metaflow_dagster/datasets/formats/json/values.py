"""One JSON record as flat text values. This is the careful path, and the definition of what the fast one must give."""

import json
from typing import Any

MAX_DEPTH = 50
_CONSTANTS = {True: "true", False: "false", None: "null"}
_TOO_DEEP = f"the record is nested deeper than the limit of {MAX_DEPTH} levels; flatten it"


class Number(str):
    """A number as it was written."""


class BadRecord(Exception):
    pass


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        raise BadRecord("an object has one key twice; keep one")
    return found


_DECODER = json.JSONDecoder(parse_int=Number, parse_float=Number, parse_constant=Number, object_pairs_hook=_object)


def parse(text: str) -> dict[str, Any]:
    try:
        record = _DECODER.decode(text)
    except json.JSONDecodeError as fault:
        raise BadRecord(f"the record is not JSON ({fault.msg}, at character {fault.pos + 1}); mend it") from None
    except RecursionError:
        raise BadRecord(_TOO_DEEP) from None
    if type(record) is not dict:
        raise BadRecord("the record is not a JSON object; put its values in one, by name")
    return record


def flat_values(text: str) -> dict[str, str | None]:
    """Nested fields get dotted names, and lists are compact JSON text."""
    values: dict[str, str | None] = {}
    _flatten(parse(text), "", values, 1)
    if "\\u" in text:
        try:
            "".join((*values, *filter(None, values.values()))).encode()
        except UnicodeEncodeError:
            raise BadRecord("a \\u escape gives half a character; mend it") from None
    return values


def _flatten(record: dict[str, Any], prefix: str, values: dict[str, str | None], depth: int) -> None:
    if depth > MAX_DEPTH:
        raise BadRecord(_TOO_DEEP)
    for key, value in record.items():
        name = prefix + key
        if value and type(value) is dict:
            _flatten(value, name + ".", values, depth + 1)
        elif name in values:
            raise BadRecord("a key with a dot in it has the same name as a nested field; rename one")
        elif isinstance(value, str):
            values[name] = value
        else:
            values[name] = None if value is None or value == {} else _compact(value, depth + 1)


def _compact(value: Any, depth: int) -> str:
    if isinstance(value, str):
        return value if type(value) is Number else json.dumps(value, ensure_ascii=False)
    if not isinstance(value, list | dict):
        return _CONSTANTS[value]
    if depth > MAX_DEPTH:
        raise BadRecord(_TOO_DEEP)
    if isinstance(value, list):
        return "[" + ",".join(_compact(item, depth + 1) for item in value) + "]"
    return "{" + ",".join(f"{_compact(key, 0)}:{_compact(item, depth + 1)}" for key, item in value.items()) + "}"
