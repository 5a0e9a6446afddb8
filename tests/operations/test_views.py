"""views.csv."""

import pytest

from metaflow_dagster.errors import MetadataError
from tests.homes import DATED, dimension

TOWNS = "select code, town from dw.part_current; -- today's"


def with_view(home, sql=TOWNS, view="report.towns", **town):
    home.one_table(dimension(town={"type": "varchar(5)", "scd": 2, **town}), DATED)
    home.seeds(views=[{"view": view, "sql": sql}])


def test_a_view_is_made_with_its_table_and_follows_its_query(any_home):
    with_view(any_home)
    any_home.load()
    any_home.load("in/2026-03-01.csv", "code,town A,Leeds")
    assert any_home.rows("*", "report.towns") == [("A", "Leeds")]
    any_home.put("towns.sql", "select lower(town) || '%' as town from dw.part")
    with_view(any_home, "towns.sql")
    any_home.plan()
    assert any_home.rows("*", "report.towns") == [("A", "Leeds")]
    any_home.load()
    assert any_home.rows("*", "report.towns") == [("leeds%",)]


def test_a_view_outlives_a_widened_column_and_a_rebuild_with_its_grants(any_home):
    with_view(any_home)
    any_home.load("in/2026-03-01.csv", "code,town A,Leeds")
    if any_home.postgres:
        any_home.execute("grant select on report.towns to pg_monitor")
    with_view(any_home, type="text")
    any_home.load("in/2026-03-02.csv", "code,town A,Sheffield")
    assert any_home.rows("*", "report.towns") == [("A", "Sheffield")]
    assert any_home.rebuild("dw.part").ok
    assert any_home.rows("*", "report.towns") == [("A", "Sheffield")]
    if any_home.postgres:
        assert any_home.query("select has_table_privilege('pg_monitor', 'report.towns', 'select')").item()


def test_a_view_that_cannot_be_made_fails_the_run_but_not_the_load(any_home):
    with_view(any_home, "select twon from dw.part")
    any_home.deliver("in/2026-03-01.csv", "code,town A,Leeds")
    (table,) = any_home.run().tables
    assert "views.csv:2" in table.failure and "twon" in table.failure
    assert any_home.rows("town") == [("Leeds",)]
    with_view(any_home)
    any_home.load()
    assert any_home.rows("town", "report.towns") == [("Leeds",)]


def with_reader(home, path="reader.sql", sql=TOWNS, **town):
    """`mart.town` comes first in tables.csv, and reads `dw.part` only through the view."""
    home.seeds(
        datasets=[{"dataset": "feed", "path": DATED}, {"dataset": "reader", "path": path, "connection": "warehouse"}],
        tables=[{"table": "mart.town", "source": "reader", "load": "replace"}, {"table": "dw.part", "source": "feed"}],
        columns=dimension(town={"scd": 2, **town}),
        views=[{"view": "report.towns", "sql": sql}],
    )


@pytest.mark.parametrize(
    ("path", "query"),
    [
        ("report.towns", ""),
        ("reader.sql", "select 'é' as e, report.towns.town from report.towns where code <> '{left_out}';"),
        ("reader.sql", 'with t as (select * from "report"."towns" a) select t.town from t, report.towns'),
    ],
)
def test_a_table_that_reads_a_view_follows_its_tables_and_its_query(any_home, path, query):
    any_home.put("reader.sql", query)
    with_reader(any_home, path)
    params = {"left_out": "B"} if "{" in query else {}
    assert any_home.catalog().sources("mart.town") == ("dw.part",)
    for day, town in enumerate(["Leeds", "York"], 1):
        any_home.deliver(f"in/2026-03-0{day}.csv", f"code,town A,{town}")
        assert [table for table in any_home.run(params=params).tables if not table.ok] == []
        assert any_home.rows("town", "mart.town") == [(town,)]
    edited = "with p as (select * from dw.part_current) select code, concat(town, '{x}') as town from p"
    with_reader(any_home, path, edited)
    assert any_home.reload("mart.town", params=params).ok
    assert any_home.rows("town", "mart.town") == [("York{x}",)]


def test_a_run_may_give_a_parameter_to_a_query_of_one_table(home):
    home.put("sql/town.sql", "select town from dw.part_current where code = '{wanted}'")
    with_reader(home, "sql/{table}.sql")
    home.deliver("in/2026-03-01.csv", "code,town A,Leeds B,York")
    assert home.run(params={"wanted": "B"}).ok
    assert home.rows("town", "mart.town") == [("York",)]


def test_an_erasure_reaches_a_table_through_a_view(home):
    with_reader(home, "report.towns", "select code, upper(town) as place from dw.part", sensitive="true")
    home.load("in/2026-03-01.csv", "code,town A,Leeds B,York")
    home.erase("dw.part", "A")
    assert home.rows("code, place", "mart.town") == [("A", None), ("B", "YORK")]


def test_a_check_reads_a_view_of_its_own_table_in_the_first_load(any_home):
    with_view(any_home, sensitive="true")
    any_home.seeds(
        checks=[{"table": "dw.part", "check": "north", "sql": "select * from report.towns where code = 'B'"}]
    )
    any_home.load("in/2026-03-01.csv", "code,town A,Leeds")
    reason = any_home.held("in/2026-03-02.csv", "code,town B,Ely")
    assert "north" in reason and "Ely" not in reason


@pytest.mark.parametrize(
    ("view", "sql", "fault"),
    [
        ("report.towns", "select * from dw.prat", "Did you mean 'dw.part'"),
        ("report.towns", "select 1", "reads no table"),
        ("report.towns", "select * from dw.part; drop table dw.part", "2 SQL statements"),
        ("dw.part_current", "select * from dw.part", "name of a table"),
        ("_mfd.towns", "select * from dw.part", "cannot be named"),
    ],
)
def test_validate_refuses_a_bad_view(home, view, sql, fault):
    with_view(home, sql, view)
    with pytest.raises(MetadataError, match=fault):
        home.validate()
