"""The fast path. Records mostly have the same keys in the same order, so one of them gives a pattern for the rest.

Polars' own JSON reader respells numbers, rounds long ones, and drops keys that it has not been told of.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import polars as pl

from metaflow_dagster.datasets.formats.json.values import BadRecord, flat_values, parse
from metaflow_dagster.delimited.dialect import literal

_SPACE = r"[ \t\r\n]*"
_HEX = "[0-9a-fA-F]"
_ESCAPE = (
    rf'\\(?:["\\/bfnrt]|u(?:[0-9a-cefA-CEF]{_HEX}{{3}}|[dD](?:[0-7]|[89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]){_HEX}{{2}}))'
)
_WORD = r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?|true|false|null"
_ITEM = rf'(?:{_WORD}|"[^"\\,\x00-\x1f]*")'
_VALUE = rf'((?:{_WORD})|"(?:[^"\\\x00-\x1f]|{_ESCAPE})*"|\[(?:{_ITEM}(?:, ?{_ITEM})*)?\])'
_GROUPS = 15  # with more in one pattern, Polars falls back on a far slower engine
MAX_FIELDS = 90


@dataclass(frozen=True)
class Shape:
    names: list[str]
    leads: list[str]  # the pattern of what stands before each value, and after the last

    @classmethod
    def of(cls, text: str) -> "Shape | None":
        try:
            names = list(flat_values(text))
        except BadRecord:
            return None
        if not 0 < len(names) <= MAX_FIELDS or sum(map(len, names)) > 100 * MAX_FIELDS:
            return None
        return cls(names, "".join(_pattern(parse(text))).split("\0"))

    def extract(self, texts: pl.Series) -> pl.DataFrame:
        """One column per name, with its value as written; all NULL for a record that has another shape."""
        frame = texts.to_frame("rest")
        for start in range(0, len(self.names), _GROUPS):
            stop = min(start + _GROUPS, len(self.names))
            last = stop == len(self.names)
            end = f"{self.leads[-1]}{_SPACE}" if last else r"([ \t\r\n,}](?s:.*))"
            pattern = "^" + _SPACE + "".join(lead + _VALUE for lead in self.leads[start:stop]) + end + "$"
            fields = [*map(str, range(start, stop)), *([] if last else ["rest"])]
            groups = pl.col("rest").str.extract_groups(pattern).struct.rename_fields(fields)
            frame = frame.with_columns(groups).unnest("rest")
        return frame


def _pattern(record: dict[str, Any]) -> Iterator[str]:
    """NUL stands for each value."""
    for place, (key, value) in enumerate(record.items()):
        yield ("," if place else r"\{") + _SPACE + literal(json.dumps(key, ensure_ascii=False)) + f"{_SPACE}:{_SPACE}"
        yield from _pattern(value) if value and type(value) is dict else "\0"
        yield _SPACE
    yield r"\}"


def values_of(written: pl.DataFrame) -> pl.DataFrame:
    """JSON values as the text that the careful path gives."""
    every = pl.all().str
    escapes, lists = (
        written.select(test.any()).row(0) for test in (every.contains("\\", literal=True), every.starts_with("["))
    )
    return written.select(map(_value, written.columns, escapes, lists))


def _value(name: str, escapes: bool, lists: bool) -> pl.Expr:
    written = pl.col(name)
    value: pl.Expr = pl.when(written != "null").then(written.str.strip_prefix('"').str.strip_suffix('"'))
    if lists:
        compact = written.str.replace_all(", ", ",", literal=True)
        value = pl.when(written.str.starts_with("[")).then(compact).otherwise(value)
    if escapes:
        unescaped = pl.when(written.str.contains("\\", literal=True)).then(written).str.json_decode(pl.String)
        value = pl.coalesce(unescaped, value)
    return value.alias(name)
