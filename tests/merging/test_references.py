import pytest

from metaflow_dagster.errors import Refused
from tests.homes import dimension, reference


def star(home, *columns, dated=(), **tables):
    names = list(dict.fromkeys(column["table"] for rows in columns for column in rows))
    home.seeds(
        datasets=[
            {"dataset": "feed", "path": "in/{table}/*.csv"},
            {"dataset": "dated", "path": "in/{table}/{date}.csv"},
        ],
        tables=[
            {"table": name, "source": "dated" if name[3:] in dated else "feed", **tables.get(name[3:], {})}
            for name in names
        ],
        columns=[column for rows in columns for column in rows],
    )


def shops(home, part=None, **cells):
    star(home, dimension("dw.shop", town={}), dimension(shop_sk=reference("dw.shop", "shop", **cells)), part=part or {})
    home.deliver("in/shop/1.csv", "code,town S1,Ayr")


def test_an_inferred_member_is_filled_in_place(any_home):
    shops(any_home)
    loads = any_home.load("in/part/1.csv", "code,shop A,S9 B,S1 C, D,S9")
    assert loads[-1].counts.inferred == 1
    assert any_home.rows("code, shop_sk") == [("A", 2), ("B", 1), ("C", None), ("D", 2)]
    any_home.load("in/shop/2.csv", "code,town S5,Rye S9,Ely")
    assert any_home.rows("sk, town, _is_inferred", "dw.shop") == [
        (1, "Ayr", False),
        (2, "Ely", False),
        (3, "Rye", False),
    ]


def test_a_new_reference_to_a_missing_parent_is_not_taken_for_the_null_that_is_stored(home):
    shops(home)
    home.load("in/part/1.csv", "code,shop A,")
    home.load("in/part/2.csv", "code,shop A,S9")
    assert home.rows("shop_sk") == [(2,)]


def test_an_unknown_parent_is_found_when_the_row_comes_again(any_home):
    shops(any_home, on_missing="unknown")
    any_home.load("in/part/1.csv", "code,shop A,S9 B,")
    assert any_home.rows("shop_sk") == [(-1,), (-1,)]
    any_home.deliver("in/shop/2.csv", "code,town S9,Ely")
    any_home.load("in/part/2.csv", "code,shop A,S9 B,")
    assert any_home.rows("code, shop_sk") == [("A", 2), ("B", -1)]
    assert any_home.rows("sk", "dw.shop") == [(-1,), (1,), (2,)]


def test_reject_makes_a_bad_row_and_infers_nothing(home):
    shops(home, on_missing="reject")
    assert "in/part/1.csv:3: 'shop_sk' refers to 'S9'" in home.held("in/part/1.csv", "code,shop A,S1 B,S9")
    home.accept("dw.part")
    assert (home.rows("code"), home.rows("code", "dw.shop")) == ([("A",)], [("S1",)])


def test_a_bad_row_infers_no_parent(home):
    shops(home, part={"max_rejects": "2"})
    home.load("in/part/1.csv", "code,shop A,S8 A,S9")
    assert home.rows("code", "dw.shop") == [("S1",)]


def test_a_flood_of_missing_parents_is_held_until_accepted(home):
    shops(home)
    assert "11 of the 11" in home.held("in/part/1.csv", "code,shop " + " ".join(f"P{n},T{n}" for n in range(11)))
    assert home.accept("dw.part").ok
    assert home.rows("count(*)", "dw.shop") == [(12,)]


def test_no_snapshot_deletes_an_inferred_or_the_unknown_member(home):
    columns = dimension(a_sk=reference("dw.shop", "a"), b_sk=reference("dw.shop", "b", on_missing="unknown"))
    star(home, dimension("dw.shop"), columns, shop={"deletes": "missing"})
    home.deliver("in/shop/1.csv", "code S1")
    home.load("in/part/1.csv", "code,a,b A,S8,S9")
    home.load("in/shop/2.csv", "code S1 S2")
    assert home.rows("count(*)", "dw.shop", "_is_deleted") == [(0,)]


@pytest.mark.parametrize(
    ("on_missing", "expected"),
    [
        ("infer", [(1, "A", 2), (2, "B", 4), (3, "C", None), (4, "X", None)]),
        ("unknown", [(-1, None, None), (1, "A", 2), (2, "B", -1), (3, "C", -1)]),
        ("reject", [(1, "C", None)]),
    ],
)
def test_rows_refer_to_later_rows_of_their_own_delivery(any_home, on_missing, expected):
    any_home.one_table(dimension(boss_sk=reference("dw.part", "boss", on_missing=on_missing)), max_rejects="2")
    any_home.load("in/1.csv", "code,boss A,B B,X C,")
    assert any_home.rows("sk, code, boss_sk") == expected


def test_a_long_chain_within_one_delivery_is_no_flood(home):
    home.one_table(dimension(boss_sk=reference("dw.part", "boss")))
    home.load("in/1.csv", "code,boss " + " ".join(f"E{n},E{(n + 1) % 40}" for n in range(40)))
    assert home.rows("count(*)", where="boss_sk = sk % 40 + 1 and not _is_inferred") == [(40,)]


