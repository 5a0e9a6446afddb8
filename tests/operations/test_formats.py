"""Homes that other releases have stored."""

import io
import os
import shutil
import subprocess
import sys
import tarfile
from collections import Counter
from pathlib import Path

import pytest

from metaflow_dagster.errors import Refused
from tests.homes import ScratchHome, counting_unchanged, dimension
from tests.operations import story
from tests.seed_edits.small_star import follow_remedies, sold, star, status

ROOT = Path(__file__).parents[2]
RELEASED = ["5489d61"]  # add each release's commit here


def test_a_newer_ledger_is_refused_by_every_command_and_left_alone(any_home):
    any_home.one_table(dimension(email={"sensitive": "true"}))
    any_home.load("in/1.csv", "code,email A,a")
    any_home.deliver("in/2.csv", "code,email B,b")
    any_home.execute("update _mfd.format set version = version + 1")
    for command in ("run", "plan", "status", "rejects", "accept", "skip", "undo", "reload", "erase"):
        with pytest.raises(Refused, match=r"ledger has format 3.*Upgrade"):
            getattr(any_home, command)("dw.part", *["A"] * (command == "erase"))
    assert any_home.rows("code, email") == [("A", "a")]


def code_of(commit, folder):
    if not (shutil.which("git") and (ROOT / ".git").exists()):
        pytest.skip("not a git checkout")
    archive = subprocess.run(["git", "archive", commit, "metaflow_dagster"], cwd=ROOT, check=True, capture_output=True)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extraction_filter = getattr(tarfile, "data_filter", None)
        files.extractall(folder)
    return folder


_STORE = """
import sys, metaflow_dagster
assert metaflow_dagster.__file__.startswith(sys.argv[1])
home = metaflow_dagster.Home(sys.argv[2])
assert not home.run().ok
home.erase("dw.customer", "C9")
"""


def first_days_and_a_hold(home):
    story.first_days(home)
    home.deliver("in/product/9.csv", "code,price P1,dear")


@pytest.mark.parametrize("commit", [*RELEASED, "HEAD"])
def test_a_home_that_an_earlier_commit_stored_opens_whole_and_goes_on(any_home, tmp_path_factory, commit):
    code = code_of(commit, tmp_path_factory.mktemp("code"))
    old, new = any_home, ScratchHome(tmp_path_factory.mktemp("new"))
    for home in (old, new):
        first_days_and_a_hold(home)
    environment = {**os.environ, "PYTHONPATH": str(code)}
    subprocess.run([sys.executable, "-c", _STORE, code, old.path], cwd=code, env=environment, check=True)
    new.run()
    new.erase("dw.customer", "C9")
    assert story.differences(story.content(old), story.content(new)) == []
    for home in (old, new):
        home.skip("dw.product")
        home.undo("dw.product")
        story.deliver(home, 2, edition=1)
        home.load()
        home.reload("dw.customer")
    assert story.differences(story.content(old), story.content(new)) == []


@pytest.fixture
def released(any_home, tmp_path_factory):
    """Runs a line of Python on `home` with the code of the first release, which stores format 1."""
    code = code_of(RELEASED[0], tmp_path_factory.mktemp("code"))

    def run(line="assert home.run().ok"):
        script = f"import sys, metaflow_dagster; home = metaflow_dagster.Home(sys.argv[1]); {line}"
        environment = {**os.environ, "PYTHONPATH": str(code)}
        subprocess.run([sys.executable, "-c", script, any_home.path], cwd=code, env=environment, check=True)

    return run


def test_format_1_is_migrated_with_no_old_file_and_only_by_a_command_that_writes(any_home, released):
    home, columns = any_home, dimension(key="site code", town={"scd": "2"}, email={"sensitive": "true"})
    columns[1]["type"] = "decimal(4,2)"
    home.one_table(columns, "in/{site}/{date}.csv", deletes="missing")
    home.deliver("in/5/2026-03-05.csv", "code,town,email A,Rye,a")
    released("assert home.run().ok; home.erase('dw.part', ['5', 'A'])")
    shutil.rmtree(home.path / "in")
    assert (status(home).state, home.plan().ok, home.rows("version", "_mfd.format")) == ("loaded", True, [(1,)])
    home.load("in/5/2026-03-01.csv", "code,town,email A,Ayr,a B,Ely,b")
    assert home.versions("town, email") == [("Ayr", None, 1, 5), ("Ely", "b", 1, 5), ("Rye", None, 5, None)]
    assert (status(home).state, home.rows("version", "_mfd.format")) == ("loaded", [(2,)])


def test_undo_data_and_given_keys_of_format_1_still_serve(any_home, released):
    home = any_home
    home.one_table(dimension(town={}))
    home.deliver("in/1.csv", "code,town A,Ayr")
    home.deliver("in/2.csv", "code,town A,Ely B,Rye")
    released()
    assert home.plan().ok
    home.undo("dw.part")
    assert home.rows("sk, code, town") == [(1, "A", "Ayr")]
    assert home.rows("kind", "_mfd.blobs") == [("keys",), ("keys",)]
    assert home.rows("kind", "_mfd.undo_data", "kind = 'keys'") == []
    home.load("in/3.csv", "code,town C,Wem B,Rye")
    assert home.rows("sk, code") == [(1, "A"), (3, "C"), (4, "B")]


@pytest.mark.parametrize("path", ["in/*.csv", "in/{date}.csv"])
def test_the_next_snapshot_after_format_1_makes_no_false_version(any_home, released, path):
    home, rows = any_home, "code,town,price A,Ayr,1.50 B,,2 C,Ely,"
    home.one_table(dimension(town={"scd": "2"}, price={"type": "decimal(5,2)", "scd": "2"}), path, deletes="missing")
    home.deliver("in/2026-03-01.csv", f"{rows} D,Rye,4")
    released()
    untouched = home.rows("sk, _last_updated, _load_id", where="code != 'D'")
    loads = home.load("in/2026-03-02.csv", f"{rows} D,Wem,4")
    with counting_unchanged(Counter()) as filtered:
        loads += home.load("in/2026-03-03.csv", f"{rows} D,Wem,4")
    assert [(load.counts.updated, load.counts.ignored) for load in loads] == [(1, 3), (0, 4)]
    assert home.rows("sk, _last_updated, _load_id", where="code != 'D'") == untouched
    assert (home.rows("count(*), count(_row_hash)"), filtered.total()) == ([(5, 5)], 4)


def test_edits_made_with_the_upgrade_are_told_from_the_seeds_that_format_1_had(any_home, released):
    home, parent = any_home, dimension(town={})
    parent[1]["type"] = "bigint"
    star(home, parent[1:])
    home.deliver("in/2026-03-01.csv", "code,town 2,Ayr 1,Ely")
    home.deliver("sales/2026-03-02.csv", "id,sold,code 1,2026-03-02,2")
    released()
    star(home, [*parent[:2], {**parent[2], "expression": "upper(town)"}])
    assert follow_remedies(home) == ["mfd reload dw.part"]
    assert sold(home, "town") == [(1, "AYR")]


def test_a_key_that_becomes_text_is_held_although_format_1_kept_no_type_in_its_fingerprint(any_home, released):
    columns = dimension(town={})
    any_home.one_table([columns[0], {**columns[1], "type": "int"}, columns[2]])
    any_home.deliver("in/1.csv", "code,town 007,Ayr")
    released()
    any_home.one_table(columns)
    assert "read differently" in any_home.held()
    assert follow_remedies(any_home) == ["mfd reload dw.part"]
    assert any_home.rows("code", where="not _is_deleted") == [("007",)]
