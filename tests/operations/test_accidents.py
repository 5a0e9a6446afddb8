"""Each accident gives a clear message and no traceback, and the next run finishes the job."""

import os
import shutil
import tempfile
import threading
from dataclasses import replace
from pathlib import Path

import pytest

from metaflow_dagster import Home
from metaflow_dagster.frames import spool
from metaflow_dagster.loading import loader
from tests.homes import ScratchHome, dimension
from tests.operations.processes import Child, mfd, unix_only, wait_until

NOBODY = 65534


def codes(count, start=0):
    return " ".join(["code", *(f"P{n}" for n in range(start, start + count))])


def to_a_file(home):
    home.seeds(
        datasets=[{"dataset": "feed", "path": "in/*.csv"}, {"dataset": "lake", "path": "out/all.csv"}],
        tables=[{"table": "lake.part", "source": "feed", "load": "consolidate", "target": "lake"}],
    )


def fails_clearly(child, *words, code=1):
    ended, text = child.finish()
    assert ended == code and all(word in text for word in words), text
    assert "Traceback" not in text and "Unexpected" not in text and "panic" not in text, text


def run_with_little_room(path, size, spilling=False):
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    if spilling:
        spool.MEMORY_BUDGET = 0
    return mfd(path, "run")


@unix_only
@pytest.mark.parametrize(("size", "rows"), [(2_000, 10), (100_000, 20_000), (600_000, 150_000)])
def test_a_full_disk_under_the_warehouse(home, size, rows):
    """While the file is created, while its log is written, and while rows go straight to the file."""
    home.one_table(dimension(), load="append")
    home.deliver("in/1.csv", codes(rows))
    fails_clearly(Child(run_with_little_room, home.path, size), "warehouse.duckdb", "File too large")
    home.load()
    assert home.rows("count(*), max(sk)") == [(rows, rows)]


@unix_only
def test_a_full_disk_under_a_spool(home):
    home.one_table(dimension())
    home.deliver("in/1.csv", codes(50_000) + " A A")  # repeated keys keep the rows from being written at once
    fails_clearly(Child(run_with_little_room, home.path, 200_000, True), "dw.part failed", "File too large")
    assert list(home.path.glob(".mfd/work/spool-*")) == []
    home.load()
    assert home.rows("count(*)") == [(50_001,)]


@unix_only
def test_a_full_disk_under_a_file_target_keeps_the_old_file(home):
    to_a_file(home)
    home.load("in/1.csv", codes(1))
    home.deliver("in/2.csv", codes(50_000, start=1))
    fails_clearly(Child(run_with_little_room, home.path, 200_000), "out/all.csv", "File too large")
    assert [path.read_text().split() for path in (home.path / "out").iterdir()] == [["code", "P0"]]
    home.load()
    assert len((home.path / "out/all.csv").read_text().split()) == 50_002


def erase_with_little_room(path):
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    return mfd(path, "erase", "dw.part", "A")


@unix_only
def test_a_full_disk_under_an_erasure(home):
    home.one_table(dimension(email={"sensitive": "true"}))
    home.load("in/1.csv", "code,email A,secret")
    fails_clearly(Child(erase_with_little_room, home.path), "File too large", "Erase again")
    home.erase("dw.part", "A")
    assert not any(b"secret" in path.read_bytes() for path in home.path.glob("*warehouse*"))


@pytest.fixture
def open_home():
    """Where a user other than root can reach it."""
    folder = Path(tempfile.mkdtemp())
    yield ScratchHome(folder)
    shutil.rmtree(folder)


def run_unprivileged(path, warm_up):
    """The interpreter may lie where the other user cannot read, so a first run imports all that is needed."""
    if os.geteuid() == 0:
        mfd(warm_up, "run")
        os.setgid(NOBODY)
        os.setuid(NOBODY)
    return mfd(path, "run")


@unix_only
@pytest.mark.parametrize(
    ("name", "mode"), [("out", 0o555), (".", 0o555), ("warehouse.duckdb", 0o444), (".mfd/work", 0o555), ("in/2.csv", 0)]
)
def test_what_may_not_be_written_or_read(open_home, tmp_path, name, mode):
    home = open_home
    to_a_file(home)
    home.load("in/1.csv", codes(1))
    home.deliver("in/2.csv", codes(1, start=1))
    shutil.copytree(home.path, tmp_path / "copy")
    for path in (home.path, *home.path.rglob("*")):
        path.chmod(0o777)
    (home.path / name).chmod(mode)
    fails_clearly(Child(run_unprivileged, home.path, tmp_path / "copy"), name, "Permission denied")
    (home.path / name).chmod(0o777)
    home.load()
    assert [path.read_text().split() for path in (home.path / "out").iterdir()] == [["code", "P0", "P1"]]


def test_a_file_that_is_still_being_written_is_not_committed(any_home):
    def keep_writing(progress):
        if progress.rows:
            with (any_home.path / "in/1.csv").open("a") as file:
                file.write("late\n")

    any_home.one_table(dimension(), load="append")
    any_home.deliver("in/1.csv", codes(2))
    (result,) = any_home.run(progress=keep_writing).tables
    assert (result.rows, result.failure) == (None, "in/1.csv changed while it was read. The next run will take it.")
    any_home.load()
    assert any_home.rows("count(*)") == [(5,)]


@pytest.mark.parametrize("first", ["code,qty A,1", "code,qty A,half"])
def test_a_file_that_is_replaced_during_the_read_loads_as_it_is_now(any_home, first):
    def replace_once(progress):
        if progress.rows and (any_home.path / "new").exists():
            (any_home.path / "new").replace(any_home.path / "in/1.csv")

    any_home.one_table(dimension(qty={"type": "int"}), load="append")
    any_home.deliver("in/1.csv", first)
    any_home.deliver("new", "code,qty B,2")
    assert any_home.run(progress=replace_once).ok
    assert (any_home.rows("sk, code"), any_home.load()) == ([(1, "B")], [])


def run_until_interrupted(path):
    """Stays in the middle of the second file's transaction, still reporting progress as a long read does."""
    original = loader.Loader.__init__

    def slowly(self, catalog, warehouse, connections, options):
        def report(event):
            if event.text == "in/2.csv" and event.rows:
                print("in the middle", flush=True)
                if threading.current_thread() is threading.main_thread():
                    threading.Event().wait(60)
                wait_until(lambda: (path / "interrupted").exists())

        original(self, catalog, warehouse, connections, replace(options, progress=report))

    loader.Loader.__init__ = slowly
    return mfd(path, "run")


@unix_only
@pytest.mark.parametrize("threads", [1, 3])
def test_ctrl_c_keeps_whole_loads_only(any_home, threads):
    names = ["dw.one", "dw.two", "dw.three"]
    any_home.settings(f"parallel = {threads}")
    any_home.seeds(
        datasets=[{"dataset": "feed", "path": "in/*.csv"}],
        tables=[{"table": name, "source": "feed", "load": "append"} for name in names],
    )
    for number in range(1, 7):
        any_home.deliver(f"in/{number}.csv", codes(10, start=10 * number))
    child = Child(run_until_interrupted, any_home.path)
    wait_until(lambda: child.printed.count("in the middle") == threads)
    child.interrupt()
    any_home.put("interrupted", "")
    fails_clearly(child, "Interrupted", code=130)
    assert all(table.pending for table in Home(any_home.path).status().tables)
    any_home.load()
    assert [any_home.rows("count(*), count(distinct code)", name) for name in names] == [[(60, 60)]] * 3
