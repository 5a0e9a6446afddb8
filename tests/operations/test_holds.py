import sqlite3
from contextlib import closing

import pytest

from metaflow_dagster.errors import Refused, UsageError
from tests.homes import DATED, dimension, reference

COUNTED = dimension(qty={"type": "int"})


def results(home, *select, **params):
    return {table.table: table for table in home.run(select, params).tables}


def staged(home, *dependents, path=DATED):
    home.seeds(
        datasets=[{"dataset": "feed", "path": path}],
        tables=[
            {"table": "stg.part", "source": "feed", "load": "replace"},
            *({"table": name, "source": "stg.part"} for name in dependents),
        ],
        columns=[
            {"table": "stg.part", "column": "code", "type": "text"},
            {"table": "stg.part", "column": "qty", "type": "int"},
            *(row for name in dependents for row in dimension(name, qty={"type": "int"})),
        ],
    )


def test_a_hold_stops_later_deliveries_and_dependents_but_no_others(any_home):
    any_home.seeds(
        datasets=[{"dataset": "feed", "path": "{table}/*.csv"}],
        tables=[{"table": f"dw.{name}", "source": "feed"} for name in ("part", "sale", "other")],
        columns=COUNTED + dimension("dw.sale", part=reference("dw.part", "code")) + dimension("dw.other"),
    )
    for name, row in {"part/1": "A,many", "part/2": "B,2", "sale/1": "A,1", "other/1": "A,1"}.items():
        any_home.deliver(f"{name}.csv", f"code,qty {row}")
    first, second = results(any_home), results(any_home)
    assert (first["dw.part"].hold.delivery, first["dw.part"].pending) == ("part/1.csv", 1)
    assert (first["dw.sale"].waits_for, first["dw.other"].rows, first["dw.part"].rows) == ("dw.part", 1, None)
    assert second["dw.part"].hold.since == first["dw.part"].hold.since
    assert results(any_home, "dw.sale")["dw.sale"].waits_for == "dw.part"
    any_home.load("part/1.csv", "code,qty A,1")
    assert any_home.rows("code, part", "dw.sale") == [("A", 1)]


def test_accept_lifts_the_guard_for_one_delivery_only(any_home):
    any_home.one_table(COUNTED)
    any_home.deliver("in/2.csv", "code,qty C,lots")
    any_home.held("in/1.csv", "code,qty A,many B,2")
    assert any_home.accept("dw.part").tables[0].hold.delivery == "in/2.csv"
    assert any_home.rows("code") == [("B",)]
    assert [reject.raw for reject in any_home.rejects()] == [{"code": "A", "qty": "many"}]


def test_two_guards_take_an_accept_each(home):
    home.one_table(COUNTED, on_drift="fail")
    home.held("in/1.csv", "code,qty,new A,many,x B,2,x")
    assert home.accept("dw.part").tables[0].hold.guard == "max_rejects"
    assert home.accept("dw.part").ok


@pytest.mark.parametrize("command", ["accept", "skip"])
def test_a_file_that_changed_after_it_was_held_is_not_settled_unseen(home, command):
    home.one_table(COUNTED)
    home.held("in/1.csv", "code,qty A,many B,2")
    home.deliver("in/1.csv", "code,qty A,many B,more C,3")
    with pytest.raises(Refused, match="has changed since it was held"):
        getattr(home, command)("dw.part")


def test_accept_needs_a_guard_and_skip_a_hold(home):
    home.one_table(COUNTED)
    with pytest.raises(UsageError, match="no held delivery"):
        home.skip("dw.part")
    home.held("in/1.csv", "code,amount A,1")
    with pytest.raises(Refused, match="cannot be accepted"):
        home.accept("dw.part")


def test_a_skipped_file_is_passed_over_until_it_changes(any_home):
    any_home.one_table(COUNTED)
    any_home.held("in/1.csv", "code,qty A,many")
    assert any_home.skip("dw.part").delivery == "in/1.csv"
    assert any_home.load("in/1.csv", "code,qty A,many") == []
    assert len(any_home.load("in/1.csv", "code,qty A,1")) == 1


def test_a_held_file_that_disappears_needs_skip_or_to_come_back(home):
    home.one_table(COUNTED)
    home.held("in/1.csv", "code,qty A,many")
    (home.path / "in/1.csv").unlink()
    assert "in/1.csv was held, and is gone" in home.held("in/2.csv", "code,qty B,2")
    assert "'many'" in home.held("in/1.csv", "code,qty A,many")
    (home.path / "in/1.csv").unlink()
    assert home.skip("dw.part").delivery == "in/1.csv"
    assert [load.delivery for load in home.load()] == ["in/2.csv"]


@pytest.mark.parametrize("command", ["skip", "accept"])
def test_a_held_file_is_still_missed_after_an_earlier_one_was_held_in_its_place(home, command):
    home.one_table(COUNTED)
    home.held("in/2.csv", "code,qty B,many")
    home.held("in/1.csv", "code,qty A,many")
    getattr(home, command)("dw.part")
    (home.path / "in/2.csv").unlink()
    assert "in/2.csv was held, and is gone" in home.held()
    assert home.skip("dw.part").delivery == "in/2.csv"
    home.load()


