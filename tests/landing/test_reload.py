import pytest

from metaflow_dagster.errors import Refused
from tests.homes import DATED, dimension, reference
from tests.landing.layouts import QTY, dated, day, settled, staged

WRONG, RIGHT = dimension(colour={"scd": "2", "source": "size"}), dimension(colour={"scd": "2"})
KEYED = [{"table": "dw.part", "column": "sk", "type": "bigint", "key": "surrogate"}, *QTY]


def three_days(home):
    for number, colour in enumerate(["red", "blue", "tan"], 1):
        home.deliver(f"in/2026-03-0{number}.csv", f"code,colour,size P1,{colour},XL")
    home.load()


def star(home, parts=RIGHT, as_of="sold", **sale):
    home.seeds(
        datasets=[{"dataset": "feed", "path": "in/{table}/{date}.csv"}],
        tables=[{"table": "dw.part", "source": "feed"}, {"table": "dw.sale", "source": "feed", "load": "append"}],
        columns=[
            *parts,
            {"table": "dw.sale", "column": "sold", "type": "date"},
            {"table": "dw.sale", "column": "a", **reference("dw.part", "code", as_of=as_of), **sale},
            {"table": "dw.sale", "column": "b", **reference("dw.part", "other", as_of=as_of, on_missing="unknown")},
        ],
    )


def sell(home):
    home.deliver(dated("part", 1), "code,colour,size P1,red,XL P2,tan,S")
    home.deliver(dated("part", 2), "code,colour,size P1,blue,XL")
    home.load(dated("sale", 3), "sold,code,other 2026-03-01,P1,P2 2026-03-02,P1,P8 2026-03-03,P9,P1")


def sold_colours(home):
    return home.rows("sold, p.code, colour", "dw.sale left join dw.part p on p.sk = a")


def test_from_leaves_earlier_deliveries_as_they_were_and_does_not_need_them(any_home):
    any_home.one_table(WRONG, DATED)
    three_days(any_home)
    (any_home.path / "in/2026-03-01.csv").unlink()
    any_home.one_table(RIGHT, DATED)
    any_home.reload("dw.part", day(2))
    assert any_home.versions("sk, colour") == [(1, "XL", 1, 2), (2, "blue", 2, 3), (3, "tan", 3, None)]
    assert settled(any_home)


def test_swapped_sources_are_seen_as_another_mapping(home):
    home.one_table(dimension(colour={"source": "size"}, size={"source": "colour"}), DATED)
    three_days(home)
    home.one_table(dimension(colour={}, size={}), DATED)
    assert home.status().tables[0].state == "needs reload"


def test_a_wrong_business_key_leaves_its_members_deleted(home):
    columns = dimension(colour={})
    home.one_table([{**row, "source": "size"} if row["column"] == "code" else row for row in columns], DATED)
    three_days(home)
    home.one_table(columns, DATED)
    home.reload("dw.part")
    assert home.rows("sk, code, _is_deleted") == [(1, "XL", True), (2, "P1", False)]


def test_quarantined_rows_come_in_once_the_metadata_can_read_them(any_home):
    def sold(**cells):
        any_home.one_table(
            [*KEYED, {**QTY[0], "column": "sold", "type": "date", **cells}], load="append", max_rejects=1
        )

    sold()
    any_home.load("in/a.csv", "qty,sold 1,03/04/2026 2,25/04/2026")
    sold(format="%d/%m/%Y")
    any_home.reload("dw.part")
    assert any_home.rows("sk, qty") == [(1, 2), (2, 1)]
    assert any_home.rejects() == ()


def test_references_follow_the_repaired_history(any_home):
    star(any_home, WRONG)
    sell(any_home)
    star(any_home)
    any_home.reload("dw.part")
    assert [row[1:] for row in sold_colours(any_home)] == [("P1", "red"), ("P1", "blue"), ("P9", None)]


def test_a_wrong_reference_is_repaired(home):
    star(home, source="other")
    sell(home)
    star(home)
    home.reload("dw.sale")
    assert [row[1:] for row in sold_colours(home)] == [("P1", "red"), ("P1", "blue"), ("P9", None)]


@pytest.mark.parametrize("versioned", [False, True])
def test_a_dropped_parent_comes_back_with_its_keys_and_its_inferred_and_unknown_members(any_home, versioned):
    star(any_home, RIGHT if versioned else dimension(colour={}), "sold" if versioned else "")
    sell(any_home)
    columns = "sk, code, colour, _is_inferred" + ", _valid_from, _valid_to" * versioned
    parts, sales = any_home.rows(columns), any_home.rows("*", "dw.sale")
    any_home.execute("drop table dw.part cascade")
    any_home.reload("dw.part")
    assert (any_home.rows(columns), any_home.rows("*", "dw.sale")) == (parts, sales)
    any_home.load(dated("part", 4), "code,colour P5,red")
    assert any_home.rows("sk", where="code = 'P5'") == [(parts[-1][0] + 1,)]


def test_a_whole_dropped_star_comes_back(home):
    star(home)
    sell(home)
    before = home.rows("sk, code, colour"), home.rows("sold, a, b", "dw.sale")
    home.execute("drop schema dw cascade")
    home.reload("dw.*")
    assert (home.rows("sk, code, colour"), home.rows("sold, a, b", "dw.sale")) == before


