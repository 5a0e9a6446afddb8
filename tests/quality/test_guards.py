"""The guards against a column that goes blank, a file that was cut, and a footer that is a data row."""

import pytest

from tests.homes import DATED, dimension, in_pieces

DAY = "in/2026-03-0{}.csv".format


def names(filled, blank):
    """A file whose first members have no name."""
    return " ".join(["code,name", *(f"P{n}," + "bolt" * (n >= blank) for n in range(filled + blank))])


@pytest.mark.parametrize("scd", ["1", "2"])
def test_a_column_that_goes_blank_is_held_until_accepted(any_home, scd):
    home = any_home
    home.one_table(dimension(name={"scd": scd}), DATED)
    home.load(DAY(1), names(20, 0))
    with in_pieces():
        assert "would set 'name' to NULL for 19 of the 20 members" in home.held(DAY(2), names(1, 19))
    assert home.rows("count(*), count(name)") == [(20, 20)]
    assert home.accept("dw.part").ok
    assert len(home.rows("code", where="name is null")) == 19


@pytest.mark.parametrize(
    "before, after",
    [(names(10, 0), names(0, 10)), (names(20, 0), names(2, 18)), (names(50, 0), names(0, 20)), (names(0, 20),) * 2],
    ids=["ten", "ninety percent", "a part of the table", "blank before"],
)
def test_ordinary_blanks_pass(home, before, after):
    home.one_table(dimension(name={}))
    home.load("in/1.csv", before)
    assert home.load("in/2.csv", after)


def test_new_members_do_not_hide_a_blank_column(home):
    home.one_table(dimension(name={}))
    home.load("in/1.csv", names(12, 0))
    assert "12 of the 12" in home.held("in/2.csv", names(100, 12))


@pytest.mark.parametrize("day", [1, 2], ids=["corrected", "late"])
def test_a_file_that_would_blank_a_column_in_the_past_is_held(any_home, day):
    home = any_home
    home.one_table(dimension(name={"scd": "2"}), DATED)
    home.deliver(DAY(1), names(20, 0))
    home.load(DAY(3), names(20, 0))
    assert "for 19 of the 20 members" in home.held(DAY(day), names(1, 19))
    assert home.load(DAY(day), names(8, 12))


def test_a_snapshot_is_measured_against_the_members_that_it_speaks_for(home):
    home.one_table(dimension(key="region code", name={}), "in/{region}/{date}.csv", deletes="missing")
    home.deliver("in/north/2026-03-01.csv", names(12, 0))
    home.load("in/south/2026-03-01.csv", names(30, 0))
    assert "12 of the 12" in home.held("in/north/2026-03-02.csv", names(0, 12))


def test_a_reload_may_blank_a_column(home):
    home.one_table(dimension(name={}))
    home.load("in/1.csv", names(12, 0))
    home.one_table(dimension(name={"expression": "nullif(name, 'bolt')"}))
    home.reload("dw.part")
    assert home.rows("count(name)") == [(0,)]


def snapshots(home, staged):
    home.one_table(dimension(qty={"type": "int"}), DATED, deletes="missing")
    if staged:
        staging = {"table": "staging.part", "source": "feed", "load": "replace"}
        home.seeds(tables=[staging, {"table": "dw.part", "source": "staging.part", "deletes": "missing"}])


@pytest.mark.parametrize("staged", [False, True])
def test_a_cut_snapshot_is_held_until_it_is_whole_or_accepted(home, staged):
    snapshots(home, staged)
    home.load(DAY(1), "code,qty A,100 B,200 C,300")
    home.put(DAY(2), "code,qty\nA,100\nB,2")
    assert f"{DAY(2)} ends without a line end" in home.held()
    home.load(DAY(2), "code,qty A,100 B,200 C,300")
    home.put(DAY(3), "code,qty\nA,100\nB,200")
    assert "would delete 1 of the members" in home.held()
    assert home.accept("dw.part").ok
    assert home.reload("dw.part").ok and home.rebuild("dw.part").ok
    assert home.rows("code, qty", where="not _is_deleted") == [("A", 100), ("B", 200)]


def test_files_that_never_end_with_a_line_end_pass(home):
    snapshots(home, staged=False)
    for day, text in enumerate(["code,qty\nA,1\nB,2\n", "code,qty\nA,1\nB,2\nC,3", "code,qty\nA,1\nB,2"], 1):
        home.put(DAY(day), text)
    assert [load.counts.deleted for load in home.load()] == [0, 0, 1]


def test_a_skipped_file_is_not_the_previous_one(home):
    snapshots(home, staged=False)
    home.load(DAY(1), "code,qty A,1 B,2")
    for day in (2, 3):
        home.put(DAY(day), f"code,qty\nA,{day}")
        assert DAY(day) in home.held()
        home.skip("dw.part")


@pytest.mark.parametrize("load", ["merge", "append", "replace"])
def test_a_data_row_in_place_of_the_footer_is_held(home, load):
    home.one_table(dimension(qty={"type": "int"}), DATED, {"skip_footer": "1"}, load=load)
    home.load(DAY(1), "code,qty A,1 END,OF")
    assert f"{DAY(2)}: skip_footer would drop a record" in home.held(DAY(2), "code,qty B,2 Total,2")
    assert home.rows("code") == [("A",)]
    assert home.accept("dw.part").ok
    home.load(DAY(3), "code,qty C,3 Total,3")


def test_a_footer_whose_count_is_right_passes(home):
    home.one_table(dimension(qty={"type": "int"}), DATED, {"footer_count": r"/(\d+)/"})
    home.load(DAY(1), "code,qty A,1 END1")
    assert home.load(DAY(2), "code,qty B,2 END,1")