def test_a_snapshot_goes_on_without_a_stray_file_that_was_removed_and_skipped(home):
    home.one_table(COUNTED, path="in/{date}/*.csv", deletes="missing")
    home.deliver("in/2026-03-01/a.csv", "code,qty A,1")
    home.held("in/2026-03-01/b.csv", "code,qty B,many")
    (home.path / "in/2026-03-01/b.csv").unlink()
    assert "b.csv was held, and is gone" in home.held()
    home.skip("dw.part")
    home.load()
    assert home.rows("code") == [("A",)]


def test_a_consolidation_can_be_skipped_or_mended_by_removing_the_file(home):
    home.one_table(COUNTED, load="consolidate")
    home.load("in/1.csv", "code,qty A,1")
    home.held("in/2.csv", "code,qty B,many")
    home.skip("dw.part")
    assert home.load() == []
    home.held("in/3.csv", "code,qty C,1")
    (home.path / "in/2.csv").unlink()
    home.load()
    assert home.rows("code") == [("A",), ("C",)]


def test_a_held_file_is_still_missed_after_a_failure(home):
    home.one_table(COUNTED)
    home.held("in/1.csv", "code,qty A,many")
    (home.path / "in/link.csv").symlink_to("nowhere")
    assert "link to nothing" in results(home)["dw.part"].failure
    with pytest.raises(Refused, match="no delivery is at fault"):
        home.skip("dw.part")
    for name in ("link", "1"):
        (home.path / f"in/{name}.csv").unlink()
    assert "is gone" in home.held()


def test_a_mended_file_is_no_longer_held_once_it_has_committed(home):
    def stop_at_the_second(progress):
        if progress.text == "in/2.csv":
            raise KeyboardInterrupt

    home.one_table(COUNTED)
    home.held("in/1.csv", "code,qty A,many")
    home.deliver("in/1.csv", "code,qty A,1")
    home.deliver("in/2.csv", "code,qty B,2")
    with pytest.raises(KeyboardInterrupt):
        home.run(progress=stop_at_the_second)
    (home.path / "in/1.csv").unlink()
    assert [load.delivery for load in home.load()] == ["in/2.csv"]


def test_a_run_with_parameters_does_not_drop_a_hold_that_it_cannot_see(home):
    home.one_table(COUNTED, path="in/{division}/*.csv")
    home.held("in/north/1.csv", "code,qty A,many")
    home.deliver("in/south/1.csv", "code,qty B,2")
    result = results(home, division="south")["dw.part"]
    assert (result.hold.delivery, result.loads) == ("in/north/1.csv", ())
    assert home.accept("dw.part", params={"division": "north"}).ok


def test_a_new_dependent_does_not_deadlock_with_its_held_source(any_home):
    staged(any_home)
    any_home.load("in/2026-03-01.csv", "code,qty A,1")
    any_home.held("in/2026-03-02.csv", "code,qty B,many")
    staged(any_home, "dw.part")
    with pytest.raises(Refused, match="catch up"):
        any_home.accept("stg.part")
    assert "'many'" in any_home.held()
    any_home.load("in/2026-03-02.csv", "code,qty B,2")
    assert any_home.rows("code") == [("A",), ("B",)]


def test_a_failure_does_not_deadlock_with_a_dependent_that_is_behind(home):
    staged(home, "dw.part")
    home.deliver("in/2026-03-01.csv", "code,qty A,1")
    home.run("stg.part")
    (home.path / "in/2026-03-02.csv").symlink_to("nowhere")
    assert results(home)["dw.part"].waits_for == "stg.part"
    (home.path / "in/2026-03-02.csv").unlink()
    home.load("in/2026-03-02.csv", "code,qty B,2")
    assert home.rows("code") == [("A",), ("B",)]


def test_a_refused_change_of_metadata_is_held_until_it_is_taken_back(home):
    home.one_table(dimension(qty={"type": "bigint"}))
    home.load("in/1.csv", "code,qty A,1")
    home.one_table(COUNTED)
    assert results(home)["dw.part"].hold.since == results(home)["dw.part"].hold.since
    with pytest.raises(Refused, match="itself is held"):
        home.skip("dw.part")
    home.one_table(dimension(qty={"type": "bigint"}))
    home.load()


def from_database(home, active="true"):
    home.settings(f'[connections.erp]\nurl = "sqlite:///erp.sqlite"\nactive = {active}')
    home.one_table(COUNTED, path="main.part", dataset={"connection": "erp"})


def test_the_hold_of_a_database_stands_until_it_is_read_again(home):
    from_database(home)
    with closing(sqlite3.connect(home.path / "erp.sqlite")) as source:
        source.executescript("create table part(code text, qty text); insert into part values ('A', 'many'), ('B', 2)")
    home.held()
    with home.loader() as loader:
        assert loader.load("dw.part").hold
    assert home.skip("dw.part").read_again
    home.held()
    assert home.accept("dw.part").ok
    assert home.rows("code") == [("B",)]


def test_switching_off_a_connection_ends_its_failure(home):
    from_database(home)
    assert "erp" in results(home)["dw.part"].failure
    from_database(home, active="false")
    assert home.run().ok


def test_no_thread_loses_another_threads_hold(any_home):
    any_home.settings("parallel = 4")
    names = [f"dw.t{n}" for n in range(12)]
    any_home.seeds(
        datasets=[{"dataset": "feed", "path": "in/*.csv"}],
        tables=[{"table": name, "source": "feed"} for name in names],
        columns=dimension("dw.*", qty={"type": "int"}),
    )
    any_home.deliver("in/1.csv", "code,qty A,many")
    assert [table.table for table in any_home.run().tables if table.hold] == names
