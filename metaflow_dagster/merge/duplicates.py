"""Sorts out rows of one delivery that share a business key."""

from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from metaflow_dagster.frames.names import FINGERPRINT, RECORD

OTHER = "_other"


@dataclass(frozen=True)
class Duplicates:
    repeats: pl.Series  # the records that only repeat an earlier one
    conflicts: pl.DataFrame  # all the rows of each key whose rows differ, with OTHER: a record that differs from it


def find_duplicates(rows: pl.DataFrame, identity: Sequence[str]) -> Duplicates:
    """Finds the rows that repeat or contradict another. `rows` are in source order, with RECORD and the values."""
    record = pl.col(RECORD)
    marked = rows.with_columns(
        _like=record.min().over([name for name in rows.columns if name not in (RECORD, FINGERPRINT)])
    )
    first, last = pl.col("_like").min().over(identity), pl.col("_like").max().over(identity)
    marked = marked.with_columns(pl.when(pl.col("_like") == first).then(last).otherwise(first).alias(OTHER))
    differs = pl.col(OTHER) != pl.col("_like")
    return Duplicates(
        repeats=marked.filter(~differs, record != pl.col("_like"))[RECORD],
        conflicts=marked.filter(differs).drop("_like"),
    )
