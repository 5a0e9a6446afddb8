import pytest

from tests.homes import DATED, dimension

TRACKED = {"scd": "2"}


def test_a_rename_and_a_wider_type_reach_the_journal_and_undo(any_home):
    home = any_home
    home.one_table(dimension(town=TRACKED, size={"type": "int"}), path=DATED)
    home.load("in/2026-03-01.csv", "code,town,size A,Ayr,1")
    home.load("in/2026-03-05.csv", "code,town,size A,Rye,2")
    renamed = {**TRACKED, "source": "town", "renamed_from": "town"}
    home.one_table(dimension(city=renamed, size={"type": "decimal(12,1)"}), path=DATED)
    home.load("in/2026-03-03.csv", "code,town,size A,Ely,0.5")
    assert home.versions("city, size") == [("Ayr", 2, 1, 3), ("Ely", 2, 3, 5), ("Rye", 2, 5, None)]
    home.undo("dw.part")
    home.undo("dw.part")
    assert home.versions("city, size") == [("Ayr", 1, 1, None)]


def test_new_metadata_takes_effect_with_no_delivery(any_home):
    any_home.one_table(dimension(town={}))
    any_home.load("in/1.csv", "code,town A,Ayr")
    any_home.settings('[audit_columns]\nis_deleted = "gone"\n')
    any_home.one_table(dimension(city={"renamed_from": "town"}, size={"description": "In metres"}), deletes="missing")
    any_home.load()
    assert any_home.rows("city, size, gone", "dw.part_current") == [("Ayr", None, False)]
    assert any_home.load() == []


@pytest.mark.parametrize(
    ("columns", "table", "says"),
    [
        (dimension(town={"type": "varchar(2)", **TRACKED}), {}, "could lose stored values"),
        (dimension(town={"type": "int", **TRACKED}), {}, "could lose stored values"),
        (dimension(key="code town"), {}, "business key"),
        (dimension(town={}), {}, "kept the history of 'town'"),
        (dimension(town=TRACKED)[1:], {}, "surrogate key"),
        (dimension(town={}), {"load": "replace"}, "lose or double"),
    ],
)
def test_a_change_that_could_lose_data_is_refused(home, columns, table, says):
    home.one_table(dimension(town={"type": "varchar(9)", **TRACKED}))
    home.load("in/1.csv", "code,town A,Ayr")
    before = home.rows("*")
    home.one_table(columns, **table)
    assert says in home.held()
    assert says in home.held("in/2.csv", "code,town A,12")
    assert home.rows("*") == before


def test_versions_that_differ_only_in_a_dropped_column_stay_apart(home):
    home.one_table(dimension(town=TRACKED, size=TRACKED), path=DATED)
    home.load("in/2026-03-01.csv", "code,town,size A,Ayr,S")
    home.load("in/2026-03-02.csv", "code,town,size A,Ayr,L")
    home.one_table(dimension(town=TRACKED), path=DATED)
    home.load("in/2026-03-05.csv", "code,town A,Rye")
    home.load("in/2026-03-04.csv", "code,town A,Ely")
    assert home.versions("sk, size") == [(1, "S", 1, 2), (2, "L", 2, 4), (3, None, 5, None), (4, None, 4, 5)]


def test_a_dated_table_that_becomes_versioned_gets_its_whole_history(any_home):
    home = any_home
    home.one_table(dimension(town={}), path=DATED, deletes="missing")
    home.load("in/2026-03-01.csv", "code,town A,Ayr B,Ely C,Ash")
    home.load("in/2026-03-02.csv", "code,town A,Rye B,Ely")
    home.one_table(dimension(town=TRACKED), path=DATED, deletes="missing")
    home.load()
    expected = [("A", "Ayr", 1, 2), ("A", "Rye", 2, None), ("B", "Ely", 1, None), ("C", "Ash", 1, 2)]
    assert home.versions("code, town") == expected
    home.load("in/2026-03-03.csv", "code,town A,Rye B,Ely")
    assert home.versions("code, town") == expected


def test_an_undated_table_that_becomes_versioned_starts_from_what_it_has(home):
    home.one_table(dimension(town={}))
    home.load("in/1.csv", "code,town A,Ayr B,Ely")
    home.one_table(dimension(town=TRACKED))
    home.load("in/2.csv", "code,town A,Rye B,Ely")
    assert home.rows("sk, town, _is_current, _valid_from = _inserted") == [
        (1, "Ayr", False, True),
        (2, "Ely", True, True),
        (3, "Rye", True, True),
    ]


def test_plain_values_are_never_taken_for_keys(home):
    home.one_table(dimension(boss={"type": "bigint"}))
    home.load("in/1.csv", "code,boss 7,9 9,")
    home.one_table(dimension(boss={"references": "dw.part", "type": "bigint"}))
    assert "plain values" in home.held()
    home.rebuild("dw.part")
    assert home.rows("sk, boss") == [(1, 2), (2, None)]
