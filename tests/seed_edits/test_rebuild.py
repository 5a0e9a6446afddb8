"""`rebuild`, for the edits that a table cannot be altered to."""

import pytest

from metaflow_dagster.errors import Refused
from tests.homes import DATED, ScratchHome, dimension, scratch_postgres
from tests.seed_edits.small_star import TRACKED, follow_remedies, sold, star, status


def loaded_star(home):
    star(home, dimension(site={}, town=TRACKED), as_of="sold")
    home.deliver("in/2026-03-01.csv", "code,site,town B,n,Ely A,n,Ayr")
    home.deliver("in/2026-03-05.csv", "code,site,town A,n,Rye")
    home.load("sales/2026-03-06.csv", "id,sold,code,site 1,2026-03-03,A,n 2,2026-03-06,A,n 3,2026-03-06,C,n")


def test_under_the_same_seeds_it_changes_nothing(any_home):
    loaded_star(any_home)
    before = any_home.versions("sk, code, town"), sold(any_home, "sk")
    any_home.rebuild(["dw.part", "dw.sale"])
    assert (any_home.versions("sk, code, town"), sold(any_home, "sk")) == before
    assert any_home.load() == []


def test_type_2_to_type_1_keeps_each_members_first_key_and_needs_no_file_of_the_facts(any_home):
    home = any_home
    loaded_star(home)
    (home.path / "sales/2026-03-06.csv").unlink()
    star(home, dimension(site={}, town={}))
    assert follow_remedies(home) == ["mfd rebuild dw.part"]
    assert sold(home, "sk, code, town") == [(1, 2, "A", "Rye"), (2, 2, "A", "Rye"), (3, 4, "C", None)]


def test_under_another_business_key_members_keep_their_keys_and_children_follow(any_home):
    loaded_star(any_home)
    star(any_home, dimension(key="site code", town=TRACKED), source="site + code", as_of="sold")
    assert follow_remedies(any_home) == ["mfd rebuild dw.part"]
    assert sold(any_home, "sk, town")[:2] == [(1, 2, "Ayr"), (2, 3, "Rye")]
    assert sold(any_home, "site, code")[2] == (3, "n", "C")


def test_it_says_what_would_be_lost(home):
    loaded_star(home)
    (home.path / "in/2026-03-01.csv").unlink()
    star(home, dimension(site={}, town={}))
    assert status(home).remedy == "mfd rebuild dw.part --lose-history"
    with pytest.raises(Refused, match=r"in/2026-03-01\.csv, which is gone.*--lose-history"):
        home.rebuild("dw.part")
    assert len(home.rows("sk")) == 4
    home.rebuild("dw.part", lose_history=True)
    assert home.rows("code, town") == [("A", "Rye"), ("C", None)]


def test_skips_accepts_erasures_and_the_times_of_undated_files_stay(home):
    columns = dimension(size={"type": "int", **TRACKED}, email={"sensitive": "true"})
    home.one_table(columns)
    home.load("in/9.csv", "code,size,email A,1,a")
    home.held("in/5.csv", "code,size,email A,2,a B,x,b")
    home.accept("dw.part")
    home.held("in/6.csv", "code,size,email A,x,a")
    home.skip("dw.part")
    home.load("in/7.csv", "code,size,email A,7,a")
    home.undo("dw.part")
    home.erase("dw.part", "A")
    before = home.rows("sk, size, email, _valid_from, _valid_to")
    home.deliver("in/8.csv", "code,size,email A,bad,a")
    home.rebuild("dw.part")
    assert home.rows("sk, size, email, _valid_from, _valid_to") == before
    assert (len(home.rejects()), status(home).pending) == (1, 1)


def test_a_delivery_that_cannot_be_loaded_changes_nothing(any_home):
    loaded_star(any_home)
    star(any_home, dimension(site={}, town={"type": "int"}))
    with pytest.raises(Refused, match="cannot be rebuilt"):
        any_home.rebuild("dw.part")
    assert sold(any_home, "town") == [(1, "Ayr"), (2, "Rye"), (3, None)]


@pytest.mark.parametrize("staging", ["replace", "append"])
def test_staging_shows_each_delivery_again(home, staging):
    def seeds(**town):
        home.seeds(
            datasets=[{"dataset": "feed", "path": DATED}],
            tables=[
                {"table": "stage.part", "source": "feed", "load": staging},
                {"table": "dw.part", "source": "stage.part"},
            ],
            columns=dimension(key="code" if town else "code town", **town),
        )

    seeds()
    for day, town in enumerate(["Ayr", "Ely", "Rye"], 1):
        home.load(f"in/2026-03-0{day}.csv", f"code,town A,{town}")
    seeds(town=TRACKED)
    assert follow_remedies(home) == ["mfd rebuild dw.part"]
    assert home.versions("town") == [("Ayr", 1, 2), ("Ely", 2, 3), ("Rye", 3, None)]


def test_on_postgresql_the_users_indexes_stay_while_their_columns_do(tmp_path):
    with scratch_postgres() as url:
        home = ScratchHome(tmp_path, url)
        loaded_star(home)
        home.execute("create index by_town on dw.part (lower(town)); create index by_end on dw.part (_valid_to)")
        star(home, dimension(site={}, town={}))
        home.rebuild("dw.part")
        assert home.rows("indexname::text", "pg_indexes", "indexname like 'by_%'") == [("by_town",)]


def test_it_does_not_empty_a_consolidated_table_whose_files_are_gone(home):
    home.one_table([{"table": "dw.part", "column": "code"}], load="consolidate")
    home.load("in/1.csv", "code A")
    (home.path / "in/1.csv").unlink()
    with pytest.raises(Refused, match=r"in/1\.csv, and has no file left"):
        home.rebuild("dw.part")
    assert home.rows("code") == [("A",)]


def test_erasures_stay_when_the_table_loses_its_key(home):
    home.one_table(dimension(email={"sensitive": "true"}))
    home.load("in/1.csv", "code,email A,a B,b")
    home.erase("dw.part", "A")
    columns = [{"column": "code"}, {"column": "email", "sensitive": "true"}]
    home.one_table([{"table": "dw.part", **column} for column in columns], load="append")
    assert follow_remedies(home) == ["mfd rebuild dw.part"]
    assert home.rows("code, email") == [("A", None), ("B", "b")]
