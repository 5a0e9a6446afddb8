"""What a wildcard finds is data, so a name that cannot be taken stops no other table."""

import sqlite3
from contextlib import closing

import pytest

from metaflow_dagster.errors import MetadataError

LAYERS = [
    {"table": "raw.*", "source": "feed", "load": "replace"},
    {"table": "dw.*", "source": "raw.*", "load": "replace"},
]


def troubles(home):
    return {
        table.table: table.failure or table.hold.reason for table in home.run().tables if table.failure or table.hold
    }


def twins(home, *more):
    home.seeds(datasets=[{"dataset": "feed", "path": "in/{table}.csv"}], tables=[*LAYERS, *more])
    home.deliver("in/X.csv", "n 2")
    home.deliver("in/y.csv", "n 3")
    if (home.path / "in/Y.csv").exists():
        pytest.skip("The file system ignores case.")
    home.deliver("in/x.csv", "n 1")


def test_files_that_differ_in_case_hold_their_table_until_one_is_renamed(any_home):
    twins(any_home)
    (any_home.path / "in/X.csv").rename(any_home.path / "X.csv")
    any_home.load()
    (any_home.path / "X.csv").rename(any_home.path / "in/X.csv")
    any_home.deliver("in/x.csv", "n 4")
    any_home.deliver("in/y.csv", "n 5")
    assert "in/X.csv and in/x.csv would load into one table" in any_home.held()
    assert [any_home.rows("n", table) for table in ("dw.x", "dw.y")] == [[(1,)], [(5,)]]
    (any_home.path / "in/X.csv").rename(any_home.path / "in/z.csv")
    any_home.load()
    assert [any_home.rows("n", table) for table in ("dw.x", "dw.z")] == [[(4,)], [(2,)]]


def test_rows_of_their_own_settle_files_that_differ_in_case(home):
    twins(home)
    assert [table.table for table in home.plan().tables if table.hold] == list(troubles(home)) == ["raw.X"]
    assert home.rows("n", "dw.y") == [(3,)]
    row = {"source": "feed", "load": "replace"}
    twins(
        home, {"table": "raw.X", "parameters": "table=X", **row}, {"table": "raw.low", "parameters": "table=x", **row}
    )
    home.load()
    assert [home.rows("n", table) for table in ("dw.X", "dw.low")] == [[(2,)], [(1,)]]


def test_a_found_table_that_the_seeds_cannot_take_is_refused_alone(home):
    def create(*tables):
        with closing(sqlite3.connect(home.path / "erp.sqlite")) as erp:
            erp.executescript("".join(f"create table {table};" for table in tables))

    home.settings('[connections.erp]\nurl = "sqlite:///erp.sqlite"\n')
    home.seeds(
        datasets=[{"dataset": "erp", "path": "main.{table}", "connection": "erp"}],
        tables=[{"table": "dw.*", "source": "erp", "deletes": "missing"}],
    )
    create('"*" (n int primary key)')
    with pytest.raises(MetadataError, match="Rename it there"):
        home.run()
    create(*(f"{name} (n int primary key)" for name in ("a", "a_current", "z")))
    for _ in range(2):
        reasons = troubles(home)["dw.*"].splitlines()
        assert sorted(reason.split("'")[2] for reason in reasons) == ["*", "a_current"]
        assert set(home.catalog().tables) == {"dw.a", "dw.z"} and home.rows("n", "dw.z") == []
