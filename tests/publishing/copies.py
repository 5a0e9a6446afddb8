"""Reads published copies, and compares them with their tables."""

import polars as pl
from deltalake import DeltaTable
from polars.testing import assert_frame_equal


def read_delta(place, **options):
    table = DeltaTable(place, **options)
    assert table.protocol().min_reader_version == 1
    return pl.DataFrame(table.scan())


def assert_equal(copy, table):
    """A copy's timestamps say that they are UTC."""
    copy = copy.with_columns(pl.col(pl.Datetime(time_zone="UTC")).dt.replace_time_zone(None))
    assert_frame_equal(copy, table, check_row_order=False, check_exact=True)


def commits(place):
    """The mode of each commit that wrote rows, oldest first."""
    history = reversed(list(DeltaTable(place).history()))
    return [each["operationParameters"]["mode"] for each in history if "mode" in each["operationParameters"]]
