"""The fast path. Records mostly have the same keys in the same order, so one of them gives a pattern for the rest.

Polars' own JSON reader respells numbers, rounds long ones, and drops keys that it has not been told of.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import polars as pl

from metaflow_dagster.datasets.formats.json.values import BadRecord, flat_values, parse
from metaflow_dagster.delimited.dialect import regex_literal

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
class Shape:
    names: list[str]
    pattern: str  # of a valid record with these keys in this order
    keys: list[int]  # how many keys stand before each value: more than one where an object starts

    @classmethod
    def of(cls, text: str) -> "Shape | None":
        try:
            names = list(flat_values(text))
        except BadRecord:
            return None
        if not 0 < len(names) <= MAX_FIELDS or sum(map(len, names)) > 100 * MAX_FIELDS or '"' in "".join(names):
            return None
        record = parse(text)
        return cls(names, f"^{_SPACE}{_pattern(record)}{_SPACE}$", list(_keys(record, 1)))

    def fits(self, texts: pl.Series) -> pl.Series:
        return texts.to_frame("text").select(pl.col("text").str.contains(self.pattern)).to_series()

    def extract(self, texts: pl.Series) -> pl.DataFrame:
        """One column per name, from records that fit."""
        frame = texts.to_frame("rest").lazy()
        for start in range(0, len(self.names), _GROUPS):
            places = range(start, min(start + _GROUPS, len(self.names)))
            pattern = "^" + "".join(_LOOSE_KEY * self.keys[place] + _LOOSE_VALUE for place in places)
            groups = pl.col("rest").str.extract_groups(pattern + r"([ \t\r\n,}](?s:.*))")
            frame = frame.with_columns(groups.struct.rename_fields([*map(str, places), "rest"])).unnest("rest")
        return _values(frame.drop("rest").collect(), texts)


def _pattern(record: dict[str, Any]) -> str:
    members = (
        _SPACE.join(
            (
                "",
                regex_literal(json.dumps(key, ensure_ascii=False)),
                ":",
                _pattern(value) if _nests(value) else _VALUE,
                "",
            )
        )
        for key, value in record.items()
    )
    return r"\{" + ",".join(members) + r"\}"


def _keys(record: dict[str, Any], first: int) -> Iterator[int]:
    for place, value in enumerate(record.values()):
        count = 1 if place else first
        yield from _keys(value, count + 1) if _nests(value) else [count]


def _nests(value: Any) -> bool:
    return type(value) is dict and bool(value)


def _values(written: pl.DataFrame, records: pl.Series) -> pl.DataFrame:
    """JSON values as the text that the careful path gives."""
    every = pl.all().str
    tests = {"\\": every.contains("\\", literal=True), "[": every.starts_with("[")}
    escapes, lists = (
        written.select(test.any()).row(0) if records.str.contains(mark, literal=True).any() else [False] * written.width
        for mark, test in tests.items()
    )
    return written.select(map(_value, written.columns, escapes, lists))


def _value(name: str, escapes: bool, lists: bool) -> pl.Expr:
    written = pl.col(name)
    value: pl.Expr = pl.when(written != "null").then(written.str.strip_chars('"'))
    if lists:
        compact = written.str.replace_all(", ", ",", literal=True)
        value = pl.when(written.str.starts_with("[")).then(compact).otherwise(value)
    if escapes:
        unescaped = pl.when(written.str.contains("\\", literal=True)).then(written).str.json_decode(pl.String)
        value = pl.coalesce(unescaped, value)
    return value.alias(name)