@pytest.mark.parametrize("table", ["stg.part", "dw.part"])
def test_a_dropped_table_is_rebuilt_through_staging(home, table):
    staged(home, RIGHT, DATED)
    three_days(home)
    before = home.versions("sk, colour")
    home.execute(f"drop table {table} cascade")
    home.reload(table)
    assert (home.versions("sk, colour"), home.rows("colour", "stg.part")) == (before, [("tan",)])


def test_a_dropped_table_is_never_rebuilt_in_part_in_silence(home):
    home.one_table(RIGHT, DATED)
    three_days(home)
    home.execute("drop table dw.part cascade")
    with pytest.raises(Refused, match="Leave out --from"):
        home.reload("dw.part", day(9))
    assert "still lacks" in home.reload("dw.part", day(3)).tables[0].loads[-1].notes[-1]
    home.reload("dw.part")
    assert home.versions("colour") == [("blue", 2, 3), ("red", 1, 2), ("tan", 3, None)]


def test_a_file_that_grew_is_reloaded_in_the_same_steps(home):
    staged(home, RIGHT, "in/*.csv", {"load": "append"})
    home.load("in/a.csv", "code,colour P1,red")
    home.load("in/b.csv", "code,colour P1,tan")
    home.load("in/a.csv", "code,colour P1,red P1,blue")
    before = home.rows("sk, colour, _valid_from, _valid_to")
    for since in (None, before[1][2]):
        home.reload("stg.part", since)
        assert home.rows("sk, colour, _valid_from, _valid_to") == before
    home.load("in/a.csv", "code,colour P1,red P1,blue P2,grey")
    assert home.rows("colour", "stg.part") == [("blue",), ("grey",), ("red",), ("tan",)]


def test_an_accepted_copy_is_reloaded_with_its_keys(home):
    home.one_table(KEYED, load="append")
    home.load("in/a.csv", "qty 1 2")
    home.held("in/b.csv", "qty 1 2")
    home.accept("dw.part")
    home.reload("dw.part")
    assert home.rows("sk, qty") == [(1, 1), (2, 2), (3, 1), (4, 2)]


def test_what_a_dependent_skipped_stays_skipped(home):
    staged(home, dimension(qty={"type": "int"}), DATED)
    home.deliver("in/2026-03-01.csv", "code,qty P1,many")
    home.held("in/2026-03-02.csv", "code,qty P2,2")
    home.skip("dw.part")
    home.load()
    home.reload("dw.part")
    assert home.rows("code") == [("P2",)]
    assert settled(home)


def test_new_and_held_files_are_left_to_the_next_run(home):
    home.one_table(QTY, DATED, load="append")
    home.load("in/2026-03-02.csv", "qty 2")
    home.held("in/2026-03-01.csv", "qty many")
    home.deliver("in/2026-03-03.csv", "qty 3")
    home.reload("dw.part")
    assert home.rows("qty") == [(2,)]
    assert home.status().tables[0].hold.delivery == "in/2026-03-01.csv"


def test_a_dependent_added_later_gets_the_whole_history(home):
    staged(home, RIGHT, DATED, active="false")
    three_days(home)
    staged(home, RIGHT, DATED)
    home.load()
    home.reload("dw.part")
    assert home.versions("colour") == [("blue", 2, 3), ("red", 1, 2), ("tan", 3, None)]


def test_a_source_that_keeps_no_past_gives_its_present_content_and_says_so(home):
    staged(home, dimension("stg.part", colour={}, size={}) + WRONG, DATED, {"load": "merge"})
    three_days(home)
    staged(home, dimension("stg.part", colour={}, size={}) + RIGHT, DATED, {"load": "merge"})
    assert "only its present content" in home.reload("dw.part").tables[-1].loads[-1].notes[-1]
    assert home.versions("colour") == [("XL", 1, 3), ("tan", 3, None)]


@pytest.mark.parametrize(("content", "reason"), [(None, "which is gone"), ("code,size P1,XL", "colour")])
def test_a_refusal_changes_nothing(any_home, content, reason):
    def everything():
        return [any_home.rows("*", table) for table in ("stg.part", "dw.part", "_mfd.loads", "_mfd.holds")]

    staged(any_home, WRONG, DATED)
    three_days(any_home)
    staged(any_home, RIGHT, DATED)
    before = everything()
    (any_home.path / "in/2026-03-03.csv").unlink()
    if content:
        any_home.deliver("in/2026-03-03.csv", content)
    with pytest.raises(Refused, match=reason):
        any_home.reload("dw.part")
    assert everything() == before


@pytest.mark.parametrize("path", [DATED, "in/*.csv"])
def test_a_file_whose_loaded_content_is_gone_is_named(home, path):
    home.one_table(dimension(qty={"type": "int"}), path)
    home.load("in/2026-03-01.csv", "code,qty P1,1")
    home.held("in/2026-03-01.csv", "code,qty P1,many")
    home.skip("dw.part")
    with pytest.raises(Refused, match=r"2026-03-01\.csv as it was then"):
        home.reload("dw.part")
