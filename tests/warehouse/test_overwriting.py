"""`Warehouse.overwrite`, which DuckDB may carry out as a delete and an insert."""

import polars as pl
import pytest

from metaflow_dagster.metadata.column_types import BIGINT, TEXT
from metaflow_dagster.warehouse.schema_changes import CreateTable

COLUMNS = {"id": BIGINT, "size": BIGINT, "name": TEXT}


def rows(count, mark=0):
    number = pl.int_range(count, dtype=pl.Int64)
    return pl.select(id=number, size=number + mark, name=(number + mark).cast(pl.String))


@pytest.mark.parametrize("count", [3, 50])
def test_overwriting_changes_just_the_rows_given(warehouse, count):
    warehouse.alter(CreateTable("dw.part", COLUMNS))
    warehouse.insert("dw.part", rows(60))
    warehouse.overwrite("dw.part", rows(count, 7), ["id"], ["size", "name"])
    assert warehouse.read("dw.part", COLUMNS).sort("id").equals(pl.concat([rows(count, 7), rows(60).slice(count)]))


def test_overwritten_rows_do_not_pile_up(duck):
    warehouse = duck.open()
    warehouse.alter(CreateTable("dw.part", COLUMNS))
    warehouse.insert("dw.part", rows(600_000))
    for turn in range(1, 13):
        duck.close()
        scattered = rows(600_000, turn).filter(pl.col("id") % 10 == turn % 10)
        duck.open().overwrite("dw.part", scattered, ["id"], ["size", "name"])
    assert duck.sql("select estimated_size < 900000 from duckdb_tables()") == [(True,)]
