"""Keeps blank, in what is loaded later, what `erase` has blanked."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

import polars as pl

from metaflow_dagster.frames.names import UNPARSED, value_field
from metaflow_dagster.frames.text import key_text
from metaflow_dagster.ledger.history import History
from metaflow_dagster.ledger.records import Erasure
from metaflow_dagster.metadata.secrets import MASK
from metaflow_dagster.metadata.specs import TableSpec

ERASED = "(erased)"
_SHOWN_START = 120  # of a long value, in a bad row's reason

Member = Sequence[str | None]  # the parts of a key, as `key_text` gives them


def _erasures(history: History, renamed: Mapping[str, str]) -> list[Erasure]:
    """Under today's fields."""
    found = []
    for load in history.erasures:
        erasure, rename = Erasure(**(load.erased or {})), history.renamer(load.id, renamed)
        found.append(replace(erasure, key=tuple(map(rename, erasure.key)), blank=tuple(map(rename, erasure.blank))))
    return found


def with_erased_masked(spec: TableSpec, history: History) -> TableSpec:
    """A source table's columns need not be `sensitive`, yet its messages must not bring erased values back."""
    fields = {field for erasure in _erasures(history, {}) for field in erasure.blank}
    columns = (replace(c, sensitive=True) if value_field(c.name) in fields else c for c in spec.columns)
    return replace(spec, columns=tuple(columns)) if fields else spec


class Erasures:
    def __init__(self, history: History, renamed: Mapping[str, str]) -> None:
        self._erasures = _erasures(history, renamed)
        self._members: dict[tuple[Sequence[str], Sequence[str]], list[Member]] = defaultdict(list)
        for erasure in self._erasures:
            self._members[erasure.key, erasure.blank] += erasure.members

    def blank(self, rows: pl.DataFrame) -> pl.DataFrame:
        for (key, fields), members in self._members.items():
            if set(key) <= set(rows.columns):
                rows = blanked(rows, key, members, fields)
        return rows

    def blank_rejects(self, rejects: pl.DataFrame, sensitive: Collection[str]) -> pl.DataFrame:
        spellings = [spelling for erasure in self._erasures for spelling in erasure.spellings]
        sources = {*sensitive, *(name for erasure in self._erasures for name in erasure.sources)}
        return blanked_rejects(rejects, spellings, sources) if spellings else rejects


def key_texts(keys: pl.DataFrame) -> pl.DataFrame:
    return keys.select(key_text(pl.col(name), dtype).alias(name) for name, dtype in keys.schema.items())


def is_member(rows: pl.DataFrame, key: Sequence[str], members: Iterable[Member]) -> pl.Series:
    texts = key_texts(rows[list(key)]).fill_null("")
    wanted = ["\x1f".join(part or "" for part in member) for member in members]
    return texts.select(pl.concat_str(pl.all(), separator="\x1f").is_in(wanted)).to_series()


def blanked(rows: pl.DataFrame, key: Sequence[str], members: Iterable[Member], fields: Sequence[str]) -> pl.DataFrame:
    kept = ~is_member(rows, key, members)
    return rows.with_columns(pl.when(kept).then(field).alias(field) for field in fields if field in rows.columns)


def blanked_rejects(rejects: pl.DataFrame, spellings: Iterable[Member], sensitive: Collection[str]) -> pl.DataFrame:
    """A bad row may have no readable key, so it counts as a member's if it has the key's values anywhere."""
    found = rejects.select(pl.any_horizontal(map(_mentions, spellings)).fill_null(False)).to_series()
    if not found.any():
        return rejects
    rows, reasons, texts = rejects.filter(found), [], []
    for reason, column, text in rows.select("reason", "column_name", "raw").iter_rows():
        raw = json.loads(text)
        reasons.append(f"'{column}' was bad {ERASED}." if column else reason_without(reason, raw, sensitive))
        texts.append(json.dumps(raw_without(raw, sensitive, ERASED), ensure_ascii=False))
    return pl.concat([rejects.filter(~found), rows.with_columns(raw=pl.Series(texts), reason=pl.Series(reasons))])


def _mentions(spelling: Member) -> pl.Expr:
    """In any case, and with any leading zeros, since a key's conversion may drop either."""
    parts = (pl.escape_regex(json.dumps(part, ensure_ascii=False)[1:-1]) for part in spelling if part)
    raw = pl.col("raw")
    return pl.all_horizontal(raw.is_not_null(), *(raw.str.contains(rf"(?i)(?:\W|\\[tnr])0*{p}\W") for p in parts))


def raw_without(raw: Mapping[str, str | None], hidden: Collection[str], mask: str) -> dict[str, str | None]:
    """A record that could not be split may have a hidden value anywhere."""
    secret = {*hidden, UNPARSED} if hidden else ()
    return {name: mask if name in secret and value is not None else value for name, value in raw.items()}


def reason_without(reason: str, raw: Mapping[str, str | None], hidden: Collection[str]) -> str:
    """For a reason that was written before its values became sensitive."""
    for value in filter(None, map(raw.get, hidden)):
        shown = pl.Series([value[:_SHOWN_START]]).str.replace_all(r"\p{Cc}", "\ufffd").item()
        reason = reason.replace(f"'{shown}{'...' * (len(value) > _SHOWN_START)}'", f"'{MASK}'")
    return reason
