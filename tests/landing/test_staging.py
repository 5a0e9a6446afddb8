import pytest

from tests.homes import DATED, dimension, reference
from tests.landing.layouts import by_table, dated, day, joined, settled, staged
from tests.source_databases import scratch_database

COLOUR = dimension(colour={"scd": "2"})
COUNTED = dimension(qty={"type": "int"})


def colours(home, *days):
    for number in days:
        home.deliver(dated("part", number), f"code,colour P1,c{number}")


def test_undated_files_pass_through_one_at_a_time(home):
    staged(home, COLOUR, "in/*.csv")
    for number in (1, 2, 10):
        home.deliver(f"in/{number}.csv", f"code,colour P1,c{number}")
    home.load()
    assert home.rows("sk, colour") == [(1, "c1"), (2, "c2"), (3, "c10")]


def test_staging_waits_for_a_dependent_that_is_not_selected(home):
    staged(home, COLOUR)
    colours(home, 1, 2)
    for _ in range(2):
        assert by_table(home.run("stg.part"))["stg.part"].pending == 1
    home.load()
    assert home.versions("colour") == [("c1", 1, 2), ("c2", 2, None)]


def test_an_inactive_dependent_holds_nothing_up(home):
    staged(home, COLOUR, active="false")
    colours(home, 1, 2)
    home.load()
    assert home.rows("colour", "stg.part") == [("c2",)]
    assert settled(home)


@pytest.mark.parametrize("path", [DATED, "in/*.csv"])
def test_mending_the_file_frees_a_held_dependent(home, path):
    staged(home, COUNTED, path)
    home.deliver("in/2026-03-01.csv", "code,qty P1,many")
    assert "many" in home.held("in/2026-03-02.csv", "code,qty P2,2")
    assert home.rows("code", "stg.part") == [("P1",)]
    home.load("in/2026-03-01.csv", "code,qty P1,1")
    assert home.rows("code, qty") == [("P1", 1), ("P2", 2)]


def test_mending_the_database_frees_a_held_dependent(home):
    with scratch_database("sqlite", home.path) as erp:
        erp.run("create table part (code text, qty text); insert into part values ('P1', 'many')")
        home.settings(f'[connections.erp]\nurl = "{erp.url}"')
        dataset = {"dataset": "erp", "connection": "erp", "path": "main.part"}
        staged(home, COUNTED, staging={"source": "erp"}, datasets=[dataset])
        assert "many" in home.held()
        erp.run("update part set qty = '1'")
        home.load()
    assert home.rows("code, qty") == [("P1", 1)]


def test_skipping_a_held_dependent_lets_the_next_date_through(home):
    staged(home, COUNTED, DATED)
    home.deliver("in/2026-03-01.csv", "code,qty P1,many")
    home.held("in/2026-03-02.csv", "code,qty P2,2")
    home.skip("dw.part")
    home.load()
    assert home.rows("code, qty") == [("P2", 2)]


def test_a_late_delivery_is_held_until_a_reload_works_it_in(any_home):
    staged(any_home, COLOUR)
    colours(any_home, 1, 3)
    any_home.load()
    colours(any_home, 2, 4)
    assert "mfd reload stg.part --from 2026-03-02" in any_home.held()
    any_home.reload("stg.part", day(2))
    any_home.load()
    assert any_home.versions("colour") == [("c1", 1, 2), ("c2", 2, 3), ("c3", 3, 4), ("c4", 4, None)]


@pytest.mark.parametrize("chain", [False, True])
def test_a_delivery_is_late_once_another_source_has_moved_on(home, chain):
    joined(home, chain=chain)
    home.deliver(dated("kind", 1), "id,name 1,nut")
    home.deliver(dated("part", 1), "code,kind_id P1,1")
    home.load(dated("part", 4), "code,kind_id P1,1")
    assert "--from 2026-03-02" in home.held(dated("kind", 2), "id,name 1,bolt")
    home.reload("stg.kind", day(2))
    assert home.versions("kind") == [("bolt", 2, None), ("nut", 1, 2)]
    assert settled(home)


def test_a_delivery_is_late_even_before_the_query_could_start(home):
    joined(home)
    home.load(dated("kind", 2), "id,name 1,bolt")
    assert "mfd reload" in home.held(dated("kind", 1), "id,name 1,nut")
    home.reload("stg.kind")
    assert "mfd reload" in home.held(dated("part", 1), "code,kind_id P1,1")
    home.reload("stg.part")
    assert home.versions("kind") == [("bolt", 2, None), ("nut", 1, 2)]


