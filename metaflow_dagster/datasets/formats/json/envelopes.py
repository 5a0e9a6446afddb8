"""Finds the records in a JSON document that wraps them in an envelope, as in `{"page": 1, "data": [...]}`."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress

from metaflow_dagster.datasets.formats.json.values import BadRecord, flat_values, parse_record
from metaflow_dagster.delimited.headers import count_expected
from metaflow_dagster.delimited.limits import MAX_RECORD_BYTES
from metaflow_dagster.errors import Held, NeedsOption, suggestion

_TOKEN = re.compile(rb'("(?:[^"\\]|\\.)*+")\s*(:?)|[][{}]|"', re.DOTALL)
_OBJECT_FOLLOWS = re.compile(rb"\[\s*\{")


def find_array(blocks: Iterator[bytes], path: str, place: str) -> tuple[bytes, bytes]:
    """Reads up to the array at a dotted path. Gives the text before it, and what has been read from its bracket on."""
    data, paths = b"", list[str]()
    for block in blocks:
        data, paths = data + block, []
        for found, start in _arrays(data):
            if found == path:
                return data[:start], data[start:]
            paths.append(found)
        if len(data) > MAX_RECORD_BYTES:
            break
    listed = ", ".join(f"'{each}'" for each in paths[:10] if each)
    there = f" There is one at {listed}.{suggestion(path, paths)}" if listed else ""
    within = f" in the first {MAX_RECORD_BYTES // 2**20} MiB" if len(data) > MAX_RECORD_BYTES else ""
    raise Held(f"{place}: there is no array at '{path}'{within}.{there} Correct records in datasets.csv, or the file.")


def check_envelope(before: bytes, after: bytes, path: str, place: str) -> None:
    """Holds a file in which what surrounds the array is not one whole document."""
    try:
        parse_record((before + b"[]" + after).decode())
    except BadRecord:
        raise Held(
            f"{place}: apart from '{path}', this is not one whole JSON object. It may be cut short, or several "
            "documents may follow each other. Deliver each in a file of its own."
        ) from None


def hold_if_envelope(record: str, expected: Collection[str], place: str) -> None:
    """Holds a file whose one record has a list with more of the expected names than it has itself."""
    with suppress(BadRecord):
        values = flat_values(record)
        for path, keys in lists_of_objects(values).items():
            if count_expected(keys, expected) > count_expected(list(values), expected):
                raise _needs_records(place, path)


def hold_if_long_envelope(data: bytes, place: str) -> None:
    """Holds a file whose first object is too long to be a record, if it has an array of objects."""
    for path, start in _arrays(data):
        if path and _OBJECT_FOLLOWS.match(data, start):
            raise _needs_records(place, path)


def lists_of_objects(values: dict[str, str | None]) -> dict[str, list[str]]:
    """Finds the lists of objects among a record's flat values, the longest first, each with its first object's keys."""
    found = {}
    for name, value in sorted(values.items(), key=lambda item: -len(item[1] or "")):
        if value and value.startswith("[{"):
            with suppress(ValueError, BadRecord):
                found[name] = list(flat_values(value[1 : json.JSONDecoder().raw_decode(value, 1)[1]]))
    return found


def _needs_records(place: str, path: str) -> Held:
    message = f"{place}: the records seem to be in the array '{path}'. Set records to {path} in datasets.csv."
    return NeedsOption(message, {"records": path})


def _arrays(data: bytes) -> Iterator[tuple[str, int]]:
    """Yields the dotted path and the offset of each array that lies in no other."""
    keys: list[bytes] = []  # the latest key of each open object
    depth = 0  # of arrays
    for token in _TOKEN.finditer(data):
        if token[0] == b'"':  # a string that the next block ends
            return
        if token[0] == b"[" and not depth:
            with suppress(ValueError):
                yield ".".join(json.loads(key) for key in keys), token.start()
        depth += (token[0] == b"[") - (token[0] == b"]")
        if depth:
            continue
        if token[0] == b"{":
            keys.append(b'""')
        elif keys and token[0] == b"}":
            keys.pop()
        elif keys and token[2]:
            keys[-1] = token[1]
