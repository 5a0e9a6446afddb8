"""Turns JSON records into flat text values.

`flat_values` takes one record in Python, and defines the result. `RecordPattern` gets the same for many at once, since
records mostly have the same keys in the same order. Polars' own JSON reader will not do: it rewrites numbers, rounds
long ones, and drops keys that it has not been told of.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import polars as pl

from metaflow_dagster.delimited.dialect import regex_literal

MAX_DEPTH = 50
_CONSTANTS = {True: "true", False: "false", None: "null"}
_TOO_DEEP = f"the record is nested deeper than the limit of {MAX_DEPTH} levels; flatten it"


class Number(str):
    """A number as it was written."""


class BadRecord(Exception):
    """A record cannot be read. The message says why, and how to mend it."""


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Builds an object, and refuses one with a key twice, of which `json` would keep the last in silence."""
    found = dict(pairs)
    if len(found) < len(pairs):
        raise BadRecord("an object has one key twice; keep one")
    return found


_DECODER = json.JSONDecoder(parse_int=Number, parse_float=Number, parse_constant=Number, object_pairs_hook=_object)


def parse_record(text: str) -> dict[str, Any]:
    """Parses one JSON object, keeping its numbers as text. Raises BadRecord."""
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
    """Parses a record into texts by name. Nested fields get dotted names, and lists become compact JSON."""
    values: dict[str, str | None] = {}
    _flatten(parse_record(text), "", values, 1)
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
    """Writes a parsed value as JSON without spaces."""
    if isinstance(value, str):
        return value if type(value) is Number else json.dumps(value, ensure_ascii=False)
    if not isinstance(value, list | dict):
        return _CONSTANTS[value]
    if depth > MAX_DEPTH:
        raise BadRecord(_TOO_DEEP)
    if isinstance(value, list):
        return "[" + ",".join(_compact(item, depth + 1) for item in value) + "]"
    return "{" + ",".join(f"{_compact(key, 0)}:{_compact(item, depth + 1)}" for key, item in value.items()) + "}"


# The fast path

_SPACE = r"[ \t\r\n]*"
_HEX = "[0-9a-fA-F]"
_ESCAPE = (
    rf'\\(?:["\\/bfnrt]|u(?:[0-9a-cefA-CEF]{_HEX}{{3}}|[dD](?:[0-7]|[89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]){_HEX}{{2}}))'
)
_WORD = r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?|true|false|null"
_ITEM = rf'(?:{_WORD}|"[^"\\,\]\x00-\x1f]*")'
_VALUE = rf'(?:{_WORD}|"(?:[^"\\\x00-\x1f]|{_ESCAPE})*"|\[(?:{_ITEM}(?:, ?{_ITEM})*)?\])'
# Polars captures quickly only with a small pattern of at most 15 groups, so one checks and a loose one captures.
_LOOSE_KEY = r'[ \t\r\n,{}]*"[^"]*"[ \t\r\n]*:'
_LOOSE_VALUE = rf'{_SPACE}("(?:[^"\\]|\\.)*"|[-+.0-9a-zE]+|\[[^\]]*\])'
_GROUPS = 14
MAX_FIELDS = 90


@dataclass(frozen=True)
class RecordPattern:
    """A regex for the records that have the same keys, in the same order, as one example."""

    names: list[str]
    pattern: str  # of a valid record with these keys in this order
    keys: list[int]  # how many keys stand before each value: more than one where an object starts

    @classmethod
    def of(cls, text: str) -> "RecordPattern | None":
        """Makes the pattern from an example. Gives None if that is not valid, or has too many or too odd keys."""
        try:
            names = list(flat_values(text))
        except BadRecord:
            return None
        if not 0 < len(names) <= MAX_FIELDS or sum(map(len, names)) > 100 * MAX_FIELDS or '"' in "".join(names):
            return None
        record = parse_record(text)
        return cls(names, f"^{_SPACE}{_object_pattern(record)}{_SPACE}$", list(_keys_before_values(record, 1)))

    def fits(self, texts: pl.Series) -> pl.Series:
        return texts.to_frame("text").select(pl.col("text").str.contains(self.pattern)).to_series()

    def extract(self, texts: pl.Series) -> pl.DataFrame:
        """Gives one column for each name, from records that fit."""
        frame = texts.to_frame("rest").lazy()
        for start in range(0, len(self.names), _GROUPS):
            places = range(start, min(start + _GROUPS, len(self.names)))
            pattern = "^" + "".join(_LOOSE_KEY * self.keys[place] + _LOOSE_VALUE for place in places)
            groups = pl.col("rest").str.extract_groups(pattern + r"([ \t\r\n,}](?s:.*))")
            frame = frame.with_columns(groups.struct.rename_fields([*map(str, places), "rest"])).unnest("rest")
        return _unquoted_values(frame.drop("rest").collect(), texts)


def _object_pattern(record: dict[str, Any]) -> str:
    members = (
        _SPACE.join(
            (
                "",
                regex_literal(json.dumps(key, ensure_ascii=False)),
                ":",
                _object_pattern(value) if _nests(value) else _VALUE,
                "",
            )
        )
        for key, value in record.items()
    )
    return r"\{" + ",".join(members) + r"\}"


def _keys_before_values(record: dict[str, Any], first: int) -> Iterator[int]:
    for place, value in enumerate(record.values()):
        count = 1 if place else first
        yield from _keys_before_values(value, count + 1) if _nests(value) else [count]


def _nests(value: Any) -> bool:
    return type(value) is dict and bool(value)


def _unquoted_values(written: pl.DataFrame, records: pl.Series) -> pl.DataFrame:
    """Turns JSON values, as they are written, into the texts that `flat_values` would give."""
    every = pl.all().str
    tests = {"\\": every.contains("\\", literal=True), "[": every.starts_with("[")}
    escapes, lists = (
        written.select(test.any()).row(0) if records.str.contains(mark, literal=True).any() else [False] * written.width
        for mark, test in tests.items()
    )
    return written.select(map(_unquoted, written.columns, escapes, lists))


def _unquoted(name: str, escapes: bool, lists: bool) -> pl.Expr:
    written = pl.col(name)
    value: pl.Expr = pl.when(written != "null").then(written.str.strip_chars('"'))
    if lists:
        compact = written.str.replace_all(", ", ",", literal=True)
        value = pl.when(written.str.starts_with("[")).then(compact).otherwise(value)
    if escapes:
        unescaped = pl.when(written.str.contains("\\", literal=True)).then(written).str.json_decode(pl.String)
        value = pl.coalesce(unescaped, value)
    return value.alias(name)
