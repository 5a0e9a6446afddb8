import pytest

from tests.homes import DATED, dimension, reference
from tests.landing.layouts import QTY, by_table, settled, staged, text_columns

RATED = "select qty * rate as qty from stg.part, main.rates"


def queried(home, sql, path="in/*.csv", staging="replace", **table):
    home.put("part.sql", sql)
    dataset = {"dataset": "query", "connection": "warehouse", "path": "part.sql"}
    staged(home, QTY, path, {"load": staging}, datasets=[dataset], source="query", **table)


def test_a_dependent_gets_live_current_real_rows_and_no_audit_columns(home):
    home.seeds(
        datasets=[{"dataset": "feed", "path": "in/{table}/{date}.csv"}],
        tables=[
            {"table": "dw.part", "source": "feed", "deletes": "missing"},
            {"table": "dw.sale", "source": "feed", "load": "append"},
            {"table": "mart.part", "source": "dw.part", "load": "replace"},
        ],
        columns=[
            *dimension(colour={"scd": "2"}),
            {"table": "dw.sale", "column": "a", **reference("dw.part", "code", as_of="current")},
            {"table": "dw.sale", "column": "b", **reference("dw.part", "other", as_of="current", on_missing="unknown")},
        ],
    )
    home.deliver("in/part/2026-03-01.csv", "code,colour P1,red P2,red")
    home.load("in/sale/2026-03-01.csv", "code,other P8,P9")
    home.load("in/part/2026-03-02.csv", "code,colour P1,blue")
    assert home.rows("code, colour", "mart.part") == [("P1", "blue")]
    assert [name for name in home.query("from mart.part").columns if name[0] != "_"] == ["sk", "code", "colour"]


def test_a_column_that_staging_no_longer_gets_holds_the_dependent(home):
    staged(home, dimension(colour={}), DATED)
    home.load("in/2026-03-01.csv", "code,colour P1,red")
    assert "colour" in home.held("in/2026-03-02.csv", "code,size P1,XL")
    assert home.rows("colour") == [("red",)]


def test_a_column_dropped_from_a_merged_source_is_not_passed_on_stale(home):
    copy = text_columns("dw.part", "code", "colour")
    staged(home, dimension("stg.part", colour={}) + copy, DATED, {"load": "merge"}, load="replace")
    home.load("in/2026-03-01.csv", "code,colour P1,red")
    staged(home, dimension("stg.part") + copy, DATED, {"load": "merge"}, load="replace")
    assert "colour" in home.held("in/2026-03-02.csv", "code,colour P1,blue P2,tan")


@pytest.mark.parametrize(("load", "path"), [("replace", "in/*.csv"), ("append", DATED)])
def test_a_query_follows_a_table_outside_the_catalog(home, load, path):
    home.execute("create table rates as select 2 as rate")
    queried(home, RATED, path, load=load)
    home.load("in/2026-03-01.csv", "qty 1")
    assert home.load() == []
    home.execute("update rates set rate = 3")
    assert len(home.load()) == 1
    assert home.rows("qty") == [(3,)]
    assert home.load() == []


def test_a_change_outside_the_catalog_stays_held_until_it_is_settled(home):
    home.execute("create table rates as select 2 as rate")
    queried(home, RATED, load="replace")
    home.load("in/a.csv", "qty 1")
    home.execute("delete from rates")
    assert "remove 1 of the 1" in home.held()
    with home.loader() as loader:
        assert loader.load("dw.part").hold
    home.accept("dw.part")
    assert home.rows("qty") == []


def test_null_values_apply_to_a_warehouse_query(home):
    home.put("q.sql", "select 'n/a' as code, 'x' as name")
    home.one_table([], "q.sql", {"connection": "warehouse", "null_values": "n/a"}, load="replace")
    home.load()
    assert home.rows("code, name") == [(None, "x")]


def test_a_query_follows_a_run_parameter(home):
    queried(home, "select qty * {rate} as qty from stg.part", load="replace")
    home.deliver("in/a.csv", "qty 1")
    for rate in (2, 3):
        assert home.run(params={"rate": str(rate)}).ok
        assert home.rows("qty") == [(rate,)]


def test_a_query_whose_text_changed_asks_for_a_reload(home):
    queried(home, "select qty from stg.part", load="replace")
    home.load("in/a.csv", "qty 1")
    queried(home, "select qty + 1 as qty from stg.part", load="replace")
    assert home.status("dw.part").tables[0].state == "needs reload"
    home.reload("dw.part")
    assert home.rows("qty") == [(2,)]
    assert settled(home)


@pytest.mark.parametrize("path", ["in/*.csv", "in/*_{date}.csv"])
def test_a_watermark_on_a_query_takes_each_row_once(home, path):
    queried(home, "select qty from stg.part", path, "append", load="append", watermark="qty")
    for name, lines in [("a", "qty 1 2"), ("b", "qty 2 3"), ("c", "qty 4")]:
        home.load(f"in/{name}_2026-03-01.csv", lines)
    expected = [(1,), (2,), (2,), (3,), (4,)]
    assert home.rows("qty") == expected
    home.reload("dw.part")
    assert home.rows("qty") == expected


def test_wildcards_make_a_table_of_each_folder_and_a_row_overrides_one(home):
    home.seeds(
        datasets=[{"dataset": "feed", "path": "in/{table}/*.csv"}],
        tables=[
            {"table": "stg.*", "source": "feed", "load": "replace"},
            {"table": "stg.log", "source": "feed", "load": "append"},
            {"table": "dw.*", "source": "stg.*", "load": "replace"},
        ],
    )
    for name, qty in [("part/1", 1), ("part/2", 2), ("log/1", 3), ("log/2", 4)]:
        home.deliver(f"in/{name}.csv", f"qty {qty}")
    home.load()
    home.load("in/new/1.csv", "qty 5")
    assert [home.rows("qty", f"dw.{name}") for name in ("part", "log", "new")] == [[(2,)], [(3,), (4,)], [(5,)]]


def test_a_failing_source_fails_only_its_own_tables(home):
    home.settings('[connections.erp]\nurl = "sqlite:///absent.sqlite"')
    home.seeds(
        datasets=[{"dataset": "erp", "connection": "erp", "path": "main.part"}, {"dataset": "feed", "path": DATED}],
        tables=[
            {"table": "stg.part", "source": "erp", "load": "replace"},
            {"table": "dw.part", "source": "stg.part", "load": "replace"},
            {"table": "dw.other", "source": "feed", "load": "append"},
        ],
    )
    home.deliver("in/2026-03-01.csv", "qty 1")
    tables = by_table(home.run())
    assert "erp" in tables["stg.part"].failure
    assert tables["dw.part"].waits_for == "stg.part"
    assert tables["dw.other"].ok and home.rows("qty", "dw.other") == [(1,)]
