"""JSON and JSON Lines, always in UTF-8. Decimals are numbers with all their digits."""

from collections.abc import Iterable

import polars as pl

from metaflow_dagster.datasets.formats.csv.fast import joined
from metaflow_dagster.datasets.formats.spelling import json_objects
from metaflow_dagster.datasets.writers.base import Target


def write_jsonl(target: Target, chunks: Iterable[pl.DataFrame]) -> None:
    with target.open() as file:
        for chunk in chunks:
            file.write(joined(_objects(chunk, target)))


def write_json(target: Target, chunks: Iterable[pl.DataFrame]) -> None:
    with target.open() as file:
        file.write(b"[")
        for place, chunk in enumerate(chunks):
            file.write(b",\n" if place else b"\n")
            file.write(joined(_objects(chunk, target) + ",")[:-2])
        file.write(b"\n]\n")


def _objects(chunk: pl.DataFrame, target: Target) -> pl.Series:
    return json_objects(list(target.columns), target.zoned(chunk).get_columns())
