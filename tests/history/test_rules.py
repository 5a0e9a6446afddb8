import pytest

from metaflow_dagster.errors import Refused
from metaflow_dagster.frames import spool
from metaflow_dagster.tables import merging
from tests.homes import DATED, ScratchHome, dimension

TRACKED = {"scd": "2"}


def day(home, number, rows):
    return home.load(f"in/2026-03-{number:02}.csv", f"code,town {rows}".strip())


def test_a_version_takes_the_earliest_overlapping_key_that_is_free(home):
    home.one_table(dimension(town=TRACKED), changed_at="at", path=DATED)
    home.load("in/2026-03-20.csv", "code,town,at A,a,2026-03-01 A,b,2026-03-04 A,c,2026-03-06")
    home.load("in/2026-03-20.csv", "code,town,at A,a,2026-03-01 A,b,2026-03-03 A,c,2026-03-05 A,d,2026-03-07")
    assert home.versions("sk, town") == [(1, "a", 1, 3), (2, "b", 3, 5), (3, "c", 5, 7), (4, "d", 7, None)]


def test_a_retired_key_is_not_given_again(home):
    home.one_table(dimension(town=TRACKED), path=DATED)
    day(home, 1, "A,Ayr")
    day(home, 2, "A,Rye")
    day(home, 2, "A,Ayr")
    day(home, 3, "A,Rye")
    assert home.versions("sk") == [(1, 1, 3), (3, 3, None)]


def test_a_member_that_is_corrected_away_keeps_its_key_for_a_return(home):
    home.one_table(dimension(town=TRACKED), path=DATED)
    day(home, 1, "A,Ayr B,Ely")
    day(home, 1, "B,Ely")
    assert home.versions("sk, _is_deleted")[0] == (1, True, 1, 1)
    day(home, 4, "A,Rye")
    assert home.versions("sk, _is_deleted")[0] == (1, False, 4, None)


def test_a_versioned_table_with_no_surrogate_key(any_home):
    any_home.one_table(dimension(town=TRACKED)[1:], path=DATED)
    day(any_home, 3, "A,Ayr")
    day(any_home, 5, "A,Rye")
    # The late file clears the current row's fingerprint, and a change to nothing else is not kept for undo.
    before = any_home.query("select * from dw.part order by _valid_from").drop("_fingerprint")
    day(any_home, 1, "A,Ayr")
    assert any_home.versions("town") == [("Ayr", 1, 5), ("Rye", 5, None)]
    any_home.undo("dw.part")
    assert any_home.query("select * from dw.part order by _valid_from").drop("_fingerprint").equals(before)


@pytest.mark.parametrize(
    ("left", "limit", "held"), [(19, "", True), (30, "", False), (39, "0", True), (1, "99%", False)]
)
def test_max_deletes(home, left, limit, held):
    home.one_table(dimension(town={}), path=DATED, deletes="missing", max_deletes=limit)
    day(home, 1, " ".join(f"M{n},x" for n in range(40)))
    home.deliver("in/2026-03-02.csv", "code,town " + " ".join(f"M{n},x" for n in range(left)))
    assert home.run().ok != held
    assert home.rows("count(*)", "dw.part_current") == [(40 if held else left,)]


def test_correcting_a_snapshot_to_nothing_is_held(home):
    home.one_table(dimension(town={}), path=DATED, deletes="missing")
    day(home, 1, "A,Ayr B,Ely")
    assert "would delete 2 of the 2" in home.held("in/2026-03-01.csv", "code,town")


def test_an_unreadable_key_suspends_the_deletes(home):
    columns = [{"table": "dw.part", "column": "id", "type": "int", "key": "business"}]
    home.one_table(columns, path=DATED, deletes="missing", max_rejects="1")
    home.load("in/2026-03-01.csv", "id 1 2")
    (load,) = home.load("in/2026-03-02.csv", "id 1 two")
    assert "no member was deleted" in load.notes[0]
    assert home.rows("id", "dw.part_current") == [(1,), (2,)]


def test_a_path_parameter_scopes_deletes_through_an_expression(home):
    site = {"table": "dw.part", "column": "site", "type": "text", "key": "business", "expression": "upper(place)"}
    home.one_table([*dimension(), site], path="in/{place}/{date}.csv", deletes="missing", max_deletes="100%")
    home.deliver("in/n/2026-03-01.csv", "code A B")
    home.load("in/s/2026-03-01.csv", "code A")
    home.load("in/n/2026-03-02.csv", "code")
    assert home.rows("site, code", "dw.part_current") == [("S", "A")]


def test_files_of_one_date_are_one_snapshot(home):
    home.one_table(dimension(town=TRACKED), path="in/{date}_*.csv", deletes="missing", max_deletes="100%")
    home.load("in/2026-03-01_a.csv", "code,town A,Ayr B,Ely")
    home.load("in/2026-03-02_a.csv", "code,town A,Ayr")
    home.load("in/2026-03-02_b.csv", "code,town B,Ely")
    assert home.versions("sk, code") == [(1, "A", 1, None), (2, "B", 1, None)]


def test_undo_goes_ten_loads_deep(home):
    home.one_table(dimension(town={}))
    for number in range(12):
        home.deliver(f"in/{number}.csv", f"code,town A,t{number}")
    home.load()
    for _ in range(10):
        home.undo("dw.part")
    with pytest.raises(Refused, match="no longer"):
        home.undo("dw.part")
    assert home.load() == []
    assert home.rows("town") == [("t1",)]


@pytest.mark.parametrize("load", ["append", "replace"])
def test_undo_brings_back_replaced_rows(any_home, load):
    any_home.one_table(dimension(town={}), path=DATED, load=load)
    day(any_home, 1, "A,Ayr B,Ely")
    before = any_home.rows("*")
    day(any_home, 1, "C,Rye")
    any_home.undo("dw.part")
    assert any_home.rows("*") == before


@pytest.mark.parametrize("changed_at", ["", "at"])
def test_buckets_and_spilling_change_nothing(tmp_path, monkeypatch, changed_at):
    def loaded(name):
        home = ScratchHome(tmp_path / name)
        home.one_table(dimension(town=TRACKED), path=DATED, deletes="missing", changed_at=changed_at)
        for number in (2, 4, 3):
            rows = [f"M{n},t{n * number % 3},2026-03-0{number}" for n in range(number, 30)]
            rows += [f"M{n},early,2026-03-01" for n in range(9, 12) if changed_at]
            home.load(f"in/2026-03-0{number}.csv", f"code,town,at {' '.join(rows)} {rows[0]}")
        return home.versions("sk, code, town, _is_deleted")

    whole = loaded("whole")
    monkeypatch.setattr(merging, "BUCKET_VALUES", 12 * 5)
    monkeypatch.setattr(spool, "MEMORY_BUDGET", 0)
    assert loaded("in pieces") == whole


def test_an_empty_snapshot_speaks_for_its_division_before_any_other_has(home):
    home.one_table(dimension(key="site code"), path="in/{site}/{date}.csv", deletes="missing")
    home.load("in/n/2026-03-05.csv", "code")
    home.load("in/n/2026-03-02.csv", "code A")
    assert home.rows("code, _is_deleted") == [("A", True)]


def test_a_feeds_own_members_count_towards_max_deletes(home):
    home.one_table(dimension(), changed_at="at", deletes="op = 'D'", max_deletes="100%")
    home.load("in/1.csv", "code,at,op A,2026-03-01,I")
    home.load("in/2.csv", "code,at,op A,2026-03-02,D B,2026-03-02,I B,2026-03-03,D")
    assert home.rows("code", "dw.part_current") == []
