"""After any undos and erasures, a reload, a rebuild or a migrated edit leaves the star as it was, or is refused.

Any table may have a load taken back here, be it a correction or not. No fresh home could be given the same input, so
the home is compared with itself. MFD_SEED and MFD_HISTORIES vary the histories.
"""

import os
import random
from contextlib import suppress

from metaflow_dagster.errors import Held, Refused, UsageError
from tests.seed_edits import feeds
from tests.seed_edits.contents import differences, read_tables
from tests.seed_edits.star import CHOICES, Star, edits
from tests.seed_edits.story import Story
from tests.seed_edits.test_any_edits import files_kept_open

_VARIED = (
    *("part_staging", "sale_staging", "sale_load", "sale_files", "sale_surrogate", "deletes", "changed_at", "town"),
    *("mart", "part_second_source", "part_key"),
)
_DAYS = (1, 3, 4, 5)  # few, so that many deliveries are corrections


class UndoStory(Story):
    def take_back(self, role, day):
        """Undo the last load, or with a `day` that delivery, in a table or in it and its staging."""
        tables = {each.table for each in self.home.status().tables}
        for table in (name for name in role.split() if name in tables):
            loads = f"select delivery from _mfd.loads where table_name = '{table}' and outcome = 'loaded'"
            named = [name for name in self.home.query(loads)["delivery"] if day and feeds.date(day) in name]
            with suppress(Refused, Held, UsageError):
                self.home.undo(table, next(reversed(named), None))

    def erase(self):
        with suppress(UsageError):  # it has no such member
            self.home.erase("dw.part", [{"site": "1", "code": "2"}[name] for name in self.star.part_key.split()])

    def repair(self, verb, table):
        if table in {each.table for each in self.home.status().tables}:
            with suppress(Refused):
                getattr(self.home, verb)(table)

    def rename_and_back(self, name):
        for _ in range(2):
            self.edit(name, edits(self.choices, name)[0])
            self.follow_remedies()


def draw_history(seed, number):
    """Draw the choices, the steps up to the comparison's first half, and those that must change nothing."""
    draw = random.Random(f"undo {seed} {number}")
    start = {name: draw.choice(CHOICES[name][1:]) for name in _VARIED if draw.random() < 0.35}
    role, steps = draw.choice(["part", "sale"]), [("erase",)] * (draw.random() < 0.3)
    start |= {"tier_cells": {"sensitive": "true"}} if steps else {}
    takers = ["mart.part dw.part", "mart.part dw.part stg.part", "mart.part"]
    takers = takers if role == "part" else ["dw.sale", "dw.sale", "dw.sale stg.sale"]
    for variant in range(1, 4):
        steps += [("deliver", role, draw.choice(_DAYS), variant), ("follow_remedies",)]
        if draw.random() < 0.5:
            steps += [("take_back", draw.choice(takers), draw.choice([0, 0, 0, *_DAYS[1:]])), ("follow_remedies",)]
    return start, steps, _draw_harmless(draw, role, Star(start))


def _draw_harmless(draw, role, star):
    """Draw two steps. Left out are the staging that needs a rebuild, and `consolidate`, which takes any file there."""
    tables = [f"dw.{role}"] * 3 + [f"stg.{role}", "dw.part", "mart.part"]
    tables = [name for name in tables if name != "dw.sale" or star.sale_load != "consolidate"]
    steps = [("edit", "folder", "feed"), ("rename_and_back", f"{role}_name")]
    steps += [("repair", verb, table) for verb in ("reload", "rebuild") for table in draw.sample(tables, 2)]
    if role == "part" or star.sale_files != "undated":
        kinds = ["replace"] if role == "sale" and star.sale_load == "replace" else ["replace", "append"]
        now = getattr(star, f"{role}_staging")
        steps += [("edit", f"{role}_staging", "" if now else draw.choice(kinds))] * 2 * (now in ("", *kinds))
    return draw.sample(steps, 2)


def replay(path, start, steps, harmless):
    """List what the harmless steps changed."""
    story = UndoStory(path, start)
    story.write_all()
    with files_kept_open():
        story.run()
        story.play(steps)
        _, before = read_tables(story.home)
        for step in harmless:
            story.play([step, ("run",)])
        after = catalog, _ = read_tables(story.home)
    return [found for found in differences(story, (catalog, before), after) if not found.startswith("stg.")]


def test_harmless_steps_change_nothing_after_any_undos(tmp_path):
    seed, histories = os.environ.get("MFD_SEED", "1"), int(os.environ.get("MFD_HISTORIES", 8))
    for number in range(histories):
        history = draw_history(seed, number)
        changes = replay(tmp_path / str(number), *history)
        assert not changes, "\n".join([f"History {number} fails: replay(path, *{history})", *changes])


def test_a_rebuild_after_a_staged_correction_was_undone(tmp_path):
    steps = [("deliver", "sale", 3, 1), ("follow_remedies",), ("take_back", "dw.sale", 0)]
    assert not replay(tmp_path, {"sale_staging": "append"}, steps, [("repair", "rebuild", "dw.sale")])
