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
