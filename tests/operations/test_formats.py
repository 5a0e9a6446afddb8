"""Homes that other releases have stored."""

import io
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from metaflow_dagster.errors import Refused
from tests.homes import ScratchHome, dimension
from tests.operations import story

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
def test_a_home_that_an_earlier_commit_stored_opens_whole_and_goes_on(tmp_path, commit):
    code = code_of(commit, tmp_path / "code")
    old, new = ScratchHome(tmp_path / "old"), ScratchHome(tmp_path / "new")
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