@pytest.mark.parametrize("chain", [False, True])
def test_a_query_waits_for_the_other_half_of_its_date(home, chain):
    joined(home, chain=chain)
    home.deliver(dated("kind", 1), "id,name 1,nut")
    home.load(dated("part", 1), "code,kind_id P1,1")
    home.deliver(dated("kind", 2), "id,name 2,nut")
    home.deliver(dated("part", 2), "code,kind_id P1,2")
    home.run(["*.kind", "dw.part", *["stg.part"] * chain])
    assert home.versions("kind") == [("nut", 1, None)]
    home.load()
    assert settled(home)


def test_a_delivery_is_late_once_another_scope_has_moved_on(home):
    staged(home, COLOUR, "in/{division}/{date}.csv")
    home.deliver(dated("north", 1), "code,colour N1,red")
    home.load(dated("north", 3), "code,colour N1,blue")
    assert "mfd reload" in home.held(dated("south", 2), "code,colour S1,tan")
    home.reload("stg.part", day(3))
    assert home.versions("colour") == [("blue", 3, None), ("red", 1, 3), ("tan", 2, None)]


@pytest.mark.parametrize("apart", [False, True])
def test_a_query_starts_with_the_first_date_that_all_its_sources_have(home, apart):
    joined(home)
    for number in (1, 2, 4):
        home.deliver(dated("part", number), f"code,kind_id P1,{number}")
    if apart:
        home.load()
    home.load(dated("kind", 3), "id,name 2,nut 4,bolt")
    assert home.versions("kind") == [("bolt", 4, None), ("nut", 3, 4)]
    assert settled(home)


@pytest.mark.parametrize("apart", [False, True])
def test_an_undated_source_goes_before_the_dates_even_if_it_comes_later(home, apart):
    joined(home, kinds="in/kind.csv")
    for number in (1, 2):
        home.deliver(dated("part", number), f"code,kind_id P1,{number}")
    if apart:
        home.load()
    home.load("in/kind.csv", "id,name 1,nut 2,bolt")
    assert home.versions("kind") == [("bolt", 2, None), ("nut", 1, 2)]


def test_undated_files_wait_while_the_other_source_is_held(home):
    joined(home, "in/part/*.csv", "in/kind.csv")
    for number in (1, 2):
        home.deliver(f"in/part/{number}.csv", f"code,kind_id P1,{number}")
    home.held("in/kind.csv", "id,name 1,nut,ragged")
    home.load("in/kind.csv", "id,name 1,nut 2,bolt")
    assert home.rows("sk, kind") == [(1, "nut"), (2, "bolt")]


def test_a_database_that_was_just_read_holds_up_no_date_and_is_not_backdated(home):
    with scratch_database("sqlite", home.path) as erp:
        erp.run("create table kind (id integer, name text); insert into kind values (1, 'nut')")
        home.settings(f'[connections.erp]\nurl = "{erp.url}"')
        joined(home, kinds={"connection": "erp", "path": "main.kind"})
        home.load(dated("part", 1), "code,kind_id P1,1")
        erp.run("update kind set name = 'bolt'")
        home.deliver(dated("part", 2), "code,kind_id P1,1")
        home.run("stg.kind")
        assert by_table(home.run("stg.part"))["stg.part"].loads
        home.load()
    assert home.rows("kind, _valid_from = _inserted") == [("bolt", True), ("nut", False)]


def test_a_folder_that_cannot_be_listed_fails_only_its_own_table(home):
    home.settings('[connections.share]\nurl = "share"')
    joined(home, kinds={"connection": "share", "path": "{date}.csv"})
    home.deliver(dated("part", 1), "code,kind_id P1,1")
    (home.path / "share").mkdir()
    (home.path / "share/2026-03-01.csv").symlink_to("nowhere")
    tables = by_table(home.run())
    assert "share" in tables["stg.kind"].failure
    assert (tables["stg.part"].failure, tables["stg.part"].pending) == (None, 1)


def test_facts_keep_pace_with_a_staged_parent(home):
    part = reference("dw.part", "code", on_missing="reject")
    columns = [*dimension(), {"table": "dw.sale", "column": "part_sk", **part}]
    staged(home, columns, more=[{"table": "dw.sale", "source": "feed", "load": "append"}])
    for number in (1, 2, 3):
        home.deliver(dated("part", number), f"code P{number}")
        home.deliver(dated("sale", number), f"code P{number}")
    home.load()
    assert home.rows("part_sk", "dw.sale") == [(1,), (2,), (3,)]
