from tests.homes import DATED, dimension
from tests.landing.layouts import QTY, settled

DIVISIONS = "in/{division}/{date}.csv"


def test_the_newest_delivery_stays_when_an_older_one_comes_or_changes(any_home):
    any_home.one_table(QTY, DATED, load="replace")
    any_home.deliver("in/2026-03-01.csv", "qty 1")
    any_home.load("in/2026-03-03.csv", "qty 3")
    any_home.deliver("in/2026-03-01.csv", "qty 9")
    any_home.load("in/2026-03-02.csv", "qty 2")
    assert any_home.rows("qty") == [(3,)]
    assert settled(any_home)


def test_an_outdated_correction_loads_once_the_newer_delivery_is_undone(home):
    home.one_table(QTY, DIVISIONS, load="replace")
    for division in ("north", "south"):
        home.deliver(f"in/{division}/2026-03-01.csv", "qty 1")
        home.load(f"in/{division}/2026-03-03.csv", "qty 3")
    home.deliver("in/north/2026-03-01.csv", "qty 8")
    home.load("in/south/2026-03-01.csv", "qty 9")
    home.undo("dw.part")
    assert home.status().tables[0].pending == 1
    home.load()
    assert home.rows("qty") == [(3,), (9,)]
    assert settled(home)


def test_a_path_parameter_scopes_what_is_replaced(home):
    home.one_table(QTY, DIVISIONS, load="replace")
    home.deliver("in/north/2026-03-02.csv", "qty 1")
    home.load("in/north/2026-03-03.csv", "qty 2")
    home.load("in/south/2026-03-01.csv", "qty 3")
    home.load("in/south/2026-03-02.csv", "qty 4")
    assert home.rows("qty") == [(2,), (4,)]


def test_files_of_one_date_are_one_delivery_that_a_straggler_corrects(home):
    home.one_table(QTY, "in/{date}/*.csv", load="replace")
    home.deliver("in/2026-03-01/a.csv", "qty 1")
    assert len(home.load("in/2026-03-01/b.csv", "qty 2")) == 1
    home.load("in/2026-03-01/c.csv", "qty 3")
    assert home.rows("qty") == [(1,), (2,), (3,)]


def test_a_straggler_is_held_if_the_others_are_gone(home):
    home.one_table(dimension(), "in/{date}/*.csv", deletes="missing", max_deletes="100%")
    home.load("in/2026-03-01/a.csv", "code P1")
    (home.path / "in/2026-03-01/a.csv").unlink()
    assert "a.csv, which is gone" in home.held("in/2026-03-01/b.csv", "code P2")
    home.accept("dw.part")
    assert home.rows("code", "dw.part_current") == [("P2",)]


def test_max_deletes_limits_how_far_the_table_shrinks(home):
    home.one_table(QTY, load="replace", max_deletes="50%")
    home.load("in/a.csv", "qty 1 2 3 4 5 6")
    home.load("in/a.csv", "qty 7 8 9")
    assert "remove 2 of the 3" in home.held("in/a.csv", "qty 1")
    home.accept("dw.part")
    assert home.rows("qty") == [(1,)]


def test_a_scope_may_not_shrink_to_nothing(home):
    home.one_table(QTY, DIVISIONS, load="replace")
    home.deliver("in/north/2026-03-01.csv", "qty 1")
    home.load("in/south/2026-03-01.csv", "qty 2")
    assert "remove 1 of the 1" in home.held("in/south/2026-03-02.csv", "qty")


def test_a_run_parameter_chooses_among_the_files(home):
    columns = [*QTY, {"table": "dw.part", "column": "division"}]
    home.one_table(columns, DIVISIONS, load="replace")
    home.deliver("in/north/2026-03-01.csv", "qty 1")
    home.deliver("in/south/2026-03-01.csv", "qty 2")
    home.run(params={"division": "south"})
    assert home.rows("division, qty") == [("south", 2)]
    assert len(home.load()) == 1
    assert home.rows("division, qty") == [("north", 1), ("south", 2)]


def test_consolidate_follows_the_files_that_are_present(home):
    home.one_table([{"table": "dw.part", "column": "*"}], load="consolidate")
    home.deliver("in/a.csv", "id,name 1,nut")
    home.load("in/b.csv", "cost,id 5,2")
    assert home.rows("id, name, cost") == [(1, "nut", None), (2, None, 5)]
    assert home.load() == []
    (home.path / "in/a.csv").unlink()
    home.load()
    assert home.rows("id") == [(2,)]
    home.load("in/a.csv", "id,name 1,nut")
    assert home.rows("id") == [(1,), (2,)]


def test_consolidate_is_held_when_all_files_are_gone(home):
    home.one_table(QTY, load="consolidate")
    home.load("in/a.csv", "qty 1")
    (home.path / "in/a.csv").unlink()
    assert "gone" in home.held()
    home.skip("dw.part")
    assert home.load() == []
    assert home.rows("qty") == [(1,)]
