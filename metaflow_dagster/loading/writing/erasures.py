"""Keeps blank, in what is loaded later, what `erase` has blanked."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

import polars as pl

from metaflow_dagster.frames.names import UNPARSED
from metaflow_dagster.loading.ledger.history import History

ERASED = "(erased)"


class Erasures:
    def __init__(self, history: History, renamed: Mapping[str, str]) -> None:
        self._keys: dict[tuple[tuple[str, ...], tuple[str, ...]], list[list[str]]] = defaultdict(list)
        self._typed: list[Sequence[str]] = []
        for load in history.erasures:
            assert load.erased
            rename, key = history.renamer(load.id, renamed), load.erased["key"]
            self._keys[tuple(map(rename, key)), tuple(map(rename, load.erased["blank"]))].append(list(key.values()))
            self._typed.append(load.erased["typed"])

    def blank(self, rows: pl.DataFrame) -> pl.DataFrame:
        for (key, fields), members in self._keys.items():
            if set(key) <= set(rows.columns):
                rows = blanked(rows, key, members, fields)
        return rows

    def blank_rejects(self, rejects: pl.DataFrame, sensitive: Collection[str]) -> pl.DataFrame:
        return blanked_rejects(rejects, self._typed, sensitive) if self._typed else rejects


def is_member(key: Sequence[str], members: Iterable[Sequence[str | None]]) -> pl.Expr:
    """Keys are compared as text, which is how the ledger keeps them."""
    texts = pl.concat_str((pl.col(field).cast(pl.String).fill_null("") for field in key), separator="\x1f")
    return texts.is_in(["\x1f".join(part or "" for part in member) for member in members])


def blanked(
    rows: pl.DataFrame, key: Sequence[str], members: Iterable[Sequence[str | None]], fields: Sequence[str]
) -> pl.DataFrame:
    kept = ~is_member(key, members)
    return rows.with_columns(pl.when(kept).then(field).alias(field) for field in fields if field in rows.columns)


def blanked_rejects(rejects: pl.DataFrame, keys: Iterable[Sequence[str]], sensitive: Collection[str]) -> pl.DataFrame:
    """A bad row may have no readable key, so it counts as a member's if it has the key's values anywhere."""
    raw = pl.col("raw")
    suspect = pl.any_horizontal(
        pl.all_horizontal(
            True, *(raw.str.contains(rf"(?:^|\W|\\t){pl.escape_regex(_in_json(part))}(?:\W|$)") for part in key if part)
        )
        for key in keys
    )
    found = rejects.select(suspect.fill_null(False)).to_series()
    if not found.any():
        return rejects
    rows, hidden = rejects.filter(found), {*sensitive, UNPARSED}
    texts = [
        json.dumps({name: ERASED if name in hidden else value for name, value in json.loads(text).items()})
        for text in rows["raw"]
    ]
    reason = pl.when(pl.col("column_name").is_null()).then("reason").otherwise(pl.lit(f"The value was bad {ERASED}."))
    return pl.concat([rejects.filter(~found), rows.with_columns(raw=pl.Series(texts), reason=reason)])


def _in_json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
