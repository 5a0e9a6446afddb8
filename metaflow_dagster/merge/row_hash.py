"""The SHA-256 of a row. It is only a filter: rows whose hashes differ are compared column by column."""

import hashlib
from collections.abc import Mapping

import polars as pl
import polars_hash

from metaflow_dagster.merge.fields import ROW_HASH

_SEPARATOR = "\x1f"


def row_hashes(rows: pl.DataFrame, dtypes: Mapping[str, pl.DataType]) -> pl.Series:
    """In hex. The input starts with a mark of the fields and their types, so another layout never gives a match."""
    layout = repr(sorted((field, _type_mark(dtype)) for field, dtype in dtypes.items()))
    text = encoded(rows, sorted(dtypes), hashlib.sha256(layout.encode()).hexdigest()[:8])
    return text.to_frame("text").select(polars_hash.col("text").chash.sha2_256().alias(ROW_HASH)).to_series()


def stable_hashes(text: pl.Series) -> pl.Series:
    """XXH3, 128 bits: quick, and unlike Polars' own hash the same in every release."""
    return text.to_frame("text").select(polars_hash.col("text").nchash.xxh3_128()).to_series()


def encoded(rows: pl.DataFrame, fields: list[str], mark: str = "") -> pl.Series:
    """One text per row, never the same for two different rows.

    Values are joined by a separator, with NULL as nothing. The rare row for which that would be ambiguous, because
    it holds an empty text or the separator, is written as JSON, which never has a bare separator.
    """
    texts = rows.select(_as_text(field, rows.schema[field]) for field in fields)
    joined = texts.select(pl.concat_str(pl.lit(mark), pl.all().fill_null(""), separator=_SEPARATOR)).to_series()
    ambiguous = joined.str.count_matches(_SEPARATOR, literal=True) != len(fields)
    if fields:
        ambiguous |= texts.select(pl.any_horizontal(pl.all().eq_missing(""))).to_series()
    if not ambiguous.any():
        return joined
    return joined.scatter(ambiguous.arg_true(), mark + texts.filter(ambiguous).to_struct().struct.json_encode())


def _as_text(field: str, dtype: pl.DataType) -> pl.Expr:
    if dtype == pl.Binary:
        return pl.col(field).bin.encode("hex")
    return pl.col(field).to_physical().cast(pl.String)


def _type_mark(dtype: pl.DataType) -> str:
    return f"Decimal{dtype.scale}" if isinstance(dtype, pl.Decimal) else dtype.base_type().__name__
