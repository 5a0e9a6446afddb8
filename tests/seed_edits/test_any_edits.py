"""Random histories of seed edits and loads must end, by the remedies of `status`, where a fresh home does.

MFD_SEED, MFD_HISTORIES and MFD_STEPS vary them. With MFD_FOCUS=6 each history keeps to about six of the choices, so
that its edits meet more often. A failing history is printed as a call of `replay`, and MFD_SHRINK=1 first leaves out
all that it can. Use `pytest -s` to see the counts.
"""

import os
import random
import shutil
import tempfile
import traceback
from collections import Counter
from contextlib import ExitStack, closing, contextmanager, nullcontext
from pathlib import Path
from unittest.mock import patch

import pytest

from metaflow_dagster.metadata.seed_files import SEED_FILES
from metaflow_dagster.metadata.settings import AUDIT_ROLES
from metaflow_dagster.warehouse import open_warehouse
from tests.homes import scratch_postgres
from tests.seed_edits.contents import differences, read_tables
from tests.seed_edits.star import CHOICES, NOT_EDITED, Star, edits
from tests.seed_edits.story import Story, draw_focus, draw_start, draw_steps
from tests.servers import server

HISTORIES_PER_START = 5  # on DuckDB they share a copy of the first run


class FreshHomeHeld(Exception):
    """The final seeds cannot load the files, so there is nothing to compare with."""


@contextmanager
def files_kept_open():
    """Give each command a new connection to its DuckDB file, which stays open. Opening it takes a third of the time."""
    opened = {}

    def connect(settings, waiting, create):
        if settings.warehouse not in opened:
            opened[settings.warehouse] = stack.enter_context(closing(open_warehouse(settings, waiting)))
        return opened[settings.warehouse].connect_again()

    with ExitStack() as stack, patch("metaflow_dagster.home.runs.open_warehouse", connect):
        yield


class Player:
    """Plays histories in a scratch folder."""

    def __init__(self, folder, on_postgres=False):
        self.folder, self.warehouse = folder, scratch_postgres if on_postgres else nullcontext
        self._first = None
        self.remedies = Counter()

    def replay(self, start, steps):
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=self.folder)))
            story = self._started(folder / "edited", start, stack.enter_context(self.warehouse()))
            stack.enter_context(nullcontext() if story.warehouse else files_kept_open())
            try:
                story.play(steps)
            finally:  # remedies that lead nowhere are no fault either, if the files cannot be loaded
                fresh = story.afresh(folder / "fresh", stack.enter_context(self.warehouse()))
                if holds := [table.hold.reason for table in fresh.run().tables if table.hold]:
                    raise FreshHomeHeld(holds[0])
            found = list(differences(story, read_tables(story.home), read_tables(fresh.home)))
            assert not found, "\n".join([*found, f"after {story.remedies}"])
            self.remedies.update(remedy.split()[1] for remedy in story.remedies)

    def _started(self, path, start, warehouse):
        story = Story(path, start, warehouse)
        if warehouse:
            story.write_all()
            story.run()
            return story
        if not self._first or self._first.choices != start:
            shutil.rmtree(self.folder / "first", ignore_errors=True)
            self._first = Story(self.folder / "first", start)
            self._first.write_all()
            self._first.run()
        story.copy_of(self._first)
        return story

    def fault(self, start, steps):
        """Give what went wrong in a history, or None."""
        try:
            self.replay(start, steps)
        except FreshHomeHeld:
            raise
        except Exception as error:
            return str(error) if isinstance(error, AssertionError) and error.args else traceback.format_exc(-4)
        return None

    def shrunk(self, start, steps):
        def fails(start, steps):
            try:
                return self.fault(start, steps)
            except FreshHomeHeld:
                return False

        for place in reversed(range(len(steps))):
            steps = fewer if fails(start, fewer := steps[:place] + steps[place + 1 :]) else steps
        if fails(fewer := {name: start[name] for name in start if any(name in step for step in steps)}, steps):
            start = fewer
        for name in list(start):
            start = fewer if fails(fewer := {n: value for n, value in start.items() if n != name}, steps) else start
        return start, steps


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory(dir="/dev/shm" if Path("/dev/shm").is_dir() else None) as name:
        yield Path(name)


def draw_history(seed, number):
    group, count = number // HISTORIES_PER_START, int(os.environ.get("MFD_STEPS", 5))
    focus = draw_focus(random.Random(f"focus {seed} {group}"), int(os.environ.get("MFD_FOCUS", 0)))
    start = draw_start(random.Random(f"start {seed} {group}"), focus)
    return start, draw_steps(random.Random(f"steps {seed} {number}"), start, count, focus)


@pytest.mark.parametrize(("on_postgres", "histories"), [(False, 30), (True, 6)], ids=["duckdb", "postgres"])
def test_any_edits_end_where_a_fresh_home_does(folder, on_postgres, histories):
    if on_postgres:
        server("postgres")
    seed, histories = os.environ.get("MFD_SEED", "1"), int(os.environ.get("MFD_HISTORIES", histories))
    player, outcomes, taken = Player(folder, on_postgres), Counter(), Counter()
    for number in range(histories):
        start, steps = draw_history(seed, number)
        try:
            fault = player.fault(start, steps)
        except FreshHomeHeld as reason:
            print(f"History {number} is not compared: {reason}")
            outcomes["not compared"] += 1
            continue
        outcomes["failed" if fault else "agreed"] += 1
        taken.update(() if fault else (step[0] for step in steps))
        if fault and os.environ.get("MFD_SHRINK"):
            start, steps = player.shrunk(start, steps)
            fault = player.fault(start, steps)
        if fault:
            print(f"History {number} fails: replay({start}, {steps})\n{fault}\n", flush=True)
    print(f"Seed {seed}: {dict(outcomes)}, {taken.total()} steps {dict(taken)}, remedies {dict(player.remedies)}")
    assert not outcomes["failed"]
    assert outcomes["not compared"] <= 1 + histories // 50


def edited_fields():
    """Find the seed fields whose cells an edit changes, from the default choices with all tables present."""
    fields = set()
    present = {"site": "there", "mart": "copy", "target": "out/a.csv", "seen": CHOICES["seen"][1]}
    for start in (
        present | {"rate": "sheet first"},
        present | {"rate": "main.rate"},
        {"mart": "copy", "check": CHOICES["check"][1]},
    ):
        before = Star(start).seeds()
        for name in CHOICES:
            for after in (Star(start | {name: value}).seeds() for value in edits(start, name)):
                for seed, rows in after.items():
                    in_place = len(rows) == len(before[seed]) and name != "row_order"
                    for old, new in zip(before[seed], rows, strict=True) if in_place else ():
                        fields |= {f"{seed}:{f}" for f in {*old, *new} if (old.get(f) or "") != (new.get(f) or "")}
    return fields


def test_each_seed_field_is_edited_or_has_a_reason():
    fields = {f"{layout.file}:{field.name}" for layout in SEED_FILES.values() for field in layout.fields}
    assert fields - edited_fields() == set(NOT_EDITED), "Give the field a choice in star.py, or a line in NOT_EDITED."
    assert {role for roles in CHOICES["audit"] for role in roles} == set(AUDIT_ROLES)
