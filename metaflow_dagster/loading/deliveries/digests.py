"""Digests of rows that are the same in any order of the rows."""

from collections.abc import Iterable

import polars as pl

from metaflow_dagster.merge.row_hash import encoded, stable_hashes


def hash_sum(texts: pl.Series) -> int:
    """Each hash has 96 bits, which leaves room for the sum."""
    return int((stable_hashes(texts) // 2**32).sum())


def digest_of(chunks: Iterable[pl.DataFrame], width: int | None = None) -> str:
    """Of the first `width` columns."""
    return f"{sum(hash_sum(encoded(rows, rows.columns[:width])) for rows in chunks):x}"
