"""Words the reasons why rows are bad. Each function gives a frame of RECORD, COLUMN and REASON."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import polars as pl

from metaflow_dagster.conform.binding import BoundField
from metaflow_dagster.conform.column_names import listed
from metaflow_dagster.conform.converter import ROW, WHY
from metaflow_dagster.conform.expressions import BoundExpression
from metaflow_dagster.conform.vectorized import TEXT_FIELD
from metaflow_dagster.frames.names import PROBLEM, RECORD, source_field
from metaflow_dagster.frames.text import as_text
from metaflow_dagster.metadata.secrets import MASK

COLUMN, REASON, KEYED = "column", "reason", "keyed"

_LONGEST_SHOWN = 120
_HAS_NUL = (
    "which has a NUL character that the warehouse cannot store. "
    "Remove it in the source, or with an expression such as replace(name, chr(0), '')."
)
_EXPRESSION_REMEDY = (
    ": a value does not convert, a cast would round it, or the arithmetic fails. Correct the value or the SQL."
)


@dataclass(frozen=True)
class Reasons:
    """Words the reasons that show a value, which needs the source's column names and which of them are sensitive."""

    labels: Sequence[str]  # of the source columns
    sensitive: Collection[int]  # their positions

    def masks(self, field: BoundField) -> bool:
        """Tells whether a message must hide this field's values."""
        return field.sensitive or any(at in self.sensitive for at in field.positions)

    def not_converted(self, chunk: pl.DataFrame, field: BoundField, failures: pl.DataFrame) -> pl.DataFrame:
        """Gives the reasons for the `failures` of a conversion."""
        label = field.column if field.position is None else self.labels[field.position]
        subject = f"'{field.column}'" + ("" if label.casefold() == field.column.casefold() else f" (from '{label}')")
        value = shown_value(pl.col(TEXT_FIELD), self.masks(field))
        reason = pl.concat_str(pl.lit(f"{subject} is "), value, pl.lit(", "), WHY)
        return _frame(failures.with_columns(chunk[RECORD].gather(failures[ROW])), field.column, reason)

    def has_nul(self, chunk: pl.DataFrame, field: BoundField, texts: pl.Series, with_nul: pl.Series) -> pl.DataFrame:
        """Gives the reasons for the rows whose text has a NUL character."""
        failures = pl.DataFrame({ROW: with_nul.arg_true(), TEXT_FIELD: texts.filter(with_nul), WHY: _HAS_NUL})
        return self.not_converted(chunk, field, failures)

    def expression_failed(
        self, chunk: pl.DataFrame, expression: BoundExpression, rows: pl.Series, column: str | None
    ) -> pl.DataFrame:
        """Gives the reasons for the rows on which an expression failed, with the values that it read."""
        pieces = [pl.lit(f"{expression.title[0].upper()}{expression.title[1:]} fails")]
        for count, at in enumerate(expression.positions):
            value = shown_value(as_text(pl.col(source_field(at)), chunk[source_field(at)].dtype), at in self.sensitive)
            pieces += [pl.lit(f" {'and' if count else 'where'} '{self.labels[at]}' is "), value]
        return _frame(chunk[rows], column, pl.concat_str(*pieces, pl.lit(_EXPRESSION_REMEDY)))


def malformed(chunk: pl.DataFrame) -> pl.DataFrame:
    """Gives the reasons for the records that the reader could not take as they are."""
    return _frame(chunk.filter(pl.col(PROBLEM).is_not_null()), None, pl.col(PROBLEM))


def without_key(rows: pl.DataFrame, key: Sequence[BoundField]) -> pl.DataFrame:
    names = list(dict.fromkeys(field.column for field in key))
    reason = f"The business key ({listed(names)}) is empty. Give the row its key, or leave it out with `where`."
    return _frame(rows.filter(pl.col(field.name).is_null() for field in key), names[0], pl.lit(reason))


def without_time(rows: pl.DataFrame, field: BoundField) -> pl.DataFrame:
    reason = f"'{field.column}' is empty, but as `changed_at` it must say when the row took effect. Give it a time."
    return _frame(rows.filter(pl.col(field.name).is_null()), field.column, pl.lit(reason))


def without_order(rows: pl.DataFrame, field: BoundField, masked: bool) -> pl.DataFrame:
    value = shown_value(as_text(pl.col(field.name), rows[field.name].dtype), masked)
    why = (
        ", but as `sequence` it must be a whole number from 0 up, hexadecimal digits, or a timestamp. "
        "Correct it, or name a column that makes one with its type or expression."
    )
    return _frame(rows, field.column, pl.concat_str(pl.lit(f"'{field.column}' is "), value, pl.lit(why)))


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
