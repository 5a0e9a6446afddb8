"""The SHA-256 of a row, for the tables that keep one. No load goes by it."""

import hashlib
from collections.abc import Mapping
from functools import lru_cache

import polars as pl
import polars_hash

from metaflow_dagster.merge.fields import ROW_HASH
from metaflow_dagster.merge.spec import MergeSpec

_TEXT = "text"


def with_row_hash(rows: pl.DataFrame, spec: MergeSpec) -> pl.DataFrame:
    """Adds ROW_HASH to the rows, if the table keeps one."""
    return rows.with_columns(row_hashes(rows, spec.dtypes)) if spec.hashed else rows


def row_hashes(rows: pl.DataFrame, dtypes: Mapping[str, pl.DataType]) -> pl.Series:
    """Hashes each row, in hex. The fields and their types count too, so another layout never gives the same."""
    return rows.select(_sha256(tuple(dtypes.items()))).to_series()


def stable_hashes(text: pl.Series) -> pl.Series:
    """Hashes each text with 128-bit XXH3, which unlike Polars' own hash is the same in every release."""
    return text.to_frame(_TEXT).select(_xxh3()).to_series()


@lru_cache(maxsize=64)
def _sha256(fields: tuple[tuple[str, pl.DataType], ...]) -> pl.Expr:
    """Builds the expression that hashes these fields.

    Version 1 of the encoding never changes, and never gives two rows the same bytes.
    """
    layout = sorted((field, _kind(dtype)) for field, dtype in fields)
    mark = pl.lit(hashlib.sha256(repr(layout).encode()).digest()[:4])
    values = (pl.col(field).to_physical() for field, _ in layout)
    return polars_hash.hash_rows(mark, *values, version=1).chash.sha2_256().alias(ROW_HASH)


def _kind(dtype: pl.DataType) -> str:
    return f"Decimal{dtype.scale}" if isinstance(dtype, pl.Decimal) else dtype.base_type().__name__


@lru_cache(maxsize=1)
def _xxh3() -> pl.Expr:
    return polars_hash.col(_TEXT).nchash.xxh3_128()
