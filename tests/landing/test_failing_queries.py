"""A warehouse query that fails holds its table, and mending the input lifts the hold."""

import sqlite3
from contextlib import closing

import pytest

from metaflow_dagster.errors import MetaflowError
from metaflow_dagster.metadata.sql import may_read
from tests.landing.layouts import text_columns

CAST = "select cast(qty as int) as qty from stg.part"


def queried(home, sql=CAST, source=None, columns=None):
    home.put("sql/part.sql", sql)
    home.seeds(
        datasets=[
            {"dataset": "feed", "path": "in/{date}.csv", **(source or {})},
            {"dataset": "query", "connection": "warehouse", "path": "sql/{table}.sql"},
        ],
        tables=[
            {"table": "stg.part", "source": "feed", "load": "replace"},
            {"table": "dw.part", "source": "query", "load": "replace"},
        ],
        columns=columns or text_columns("stg.part", "qty"),
    )


@pytest.mark.parametrize(("path", "name"), [("in/{date}.csv", "in/2026-03-01.csv"), ("in/*.csv", "in/a.csv")])
def test_mending_a_file_lifts_the_hold(any_home, path, name):
    queried(any_home, source={"path": path})
    reason = any_home.held(name, "qty n/a")
    assert reason.startswith("sql/part.sql: the query fails on a value") and "n/a" in reason
    assert [table.state for table in any_home.status().tables] == ["loaded", "held"]
    any_home.load(name, "qty 6")
    assert any_home.rows("qty") == [(6,)]


def test_mending_a_database_lifts_the_hold(any_home):
    def erp(sql):
        with closing(sqlite3.connect(any_home.path / "erp.sqlite")) as connection:
            connection.executescript(sql)

    any_home.settings('[connections.erp]\nurl = "sqlite:///erp.sqlite"')
    queried(any_home, source={"connection": "erp", "path": "main.item"})
    erp("create table item(qty text); insert into item values ('n/a')")
    assert "n/a" in any_home.held()
    erp("update item set qty = '6'")
    any_home.load()
    assert any_home.rows("qty") == [(6,)]


def test_mending_a_table_outside_the_seeds_lifts_the_hold(any_home):
    any_home.execute("create schema own; create table own.rate as select '2' as rate")
    queried(any_home, "select cast(qty as int) * cast(rate as int) as qty from stg.part, own.rate")
    any_home.load("in/2026-03-01.csv", "qty 3")
    any_home.execute("update own.rate set rate = 'two'")
    assert "two" in any_home.held()
    any_home.execute("update own.rate set rate = '2'")
    any_home.load()
    assert any_home.rows("qty") == [(6,)] and any_home.status().ok


def test_a_mistake_in_the_text_names_the_file(any_home):
    queried(any_home, "select qyt from stg.part")
    assert any_home.held("in/2026-03-01.csv", "qty 3").startswith("sql/part.sql: The query cannot be run")
    queried(any_home)
    any_home.load()
    assert any_home.rows("qty") == [(3,)]


@pytest.mark.parametrize(("marked", "shown"), [("stg.part qty", False), ("dw.part qty", False), ("stg.part to", True)])
def test_a_value_that_may_be_sensitive_is_masked(any_home, marked, shown):
    columns = [*text_columns("stg.part", "qty", "to"), {"table": "dw.part", "column": "qty", "type": "int"}]
    queried(any_home, columns=[{**c, "sensitive": marked == f"{c['table']} {c['column']}"} for c in columns])
    reason = any_home.held("in/2026-03-01.csv", "qty,to Smith,x")
    assert ("Smith" in reason, "***" in reason) == (shown, not shown)


@pytest.mark.parametrize(
    ("sql", "reads"),
    [
        ("select a, count(*) from s.t group by a", False),
        ("select a from s.t where Pin > 0", True),
        ("select a from s.t join s.u using (pin)", True),
        ("select a from s.t natural join s.u", True),
        ("select t.* from s.t", True),
        ("from s.t", True),
        ("select cast(t as int) from s.t", True),
        ("select #2 from s.t", True),
        ("select columns('p.*') from s.t", True),
        ("select b from s.t as x(a, b)", True),
    ],
)
def test_a_column_can_be_read_without_being_named(sql, reads):
    assert may_read(sql, "duckdb", "pin") == reads


def test_plan_and_reload_name_the_file_and_change_nothing(any_home):
    queried(any_home, "select qty from stg.part")
    any_home.load("in/2026-03-01.csv", "qty n/a")
    queried(any_home)
    with pytest.raises(MetaflowError, match=r"sql/part\.sql: .*n/a"):
        any_home.reload("dw.part")
    any_home.deliver("in/2026-03-02.csv", "qty none")
    try:
        reason = any_home.plan().tables[-1].hold.reason
    except MetaflowError as error:  # DuckDB cannot go on with the plan's transaction
        reason = str(error)
    assert reason.startswith("sql/part.sql") and "none" in reason
    assert any_home.rows("qty") == [("n/a",)]
