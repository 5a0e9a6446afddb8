"""What is kept, and for how long."""

import json
import os
import signal
from pathlib import Path

import pytest

from metaflow_dagster import Home
from metaflow_dagster.datasets.stores.folder import FolderStore
from metaflow_dagster.frames import spool
from metaflow_dagster.frames.work_folder import working_in
from metaflow_dagster.ledger.format import COLUMNS
from metaflow_dagster.loading.writer import Writer
from metaflow_dagster.sources import connections
from tests.homes import DATED, dimension
from tests.operations.processes import Child, unix_only

COUNTED = dimension(qty={"type": "int"})


def test_undo_data_and_corrected_quarantine_go_after_ten_loads(home):
    home.one_table(COUNTED, path=DATED, max_rejects="1")
    for edition in range(14):
        home.load("in/2026-03-01.csv", f"code,qty A,{edition} B,bad{edition}")
    assert home.rows("count(distinct load_id)", "_mfd.undo_data") == [(10,)]
    assert home.rows("count(*)", "_mfd.rejects") == [(11,)]
    for _ in range(10):
        home.undo("dw.part")
    assert [reject.raw["qty"] for reject in home.rejects()] == ["bad3"]


def test_consolidations_keep_two_lists_of_files_and_show_each_bad_row_once(any_home):
    any_home.one_table(COUNTED, load="consolidate", max_rejects="1")
    any_home.deliver("in/0.csv", "code,qty Z,bad")
    for number in range(1, 6):
        any_home.load(f"in/{number}.csv", f"code,qty P{number},1")
    lists = [json.loads(detail).get("files", ()) for _, detail in any_home.rows("load_id, detail", "_mfd.loads")]
    assert list(map(len, lists)) == [0, 0, 0, 5, 6]
    assert (any_home.rows("count(*)", "_mfd.rejects"), len(any_home.rejects())) == ([(2,)], 1)
    any_home.undo("dw.part")
    assert (any_home.load(), any_home.rows("count(*)"), len(any_home.rejects())) == ([], [(4,)], 1)


def test_a_run_with_nothing_to_do_reads_no_file_and_records_nothing(any_home, monkeypatch):
    any_home.one_table(COUNTED)
    any_home.load("in/1.csv", "code,qty A,1")
    monkeypatch.setattr(connections, "_SETTLING_SECONDS", -1)
    any_home.load()
    before = any_home.rows("*", "_mfd.loads")
    monkeypatch.setattr(FolderStore, "local", lambda *_: pytest.fail("a file was read"))
    assert (any_home.load(), any_home.rows("*", "_mfd.loads")) == ([], before)


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def die_while_spilling(path):
    spool.MEMORY_BUDGET = 0
    Home(path).run(progress=lambda progress: progress.rows and die())


@unix_only
def test_the_spools_of_a_killed_run_are_removed(any_home):
    any_home.one_table(COUNTED)
    any_home.deliver("in/1.csv", "code,qty A,1 A,1")
    Child(die_while_spilling, any_home.path).finish()
    assert list(any_home.path.glob(".mfd/work/spool-*/*"))
    any_home.load()
    assert {path.name for path in any_home.path.glob(".mfd/work/*")} <= {"sweep.lock"}


def test_what_duckdb_had_spilt_is_removed(home):
    home.one_table(COUNTED)
    home.put(".mfd/spill/left.tmp", "")
    home.load()
    assert list(home.path.glob(".mfd/spill/*")) == []


def test_the_spools_of_a_living_run_are_left_alone(home, monkeypatch):
    def another_run_starts(progress):
        with working_in(home.path):
            seen.extend(home.path.glob(".mfd/work/spool-*/*"))

    seen = []
    monkeypatch.setattr(spool, "MEMORY_BUDGET", 0)
    home.one_table(COUNTED)
    home.deliver("in/1.csv", "code,qty A,1 A,1")
    assert home.run(progress=another_run_starts).ok and seen


def through_a_file(home, target):
    home.seeds(
        datasets=[{"dataset": "feed", "path": "in/*.csv"}, {"dataset": "lake", "path": target}],
        tables=[
            {"table": "lake.part", "source": "feed", "load": "replace", "target": "lake"},
            {"table": "dw.part", "source": "lake.part", "load": "replace"},
        ],
    )


def die_before(path, moment):
    setattr(*{"commit": (Writer, "prune"), "rename": (FolderStore, "publish")}[moment], die)
    Home(path).run()


@unix_only
def test_a_file_that_was_staged_but_never_committed_is_removed(any_home):
    through_a_file(any_home, "out/{date:%Y%m%dT%H%M%S%f}/part.csv")
    any_home.deliver("in/1.csv", "code A")
    Child(die_before, any_home.path, "commit").finish()
    assert [path.name[:5] for path in any_home.path.glob("out/*/*")] == [".mfd-"]
    any_home.load()
    assert [path.name for path in any_home.path.glob("out/*/*")] == ["part.csv"]


@unix_only
def test_a_committed_file_gets_its_name_before_a_dependent_reads_it(any_home):
    through_a_file(any_home, "out/part.csv")
    any_home.load("in/1.csv", "code old")
    any_home.deliver("in/2.csv", "code new")
    Child(die_before, any_home.path, "rename").finish()
    assert "old" in (any_home.path / "out/part.csv").read_text()
    assert any_home.run("dw.part").ok
    assert (any_home.rows("code"), any_home.rows("*", "_mfd.renames")) == ([("new",)], [])


def test_the_manual_describes_every_table_and_column_of_the_ledger():
    lines = (Path(__file__).parents[2] / "docs/operating.md").read_text(encoding="utf-8").splitlines()
    for table, columns in COLUMNS.items():
        (line,) = [line for line in lines if line.startswith(f"| `{table}` |")]
        assert [name for name in columns if f"`{name}`" not in line] == []


def test_each_load_has_its_duration_and_the_run_that_made_it(any_home):
    any_home.one_table(dimension())
    any_home.deliver("in/1.csv", "code A")
    any_home.load("in/2.csv", "code B")
    any_home.load("in/3.csv", "code C")
    _, runs, seconds = zip(*any_home.rows("delivery, run_id, seconds", "_mfd.loads", "outcome = 'loaded'"), strict=True)
    assert runs[0] == runs[1] != runs[2] and min(seconds) > 0
