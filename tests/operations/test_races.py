"""Several processes on one home, and waiting for locks."""

import os
import subprocess
import sys
from contextlib import contextmanager

import pytest

from metaflow_dagster import Home
from metaflow_dagster.errors import Unavailable
from tests.homes import ScratchHome, dimension, reference, scratch_postgres
from tests.operations import story
from tests.operations.processes import CONTEXT, PATIENCE, Child, mfd, unix_only, wait_until


@pytest.fixture
def postgres_home(tmp_path):
    with scratch_postgres() as url:
        yield ScratchHome(tmp_path, url)


def run_together(barrier, path, select):
    barrier.wait(PATIENCE)
    assert Home(path).run(select).ok


def race(home, *selections):
    barrier = CONTEXT.Barrier(len(selections))
    for child in [Child(run_together, barrier, home.path, select) for select in selections]:
        child.succeed()


def test_first_runs_race_to_create_the_ledger_and_load_everything_once(any_home, tmp_path_factory):
    calm = ScratchHome(tmp_path_factory.mktemp("calm"))
    for home in (calm, any_home):
        story.first_days(home)
    race(any_home, (), (), ())
    calm.load()
    assert story.differences(story.content(any_home), story.content(calm)) == []
    loads = "table_name, delivery", "_mfd.loads", "outcome = 'loaded'"
    assert any_home.rows(*loads) == calm.rows(*loads)
    assert any_home.rows("version", "_mfd.format") == [(2,)]


def test_children_that_infer_the_same_parents_at_once_make_one_member_each(any_home):
    children = ["dw.sale", "dw.stock", "dw.scrap"]
    any_home.seeds(
        datasets=[{"dataset": "parts", "path": "parts/*.csv"}, {"dataset": "facts", "path": "facts/*.csv"}],
        tables=[{"table": "dw.part", "source": "parts"}, *({"table": name, "source": "facts"} for name in children)],
        columns=dimension() + dimension("dw.s*", part=reference("dw.part", "code", on_missing="infer")),
    )
    any_home.deliver("facts/1.csv", " ".join(["code", *(f"P{n}" for n in range(200))]))
    race(any_home, *children)
    assert len(members := any_home.rows("code, sk")) == 200
    assert all(any_home.rows("code, part", name) == members for name in children)


def test_a_long_run_sees_what_others_did_between_its_steps(postgres_home):
    home = postgres_home
    home.one_table(dimension(), load="consolidate")
    home.deliver("in/1.csv", "code A")
    with home.loader() as loader:
        loader.load("dw.part")
        home.load("in/2.csv", "code B")
        assert (loader.load("dw.part").loads, home.rows("code")) == ((), [("A",), ("B",)])
        home.undo("dw.part")
        loader.load("dw.part")
        assert loader.ledger.history("dw.part").last.delivery == "in/1.csv"


@contextmanager
def another_program_holding(path):
    code = "import duckdb, sys; held = duckdb.connect(sys.argv[1]); print(flush=True); sys.stdin.read()"
    with subprocess.Popen([sys.executable, "-c", code, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        yield other


def test_a_program_that_holds_the_duckdb_file_is_named_and_waited_for(home, caplog):
    home.one_table(dimension())
    home.load("in/1.csv", "code A")
    home.deliver("in/2.csv", "code B")
    with another_program_holding(home.path / "warehouse.duckdb") as other:
        home.settings('lock_timeout = "1s"')
        with pytest.raises(Unavailable, match=rf"Gave up after 1 s.*PID {other.pid}.*lock_timeout"):
            home.status()
        assert f"PID {other.pid}" in caplog.text
        home.settings()
        assert home.run(progress=lambda progress: other.stdin.close()).ok
    assert home.rows("code") == [("A",), ("B",)]


def test_a_run_gives_up_after_lock_timeout_and_names_the_holder(any_home):
    any_home.settings('lock_timeout = "1s"')
    any_home.one_table(dimension())
    with any_home.loader() as loader, loader.locked(["dw.part"]):
        code, text = Child(mfd, any_home.path, "run").finish()
    assert (code, "Traceback" in text) == (1, False)
    assert "Waiting for" in text and "Gave up" in text and f"process {os.getpid()}" in text


@unix_only
def test_ctrl_c_ends_the_wait_of_a_thread(any_home):
    any_home.settings("parallel = 2")
    any_home.seeds(
        datasets=[{"dataset": "feed", "path": "in/*.csv"}],
        tables=[{"table": name, "source": "feed", "load": "append"} for name in ("dw.one", "dw.two")],
    )
    with any_home.loader() as loader, loader.locked(["dw.one"]):
        child = Child(mfd, any_home.path, "run")
        wait_until(lambda: "Waiting for" in child.printed)
        child.interrupt()
        code, text = child.finish()
    assert (code, "Interrupted" in text) == (130, True)
