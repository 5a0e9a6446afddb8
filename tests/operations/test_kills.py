"""`kill -9` at random moments. MFD_TEST_KILLS sets how many must land on each warehouse, MFD_TEST_SEED the moments."""

import os
import random
import shutil
import time
from collections import Counter
from contextlib import contextmanager
from itertools import pairwise

import pytest

from tests.homes import WAREHOUSES, ScratchHome
from tests.operations import story
from tests.operations.processes import Child, unix_only

KILLS = int(os.environ.get("MFD_TEST_KILLS", "6"))
MOST_PER_STEP = 2 if KILLS < 50 else 8


@contextmanager
def new_home(folder, warehouse):
    with WAREHOUSES[warehouse]() as url:
        yield ScratchHome(folder, url)
    shutil.rmtree(folder)


def undisturbed(home):
    """How long each step takes, and what it leaves."""
    for prepare, act in story.STEPS:
        if prepare:
            prepare(home)
        child = Child(act, home.path)
        child.succeed()
        yield time.monotonic() - child.began, story.content(home)


def disturbed(home, expected, chance, kills):
    for (prepare, act), (seconds, content) in zip(story.STEPS, expected, strict=True):
        if prepare:
            prepare(home)
        for attempt in range(MOST_PER_STEP):
            if not Child(act, home.path).kill_after(chance.uniform(0, seconds / (1 + attempt / 4))):
                break
            kills[act.__name__] += 1
        else:
            act(home.path)
        assert story.differences(story.content(home), content) == [], (prepare, act)


@unix_only
@pytest.mark.parametrize("warehouse", WAREHOUSES)
def test_killed_commands_end_as_undisturbed_ones(tmp_path, warehouse):
    with new_home(tmp_path / "calm", warehouse) as home:
        expected = list(undisturbed(home))
    assert all(story.differences(before, after) for (_, before), (_, after) in pairwise(expected))
    chance, kills = random.Random(os.environ.get("MFD_TEST_SEED", "1")), Counter()
    while kills.total() < KILLS:
        with new_home(tmp_path / "killed", warehouse) as home:
            disturbed(home, expected, chance, kills)
            assert [path for path in (home.path / ".mfd/work").rglob("*.*") if path.name != "sweep.lock"] == []
        print(f"{warehouse}: {kills.total()} kills, {dict(kills)}")
