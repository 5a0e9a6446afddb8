import pytest

from tests.homes import DATED, dimension
from tests.landing.layouts import QTY, dated, joined, settled, staged
from tests.source_databases import scratch_database

DOUBLED = [{**QTY[0], "expression": "cast(qty as int) * 2"}]


@pytest.mark.parametrize(("load", "expected"), [("replace", [4, 6]), ("consolidate", [2, 4, 6])])
def test_the_present_content_is_loaded_again(home, load, expected):
    home.one_table(QTY, "in/{division}/{date}.csv", load=load)
    for name, qty in [(dated("north", 1), 1), (dated("north", 2), 2), (dated("south", 1), 3)]:
        home.load(name, f"qty {qty}")
    home.one_table(DOUBLED, "in/{division}/{date}.csv", load=load)
    home.reload("dw.part")
    assert home.rows("qty") == [(qty,) for qty in expected]
    assert settled(home)


@pytest.mark.parametrize("select", ["stg.part", "dw.part"])
def test_a_dependent_of_an_unchanged_database_gets_its_new_mapping(home, select):
    def declare(columns):
        dataset = {"dataset": "erp", "connection": "erp", "path": "main.part"}
        staged(home, columns, staging={"source": "erp", "load": "merge"}, datasets=[dataset], load="replace")

    with scratch_database("sqlite", home.path) as erp:
        erp.run("create table part (qty integer primary key); insert into part values (1)")
        home.settings(f'[connections.erp]\nurl = "{erp.url}"')
        declare(QTY)
        home.load()
        declare(DOUBLED)
        home.reload(select)
    assert home.rows("qty") == [(2,)]
    assert settled(home)


def test_undated_files_of_two_sources_meet_as_they_did(home):
    joined(home, "in/part/*.csv", "in/kind/*.csv", chain=True)
    home.deliver("in/kind/1.csv", "id,name 1,nut 2,bolt")
    home.load("in/part/1.csv", "code,kind_id P1,1")
    home.load("in/kind/2.csv", "id,name 1,washer 2,screw")
    home.load("in/part/2.csv", "code,kind_id P1,2")
    before = home.rows("*")
    home.reload("dw.part")
    assert home.rows("*") == before
    assert home.rows("sk, kind") == [(1, "nut"), (2, "washer"), (3, "screw")]


def test_rows_with_their_own_times_move_to_the_right_ones(home):
    home.one_table(dimension(colour={"scd": "2"}), changed_at="exported")
    home.load("in/1.csv", "code,colour,at,exported P1,red,2026-03-01,2026-03-08 P1,blue,2026-03-03,2026-03-09")
    home.load("in/2.csv", "code,colour,at,exported P1,tan,2026-03-02,2026-03-10")
    home.one_table(dimension(colour={"scd": "2"}), changed_at="at")
    home.reload("dw.part")
    assert home.versions("colour") == [("blue", 3, None), ("red", 1, 2), ("tan", 2, 3)]


def test_a_reload_reports_no_drift_and_names_each_delivery_by_its_file(home):
    more = [{"table": "mart.part", "source": "dw.part", "load": "append"}]
    staged(home, QTY, DATED, {"load": "append"}, more, load="append")
    home.deliver("in/2026-03-01.csv", "qty 1")
    home.load("in/2026-03-02.csv", "qty,extra 2,x")
    tables = home.reload("stg.part").tables
    assert [load.drift for load in tables[0].loads] == [(), ()]
    assert tables[-1].loads[0].delivery == "dw.part (in/2026-03-01.csv)"
    assert home.rows("qty", "mart.part") == [(1,), (2,)]
