"""Transactions, threads and load ids, on every back end."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from threading import Barrier

import polars as pl
import pytest

from metaflow_dagster.errors import Unavailable
from metaflow_dagster.metadata.column_types import BIGINT, INT, TEXT
from metaflow_dagster.warehouse.schema_changes import AddColumn, CreateTable

ONE = pl.DataFrame({"id": [1]})


@pytest.fixture
def stocked(warehouse):
    warehouse.alter(CreateTable("dw.t", {"id": INT}))
    return warehouse


def test_a_rolled_back_transaction_leaves_nothing(site):
    warehouse = site.open()
    with warehouse.transaction(commit=False):
        with warehouse.transaction():
            warehouse.next_id()
            warehouse.alter(CreateTable("dw.t", {"id": INT}))
            warehouse.insert("dw.t", ONE)
        assert warehouse.count("dw.t") == 1
    assert (warehouse.describe("dw.t"), warehouse.tables()) == (None, [])
    assert site.sql("select schema_name from information_schema.schemata where schema_name in ('dw', '_mfd')") == []


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_error_takes_back_rows_and_columns(stocked, error):
    with pytest.raises(error), stocked.transaction():
        stocked.alter(AddColumn("dw.t", "note", TEXT))
        stocked.insert("dw.t", ONE)
        assert len(stocked.describe("dw.t")) == 2
        raise error
    assert (stocked.count("dw.t"), len(stocked.describe("dw.t"))) == (0, 1)


def test_an_error_in_the_middle_of_a_stream_rolls_back(stocked):
    with pytest.raises(ValueError), stocked.transaction():
        stocked.insert("dw.t", pl.select(id=pl.int_range(700_000)))
        unfinished = stocked.stream("dw.t", {"id": INT})
        next(unfinished)
        raise ValueError
    assert stocked.count("dw.t") == 0


def test_a_value_that_fails_late_in_a_stream_is_an_error_and_not_its_end(warehouse):
    warehouse.alter(CreateTable("dw.t", {"id": BIGINT}))
    warehouse.insert("dw.t", pl.select(id=pl.int_range(2**31 - 700_000, 2**31 + 1)))
    with pytest.raises(Unavailable, match="range"):
        list(warehouse.stream("dw.t", {"id": INT}))
    with pytest.raises(Unavailable, match="range"):
        warehouse.read("dw.t", {"id": INT})
    assert warehouse.count("dw.t") == 700_001


def test_a_failed_statement_is_never_followed_by_a_commit_that_seems_to_work(stocked):
    with pytest.raises(Unavailable, match="committed nothing"), stocked.transaction():
        stocked.insert("dw.t", ONE)
        with suppress(Unavailable):
            stocked.insert("dw.t", pl.DataFrame({"id": [2**40] * 300}))
    stocked.insert("dw.t", ONE)
    assert stocked.count("dw.t") == 1


def test_ids_rise_across_connections(site):
    warehouse = site.open()
    with warehouse.transaction():
        first = warehouse.next_id()
    second = warehouse.next_id()
    site.close()
    assert 0 < first < second < site.open().next_id()


def test_ids_go_on_from_those_of_another_warehouse(site):
    warehouse = site.open()
    with warehouse.transaction():
        warehouse.start_ids_after(2**40)
    site.close()
    assert site.open().next_id() == 2**40 + 1


def test_another_connection_sees_only_what_is_committed(stocked, site):
    with closing(stocked.connect_again()) as other:
        with stocked.transaction():
            stocked.insert("dw.t", ONE)
            stocked.alter(CreateTable("dw.new", {"id": INT}))
            assert other.count("dw.t") == 0
            assert site.is_sql_server or other.describe("dw.new") is None  # whose catalog has no versions
        stocked.alter(AddColumn("dw.t", "note", TEXT))
        assert (other.count("dw.t"), other.count("dw.new"), len(other.describe("dw.t"))) == (1, 0, 2)


def test_threads_load_tables_of_one_new_schema_and_share_a_ledger(warehouse):
    warehouse.prepare(["dw"])
    warehouse.alter(CreateTable("_mfd.loads", {"id": BIGINT}))
    together = Barrier(4, timeout=20)

    def load(number):
        with closing(warehouse.connect_again()) as own, own.transaction():
            own.alter(CreateTable(f"dw.t{number}", {"id": INT}))
            own.insert(f"dw.t{number}", ONE)
            own.insert("_mfd.loads", pl.DataFrame({"id": [own.next_id()]}))
            together.wait()

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(load, range(4)))
    assert warehouse.read("_mfd.loads", {"id": BIGINT})["id"].n_unique() == 4
    assert [warehouse.count(f"dw.t{number}") for number in range(4)] == [1] * 4
