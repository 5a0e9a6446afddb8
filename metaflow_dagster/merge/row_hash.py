"""The SHA-256 of a row. It is only a filter: rows whose hashes differ are compared column by column.

A row is encoded as its values joined by a separator, with NULL as nothing. The rare row for which that would be
ambiguous, because it holds an empty text or the separator, is encoded as JSON, which never has a bare separator.
"""

import hashlib
from collections.abc import Callable, Mapping
from functools import lru_cache

import polars as pl
import polars_hash

from metaflow_dagster.merge.fields import ROW_HASH

_SEPARATOR = "\x1f"
_TEXT, _AMBIGUOUS = "text", "ambiguous"
_STREAMING_CELLS = 400_000  # from here on it pays to work piece by piece, on all cores

Fields = tuple[tuple[str, pl.DataType], ...]
Digest = Callable[[], pl.Expr]


def row_hashes(rows: pl.DataFrame, dtypes: Mapping[str, pl.DataType], to_store: bool = True) -> pl.Series:
    """In hex. The input starts with a mark of the fields and their types, so another layout never gives a match.

    Hashes that are only to be looked up skip the search for separators: a row that has one then matches nothing.
    """
    fields = tuple(sorted(dtypes.items(), key=lambda field: field[0]))
    return _digests(rows, fields, _layout_mark(fields), _sha256, to_store).alias(ROW_HASH)


def encoded(rows: pl.DataFrame, fields: list[str]) -> pl.Series:
    """One text per row, never the same for two different rows."""
    schema = rows.schema
    return _digests(rows, tuple((field, schema[field]) for field in fields), "", _as_it_is, exact=True)


def stable_hashes(text: pl.Series) -> pl.Series:
    """XXH3, 128 bits: quick, and unlike Polars' own hash the same in every release."""
    return text.to_frame(_TEXT).select(_xxh3()).to_series()


def _digests(rows: pl.DataFrame, fields: Fields, mark: str, digest: Digest, exact: bool) -> pl.Series:
    joined, ambiguous = _expressions(fields, mark, exact)
    if rows.height * len(fields) < _STREAMING_CELLS:
        found = rows.with_columns(joined).select(digest(), ambiguous)
    else:
        found = rows.lazy().with_columns(joined).select(digest(), ambiguous).collect(engine="streaming")
    if not found[_AMBIGUOUS].any():
        return found[_TEXT]
    json = pl.lit(mark) + pl.struct(_as_text(*field) for field in fields).struct.json_encode()
    exact_ones = rows.filter(found[_AMBIGUOUS]).select(json.alias(_TEXT)).select(digest()).to_series()
    return found[_TEXT].scatter(found[_AMBIGUOUS].arg_true(), exact_ones)


@lru_cache(maxsize=64)
def _expressions(fields: Fields, mark: str, exact: bool) -> tuple[pl.Expr, pl.Expr]:
    joined = pl.concat_str(pl.lit(mark), *(_as_text(*field).fill_null("") for field in fields), separator=_SEPARATOR)
    signs = [_as_text(field, dtype).eq_missing("") for field, dtype in fields if dtype in (pl.String, pl.Binary)]
    signs.append(
        pl.col(_TEXT).str.count_matches(_SEPARATOR, literal=True) != len(fields) if exact else pl.col(_TEXT).is_null()
    )
    return joined.alias(_TEXT), pl.any_horizontal(signs).alias(_AMBIGUOUS)


@lru_cache(maxsize=1)
def _sha256() -> pl.Expr:
    return polars_hash.col(_TEXT).chash.sha2_256()


@lru_cache(maxsize=1)
def _xxh3() -> pl.Expr:
    return polars_hash.col(_TEXT).nchash.xxh3_128()


def _as_it_is() -> pl.Expr:
    return pl.col(_TEXT)


def _as_text(field: str, dtype: pl.DataType) -> pl.Expr:
    if dtype == pl.Binary:
        return pl.col(field).bin.encode("hex")
    return pl.col(field) if dtype == pl.String else pl.col(field).to_physical().cast(pl.String)


@lru_cache(maxsize=64)
def _layout_mark(fields: Fields) -> str:
    names = [
        (field, f"Decimal{t.scale}" if isinstance(t, pl.Decimal) else t.base_type().__name__) for field, t in fields
    ]
    return hashlib.sha256(repr(names).encode()).hexdigest()[:8]
