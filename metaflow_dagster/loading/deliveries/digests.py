"""Digests of rows that are the same in any order of the rows. The ledger keeps them, so the encoding cannot change."""

from collections.abc import Iterable

import polars as pl

from metaflow_dagster.merge.row_hash import stable_hashes

_SEPARATOR = "\x1f"


def hash_sum(texts: pl.Series) -> int:
    """Each hash has 96 bits, which leaves room for the sum."""
    return int((stable_hashes(texts) // 2**32).sum())


def digest_of(chunks: Iterable[pl.DataFrame], width: int | None = None) -> str:
    """Of the first `width` columns."""
    return f"{sum(hash_sum(encoded(rows, rows.columns[:width])) for rows in chunks):x}"


def encoded(rows: pl.DataFrame, fields: list[str]) -> pl.Series:
    """One text per row, never the same for two different rows.

    The values are joined by a separator, with NULL as nothing. The rare row for which that would be ambiguous, because
    it holds an empty text or the separator, is encoded as JSON, which never has a bare separator.
    """
    schema = rows.schema
    texts = [_as_text(field, schema[field]) for field in fields]
    joined = pl.concat_str(pl.lit(""), *(text.fill_null("") for text in texts), separator=_SEPARATOR)
    signs = [text.eq_missing("") for text, f in zip(texts, fields, strict=True) if schema[f] in (pl.String, pl.Binary)]
    signs.append(pl.col("text").str.count_matches(_SEPARATOR, literal=True) != len(fields))
    plain, ambiguous = rows.with_columns(text=joined).select("text", ambiguous=pl.any_horizontal(signs))
    if not ambiguous.any():
        return plain
    json = rows.filter(ambiguous).select(pl.struct(texts).struct.json_encode()).to_series()
    return plain.scatter(ambiguous.arg_true(), json)


def _as_text(field: str, dtype: pl.DataType) -> pl.Expr:
    if dtype == pl.Binary:
        return pl.col(field).bin.encode("hex")
    return pl.col(field) if dtype == pl.String else pl.col(field).to_physical().cast(pl.String)
