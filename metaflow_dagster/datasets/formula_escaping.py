"""Keeps a spreadsheet from running text in a CSV file as a formula, and gives tables the original text back.

An apostrophe goes before text that starts with `=`, or that starts with `+`, `-` or `@` and calls a function or a
program. Text that already looks escaped gets one more, so that taking one off always gives the original.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import polars as pl

from metaflow_dagster.frames.names import PROBLEM, UNPARSED
from metaflow_dagster.frames.reading import Reading, SourceColumn

_CALL = r"(?:\pL[\w.]*\s*\(|\|.*!)"  # SUM( or cmd|'/c calc'!A0
_FORMULA = rf"(?s)'*\s*(?:[=\uff1d]|[-+@\uff0b\uff0d\uff20].*{_CALL})"


def escape_formulas(texts: pl.Series) -> pl.Series:
    """Puts an apostrophe before each text that a spreadsheet would run. Values of other types stay as they are."""
    if texts.dtype not in (pl.String, pl.Categorical, pl.Enum):
        return texts
    texts = texts.cast(pl.String)
    risky = texts.str.contains(f"^{_FORMULA}")
    return ("'" + texts).zip_with(risky, texts).alias(texts.name) if risky.any() else texts


def _unescaped(texts: pl.Expr) -> pl.Expr:
    return texts.str.replace(f"^'({_FORMULA})", "${1}")


@dataclass(frozen=True)
class UnescapedReading:
    """A reading of CSV files that a table wrote, without the apostrophes."""

    reading: Reading

    @property
    def place(self) -> str:
        return self.reading.place

    @property
    def columns(self) -> tuple[SourceColumn, ...]:
        columns = self.reading.columns
        names = pl.select(_unescaped(pl.lit(pl.Series([column.name for column in columns], dtype=pl.String))))
        return tuple(replace(column, name=name) for column, name in zip(columns, names.to_series(), strict=True))

    def chunks(self) -> Iterator[pl.DataFrame]:
        texts = pl.col(pl.String).exclude(PROBLEM, UNPARSED)
        return (chunk.with_columns(_unescaped(texts)) for chunk in self.reading.chunks())

    def locate(self, records: Sequence[int]) -> list[str]:
        return self.reading.locate(records)