def test_tables_that_refer_to_each_other(any_home):
    team = dimension("dw.team", lead_sk=reference("dw.person", "lead"))
    star(any_home, team, dimension("dw.person", team_sk=reference("dw.team", "team")))
    any_home.deliver("in/team/1.csv", "code,lead " + " ".join(f"T{n},P{n}" for n in range(12)))
    any_home.load("in/person/1.csv", "code,team " + " ".join(f"P{n},T{n}" for n in range(12)))
    joined = "dw.team t join dw.person p on p.sk = lead_sk and t.sk = team_sk"
    assert any_home.rows("count(*)", joined, "not p._is_inferred") == [(12,)]


def nested(home, **firm):
    as_of = {"as_of": "current"} if firm else {}
    unit = dimension("dw.unit", firm_sk=reference("dw.firm", "firm", key="business", **as_of), size={})
    parts = dimension(unit_sk=reference("dw.unit", "unit + firm"))
    star(home, dimension("dw.firm", town=firm), unit, parts, dated=["firm"])


def test_a_parent_and_its_own_parent_are_both_inferred(home):
    nested(home)
    home.load("in/part/1.csv", "code,unit,firm A,U1,F1 B,U1,F2 C,U1,")
    assert home.rows("code, unit_sk") == [("A", 1), ("B", 2), ("C", 3)]
    assert home.rows("sk, firm_sk", "dw.unit") == [(1, 1), (2, 2), (3, None)]


def test_a_reference_in_a_business_key_compares_by_member(any_home):
    nested(any_home, scd="2")
    any_home.deliver("in/firm/2026-03-01.csv", "code,town F1,Ayr")
    any_home.load("in/unit/1.csv", "code,firm,size U1,F1,big")
    any_home.load("in/firm/2026-03-02.csv", "code,town F1,Rye")
    any_home.deliver("in/unit/2.csv", "code,firm,size U1,F1,small")
    any_home.load("in/part/1.csv", "code,unit,firm A,U1,F1")
    assert any_home.rows("sk, firm_sk, size", "dw.unit") == [(1, 2, "small")]
    assert any_home.rows("unit_sk") == [(1,)]


def test_a_corrected_reference_never_versions_the_child(home):
    parts = dimension(shop_sk=reference("dw.shop", "shop", scd="2", as_of="current"))
    star(home, dimension("dw.shop", town={"scd": "2"}), parts, dated=["shop"])
    home.deliver("in/shop/2026-03-01.csv", "code,town S1,Ayr")
    home.load("in/part/1.csv", "code,shop A,S1")
    (load,) = home.load("in/shop/2026-03-02.csv", "code,town S1,Rye")
    assert load.counts.corrected == 1
    assert home.load("in/part/2.csv", "code,shop A,S1")[0].counts.ignored == 1
    assert home.rows("sk, shop_sk") == [(1, 2)]


def test_a_parent_with_no_surrogate_key_is_held_by_its_business_key(home):
    days = [{"table": "dw.day", "column": "id", "type": "int", "key": "business"}]
    star(home, days, dimension(day_id={"type": "int", "references": "dw.day", "source": "day"}))
    home.deliver("in/day/1.csv", "id 20260301")
    home.load("in/part/1.csv", "code,day A,20260301 B,20260302")
    assert home.rows("day_id") == [(20260301,), (20260302,)]
    assert home.rows("id, _is_inferred", "dw.day") == [(20260301, False), (20260302, True)]


def test_plan_shows_the_version_that_a_run_stores(home):
    parts = dimension(shop_sk=reference("dw.shop", "shop", as_of="current"))
    star(home, dimension("dw.shop", town={"scd": "2"}), parts, dated=["shop"])
    home.deliver("in/shop/2026-03-01.csv", "code,town S1,Ayr")
    home.deliver("in/shop/2026-03-02.csv", "code,town S1,Rye")
    home.deliver("in/part/1.csv", "code,shop A,S1")
    assert home.plan().tables[-1].loads[0].examples[0].after == {"sk": 1, "code": "A", "shop_sk": 2}
    assert not (home.path / "warehouse.duckdb").exists()


def test_undo_refuses_to_strand_a_reference(any_home):
    shops(any_home)
    any_home.load("in/part/1.csv", "code,shop A,S1 B,S9")
    with pytest.raises(Refused, match=r"mfd undo dw\.part"):
        any_home.undo("dw.shop")
    any_home.undo("dw.part")
    any_home.undo("dw.shop")
    assert any_home.rows("sk, code, _is_inferred", "dw.shop") == [(2, "S9", True)]


def test_undo_refuses_to_bring_back_a_reference_to_a_member_that_is_gone(home):
    shops(home)
    home.deliver("in/shop/2.csv", "code,town S2,Rye")
    home.load("in/part/1.csv", "code,shop A,S2")
    home.load("in/part/2.csv", "code,shop A,S1")
    home.undo("dw.shop")
    with pytest.raises(Refused, match=r"dw\.shop has lost"):
        home.undo("dw.part")
    assert home.rows("shop_sk") == [(1,)]


def test_a_member_that_is_deleted_as_it_appears_can_still_be_referred_to(home):
    columns = dimension(boss_sk=reference("dw.part", "boss", scd="2", as_of="current"))
    home.one_table(columns, path="in/{date}_*.csv", deletes="op = 'D'")
    home.load("in/2026-03-01_b.csv", "code,boss,op B,,D")
    home.load("in/2026-03-01_a.csv", "code,boss,op A,B,I B,,I")
    assert home.rows("sk, code, boss_sk, _is_inferred") == [(1, "A", 2, False), (2, "B", None, True)]
