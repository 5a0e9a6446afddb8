"""Each state comes with a reason, and with a command that is then really run."""

import shlex
from datetime import timedelta

from metaflow_dagster.ledger.records import now
from metaflow_dagster.loading import holds
from tests.homes import DATED, dimension
from tests.operations.processes import mfd
from tests.operations.test_holds import COUNTED, staged


def state(home, table="dw.part"):
    return home.status(table).tables[0]


def expect(home, wanted, words, then="loaded", table="dw.part", mend=lambda: None):
    found = state(home, table)
    assert (found.state, words in found.reason) == (wanted, True), found
    assert home.status().ok == (wanted in ("pending", "needs reload"))
    mend()
    program, *arguments = shlex.split(found.remedy)
    assert (program, mfd(home.path, *arguments)) == ("mfd", 0)
    assert state(home, table).state == then


def test_status_of_a_new_home_makes_no_warehouse(home):
    home.one_table(COUNTED)
    assert state(home).state == "empty"
    assert not (home.path / "warehouse.duckdb").exists()
    home.one_table(COUNTED, active="false")
    assert home.status().tables[0].state == "inactive"


def test_pending_files_and_pending_columns(any_home):
    any_home.one_table(COUNTED)
    any_home.deliver("in/1.csv", "code,qty A,1 B,2")
    expect(any_home, "pending", "1 delivery waits")
    assert (state(any_home).rows, state(any_home).last_delivery) == (2, "in/1.csv")
    any_home.one_table(dimension(qty={"type": "bigint"}))
    expect(any_home, "pending", "columns have changed")


def test_held_by_a_guard_under_a_name_with_a_space(home):
    home.one_table(dimension("dw.my part", qty={"type": "int"}), table="dw.my part")
    home.held("in/1.csv", "code,qty A,many B,2")
    expect(home, "held", "in/1.csv:2", table="dw.my part")
    assert state(home, "dw.my part").quarantined == 1


def test_held_until_mended_or_gone(home):
    home.one_table(COUNTED)
    home.held("in/1.csv", "code,amount A,1")
    expect(home, "held", "qty", mend=lambda: home.deliver("in/1.csv", "code,qty A,1"))
    home.held("in/2.csv", "code,amount A,1")
    (home.path / "in/2.csv").unlink()
    expect(home, "held", "is gone")


def test_a_lost_table(any_home):
    any_home.one_table(COUNTED)
    any_home.load("in/1.csv", "code,qty A,1")
    any_home.execute("drop table dw.part")
    any_home.held()
    expect(any_home, "held", "no longer in the warehouse")


def test_a_late_staged_file_and_the_table_that_waits(home):
    staged(home, "dw.part")
    home.load("in/2026-03-02.csv", "code,qty A,2")
    home.held("in/2026-03-01.csv", "code,qty B,1")
    assert (state(home).state, state(home).remedy) == ("waiting", "mfd status stg.part")
    expect(home, "held", "is older than", table="stg.part")
    assert home.rows("code") == [("A",), ("B",)]


def test_a_staged_delivery_names_the_table_that_it_waits_for(home):
    staged(home, "dw.part")
    for day in (1, 2):
        home.deliver(f"in/2026-03-0{day}.csv", f"code,qty A,{day}")
    home.run("stg.part")
    expect(home, "pending", "dw.part has to move on first", table="stg.part")


def test_failed(home):
    home.one_table(COUNTED)
    home.deliver("in/1.csv", "code,qty A,1")
    (home.path / "in/2.csv").symlink_to("nowhere")
    home.run()
    expect(home, "failed", "link to nothing", mend=(home.path / "in/2.csv").unlink)


def test_another_mapping_needs_reload(home):
    home.one_table(dimension(colour={"source": "size"}), path=DATED)
    home.load("in/2026-03-01.csv", "code,colour,size A,red,XL")
    home.one_table(dimension(colour={}), path=DATED)
    expect(home, "needs reload", "another mapping")


def test_quarantined_rows_need_reload_after_a_type_is_widened(home):
    home.one_table(COUNTED, max_rejects="1")
    home.load("in/1.csv", "code,qty A,1 B,5000000000")
    home.one_table(dimension(qty={"type": "bigint"}), max_rejects="1")
    home.load()
    expect(home, "needs reload", "may fit now")
    assert (state(home).rows, state(home).quarantined) == (2, 0)


def test_stale_until_a_delivery_comes(home):
    home.one_table(COUNTED, max_age="1h")
    assert home.run().tables[0].stale
    expect(home, "stale", "None is pending", mend=lambda: home.deliver("in/1.csv", "code,qty A,1"))
    assert not home.run().tables[0].stale


def test_a_reload_is_no_delivery(home, monkeypatch):
    home.one_table(COUNTED, max_age="1h")
    home.load("in/1.csv", "code,qty A,1")
    due = now() + timedelta(hours=1)
    home.reload("dw.part")
    monkeypatch.setattr(holds, "now", lambda: due)
    assert (state(home).state, mfd(home.path, "status")) == ("stale", 1)


def test_the_remedy_for_a_rewritten_file_does_not_append_it_again(home):
    columns = [{"table": "dw.part", "column": "code", "type": "text"}]
    home.one_table(columns, load="append")
    home.load("in/1.csv", "code A B")
    home.deliver("in/1.csv", "code C B")
    assert not home.run().ok
    expect(home, "held", "rewritten", mend=lambda: home.one_table(columns, load="append", on_rewrite="replace"))
    assert sorted(home.rows("code")) == [("B",), ("C",)]
