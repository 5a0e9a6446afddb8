"""Splits rows so that NULL can match NULL while the server still uses its indexes."""

from collections.abc import Sequence

import polars as pl

from metaflow_dagster.warehouse.names import numbered, renamed

_MOST_GROUPS = 16


def by_null_pattern(rows: pl.DataFrame, on: Sequence[str]) -> list[pl.DataFrame]:
    """Groups in which each of the columns is always or never NULL, so that `=` and `IS NULL` are enough.

    With too many patterns for a statement each, the rows stay together.
    """
    nulls = [rows.get_column(name).alias("key").is_null() for name in on if rows.get_column(name).has_nulls()]
    if not nulls:
        return [] if rows.is_empty() else [rows]
    flags = [pl.lit(column.alias(f"null{position}")) for position, column in enumerate(nulls)]
    if pl.select(flags).n_unique() > _MOST_GROUPS:
        return [rows]
    return [renamed(group, rows.columns) for _, group in numbered(rows).group_by(flags)]
