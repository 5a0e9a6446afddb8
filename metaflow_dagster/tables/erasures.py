"""Keeps blank, in what is loaded later, what `erase` has blanked."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Protocol

import polars as pl

from metaflow_dagster.conform.column_names import bare_name
from metaflow_dagster.frames.names import FINGERPRINT, RECORD, UNPARSED, value_field
from metaflow_dagster.frames.text import key_text
from metaflow_dagster.ledger.history import History
from metaflow_dagster.ledger.records import Erasure, Load
from metaflow_dagster.metadata.secrets import MASK
from metaflow_dagster.metadata.specs import TableSpec

ERASED = "(erased)"
_SHOWN_START = 120  # of a long value, in a bad row's reason

Member = Sequence[str | None]  # the parts of a key, as `key_text` gives them


def _erasures(history: History, renamed: Mapping[str, str]) -> list[Erasure]:
    """Lists the table's erasures, with their fields under today's names."""
    found = []
    for load in history.erasures:
        erasure, rename = Erasure(**(load.erased or {})), history.renamer(load.id, renamed)
        found.append(replace(erasure, key=tuple(map(rename, erasure.key)), blank=tuple(map(rename, erasure.blank))))
    return found


def with_erased_masked(spec: TableSpec, history: History) -> TableSpec:
    """Marks as sensitive the columns that an erasure has blanked, so that no message brings a value back.

    The seeds need not have marked them, as in a source table.
    """
    fields = {field for erasure in _erasures(history, {}) for field in erasure.blank}
    columns = (replace(c, sensitive=True) if value_field(c.name) in fields else c for c in spec.columns)
    return replace(spec, columns=tuple(columns)) if fields else spec


class KeyFinder(Protocol):
    """Finds erased members in a delivery by a key that the table no longer has. See `FormerKey`."""

    @property
    def blank(self) -> Sequence[str]: ...

    def records(self, chunk: pl.DataFrame) -> pl.Series:
        """Gives the numbers of the chunk's records that belong to erased members."""


def erasures_in_force(
    history: History, renamed: Mapping[str, str], sensitive: Mapping[str, Collection[str]]
) -> list[tuple[Load, Erasure]]:
    """Lists the erasures under today's fields, each also blanking what is now made from the same source columns.

    `sensitive` gives the source columns behind each of today's sensitive fields that is no key.
    """
    found = []
    for load, erasure in zip(history.erasures, _erasures(history, renamed), strict=True):
        sources = set(map(bare_name, erasure.sources))
        derived = (field for field, names in sensitive.items() if sources.intersection(map(bare_name, names)))
        blank = dict.fromkeys(field for field in (*erasure.blank, *derived) if field not in erasure.key)
        found.append((load, replace(erasure, blank=tuple(blank))))
    return found


class Erasures:
    """Blanks the erased members in one delivery. `former_keys` find those whose key the seeds now read otherwise."""

    def __init__(self, erasures: Sequence[Erasure], former_keys: Sequence[KeyFinder]) -> None:
        self._erasures, self._former_keys = erasures, former_keys
        self._members: dict[tuple[Sequence[str], Sequence[str]], list[Member]] = defaultdict(list)
        for erasure in self._erasures:
            self._members[erasure.key, erasure.blank] += erasure.members

    def blank(self, rows: pl.DataFrame, chunk: pl.DataFrame) -> pl.DataFrame:
        """Sets the erased members' erased fields to NULL.

        `rows` were conformed from the chunk. The fingerprint goes too, since it would confirm a guess.
        """
        for (key, fields), members in self._members.items():
            if set(key) <= set(rows.columns):
                rows = blanked(rows, is_member(rows, key, members), [*fields, FINGERPRINT])
        for former in self._former_keys:
            rows = blanked(rows, rows[RECORD].is_in(former.records(chunk).implode()), [*former.blank, FINGERPRINT])
        return rows

    def blank_rejects(self, rejects: pl.DataFrame, sensitive: Collection[str]) -> pl.DataFrame:
        """Removes the erased members' values from bad rows that are about to be quarantined."""
        spellings = [spelling for erasure in self._erasures for spelling in erasure.spellings]
        sources = {*sensitive, *(name for erasure in self._erasures for name in erasure.sources)}
        return blanked_rejects(rejects, spellings, sources) if spellings else rejects


def key_texts(keys: pl.DataFrame) -> pl.DataFrame:
    return keys.select(key_text(pl.col(name), dtype).alias(name) for name, dtype in keys.schema.items())


def is_member(rows: pl.DataFrame, key: Sequence[str], members: Iterable[Member]) -> pl.Series:
    """Tells which rows belong to one of these members, comparing keys as text."""
    texts = key_texts(rows[list(key)]).fill_null("")
    wanted = ["\x1f".join(part or "" for part in member) for member in members]
    return texts.select(pl.concat_str(pl.all(), separator="\x1f").is_in(wanted)).to_series()


def blanked(rows: pl.DataFrame, erased: pl.Series, fields: Sequence[str]) -> pl.DataFrame:
    return rows.with_columns(pl.when(~erased).then(field).alias(field) for field in fields if field in rows.columns)


def blanked_rejects(rejects: pl.DataFrame, spellings: Iterable[Member], sensitive: Collection[str]) -> pl.DataFrame:
    """Removes the sensitive values from the bad rows of erased members.

    A bad row may have no readable key, so it counts as a member's if it has the key's values anywhere.
    """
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
    """Is true for the bad rows that have each part of this key among their raw values.

    In any case, and with any leading zeros, since a key's conversion may drop either.
    """
    parts = (pl.escape_regex(json.dumps(part, ensure_ascii=False)[1:-1]) for part in spelling if part)
    raw = pl.col("raw")
    return pl.all_horizontal(raw.is_not_null(), *(raw.str.contains(rf"(?i)(?:\W|\\[tnr])0*{p}\W") for p in parts))


def raw_without(raw: Mapping[str, str | None], hidden: Collection[str], mask: str) -> dict[str, str | None]:
    """Masks the hidden columns of a bad row, and all of a record that could not be split into columns."""
    secret = {*hidden, UNPARSED} if hidden else ()
    return {name: mask if name in secret and value is not None else value for name, value in raw.items()}


def reason_without(reason: str, raw: Mapping[str, str | None], hidden: Collection[str]) -> str:
    """Masks the hidden values in a reason that was written before they became sensitive."""
    for value in filter(None, map(raw.get, hidden)):
        shown = pl.Series([value[:_SHOWN_START]]).str.replace_all(r"\p{Cc}", "\ufffd").item()
        reason = reason.replace(f"'{shown}{'...' * (len(value) > _SHOWN_START)}'", f"'{MASK}'")
    return reason
