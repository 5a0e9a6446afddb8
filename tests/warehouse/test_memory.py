"""DuckDB's memory limit is low, and must never be what stops a load."""

import os

import pytest

from metaflow_dagster.errors import MetaflowError, Unavailable
from metaflow_dagster.warehouse.duck import memory
from tests.homes import dimension

BIG_QUERY = "select len(list(range::text)) from range(5000000)"


@pytest.fixture
def little(monkeypatch):
    monkeypatch.setattr(memory, "FIRST_MIB", 32)
    return lambda home: (home.path / ".mfd" / "duckdb.memory").exists()


def texts(count, size):
    return "code,body " + " ".join(f"M{n},{os.urandom(size // 2).hex()}" for n in range(count))


def test_long_texts_get_the_memory_that_they_need(home, little):
    home.one_table(dimension(body={}))
    home.load("in/1.csv", texts(60, 1_000_000))
    assert little(home) and home.rows("count(*), min(len(body))") == [(60, 1_000_000)]


def test_undo_data_larger_than_the_limit_needs_no_more(home, little, monkeypatch):
    """The rows are short, since DuckDB holds a whole row group in memory to compress it."""
    monkeypatch.setattr(memory, "FIRST_MIB", 128)
    home.one_table(dimension(body={}), load="replace")
    for number in range(3):
        home.load(f"in/{number}.csv", texts(750_000, 200) if number < 2 else "code,body A,a")
    home.undo("dw.part")
    assert not little(home) and home.rows("count(*), min(len(body))") == [(750_000, 200)]


def test_a_query_that_ran_short_says_to_run_it_again(home, little):
    home.one_table(dimension())
    home.load("in/1.csv", "code A")
    with pytest.raises(Unavailable, match="may now take 128 MiB: run the command again"):
        home.query(BIG_QUERY)
    (home.path / ".mfd" / "duckdb.memory").write_text("2000")
    assert home.query(BIG_QUERY).item() == 5_000_000


def test_nothing_is_promised_past_the_machines_memory(home, little, monkeypatch):
    monkeypatch.setattr(memory, "_machine_mib", lambda: 32)
    home.one_table(dimension())
    home.load("in/1.csv", "code A")
    with pytest.raises(Unavailable, match="all this machine has"):
        home.query(BIG_QUERY)


def test_a_first_plan_that_ran_short_succeeds_the_next_time(home, little, monkeypatch):
    monkeypatch.setattr(memory, "_GROWTH", 32)
    home.one_table(dimension(body={}))
    home.deliver("in/1.csv", texts(60, 1_000_000))
    with pytest.raises(Unavailable, match="run the command again"):
        home.plan()
    assert home.plan().ok


def test_data_that_speaks_of_memory_gets_no_more(home, little):
    home.one_table(dimension())
    home.put("in/1.csv", "code\nOut of Memory Error\n")
    home.load()
    with pytest.raises(MetaflowError, match="Could not convert string 'Out of Memory Error'"):
        home.query("select code::int from dw.part")
    assert not little(home)
