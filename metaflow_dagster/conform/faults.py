"""Why rows are bad, as frames of RECORD, COLUMN and REASON."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import polars as pl

from metaflow_dagster.conform.converter import ROW, WHY
from metaflow_dagster.conform.feeds import Feed
from metaflow_dagster.conform.formulas import Formula
from metaflow_dagster.conform.quick import TEXT_FIELD
from metaflow_dagster.conform.sources import listed
from metaflow_dagster.frames.names import PROBLEM, RECORD, source_field
from metaflow_dagster.frames.text import as_text
from metaflow_dagster.metadata.secrets import MASK

COLUMN, REASON, KEYED = "column", "reason", "keyed"

_LONGEST_SHOWN = 120
_HAS_NUL = (
    "which has a NUL character that the warehouse cannot store. "
    "Remove it in the source, or with an expression such as replace(name, chr(0), '')."
)
_FORMULA_REMEDY = (
    ": a value does not convert, a cast would round it, or the arithmetic fails. Correct the value or the SQL."
)


@dataclass(frozen=True)
class Faults:
    labels: Sequence[str]  # of the source columns
    sensitive: Collection[int]  # their positions

    def masks(self, feed: Feed) -> bool:
        return feed.sensitive or any(at in self.sensitive for at in feed.positions)

    def unfit(self, chunk: pl.DataFrame, feed: Feed, unfit: pl.DataFrame) -> pl.DataFrame:
        label = feed.column if feed.position is None else self.labels[feed.position]
        subject = f"'{feed.column}'" + ("" if label.casefold() == feed.column.casefold() else f" (from '{label}')")
        value = shown_value(pl.col(TEXT_FIELD), self.masks(feed))
        reason = pl.concat_str(pl.lit(f"{subject} is "), value, pl.lit(", "), WHY)
        return _frame(unfit.with_columns(chunk[RECORD].gather(unfit[ROW])), feed.column, reason)

    def has_nul(self, chunk: pl.DataFrame, feed: Feed, texts: pl.Series, spoilt: pl.Series) -> pl.DataFrame:
        unfit = pl.DataFrame({ROW: spoilt.arg_true(), TEXT_FIELD: texts.filter(spoilt), WHY: _HAS_NUL})
        return self.unfit(chunk, feed, unfit)

    def failed(self, chunk: pl.DataFrame, formula: Formula, rows: pl.Series, column: str | None) -> pl.DataFrame:
        pieces = [pl.lit(f"{formula.title[0].upper()}{formula.title[1:]} fails")]
        for count, at in enumerate(formula.positions):
            value = shown_value(as_text(pl.col(source_field(at)), chunk[source_field(at)].dtype), at in self.sensitive)
            pieces += [pl.lit(f" {'and' if count else 'where'} '{self.labels[at]}' is "), value]
        return _frame(chunk[rows], column, pl.concat_str(*pieces, pl.lit(_FORMULA_REMEDY)))


def ragged(chunk: pl.DataFrame) -> pl.DataFrame:
    return _frame(chunk.filter(pl.col(PROBLEM).is_not_null()), None, pl.col(PROBLEM))


def without_key(rows: pl.DataFrame, key: Sequence[Feed]) -> pl.DataFrame:
    names = list(dict.fromkeys(feed.column for feed in key))
    reason = f"The business key ({listed(names)}) is empty. Give the row its key, or leave it out with `where`."
    return _frame(rows.filter(pl.col(feed.field).is_null() for feed in key), names[0], pl.lit(reason))


def without_time(rows: pl.DataFrame, feed: Feed) -> pl.DataFrame:
    reason = f"'{feed.column}' is empty, but as `changed_at` it must say when the row took effect. Give it a time."
    return _frame(rows.filter(pl.col(feed.field).is_null()), feed.column, pl.lit(reason))


def without_order(rows: pl.DataFrame, feed: Feed, masked: bool) -> pl.DataFrame:
    value = shown_value(as_text(pl.col(feed.field), rows[feed.field].dtype), masked)
    why = (
        ", but as `sequence` it must be a whole number from 0 up, hexadecimal digits, or a timestamp. "
        "Correct it, or name a column that makes one with its type or expression."
    )
    return _frame(rows, feed.column, pl.concat_str(pl.lit(f"'{feed.column}' is "), value, pl.lit(why)))


def without_values(rows: pl.DataFrame) -> pl.DataFrame:
    return _frame(rows, None, pl.lit("The record has no fields. Remove it from the source."))


def _frame(rows: pl.DataFrame, column: str | None, reason: pl.Expr) -> pl.DataFrame:
    return rows.with_columns(pl.lit(column, pl.String).alias(COLUMN), reason.alias(REASON))[[RECORD, COLUMN, REASON]]


def shown_value(text: pl.Expr, masked: bool) -> pl.Expr:
    """Puts a value in quotes for a message, cut short and without control characters."""
    if masked:
        return pl.lit(f"'{MASK}'")
    printable = text.str.head(_LONGEST_SHOWN).str.replace_all(r"\p{Cc}", "\ufffd")
    end = pl.when(text.str.len_chars() > _LONGEST_SHOWN).then(pl.lit("...'")).otherwise(pl.lit("'"))
    return pl.concat_str(pl.lit("'"), printable, end).fill_null("empty")
