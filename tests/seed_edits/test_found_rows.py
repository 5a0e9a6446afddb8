"""Short histories that once ended with other rows than a fresh home has."""

import pytest

from tests.seed_edits.test_any_edits import Player

RUN, MEND = ("run",), ("follow_remedies",)
STAGED, SWITCHED_OFF = {"part_staging": "replace"}, ("edit", "part", "inactive")
SITE_IN_KEY = {"site": "there", "part_site": "reference"}
ONLY_GOLD = {"allowed": "gold|-"}
NO_PART_4 = ("edit", "comment", "4")

HISTORIES = {
    "a parent's bad row is let in": (
        {"tier_cells": ONLY_GOLD, "on_missing": "unknown", "mart": "copy"},
        [("edit", "tier", None)],
    ),
    "a parent gains a source": (
        {"comment": "4", "on_missing": "unknown"},
        [("edit", "part_second_source", "")],
    ),
    "a member is reloaded away": ({}, [NO_PART_4, MEND, ("edit", "on_missing", "reject")]),
    "a member with no versions is reloaded away": ({"town": "1", "on_missing": "unknown"}, [NO_PART_4]),
    "a key's parent gains a surrogate key": (
        SITE_IN_KEY | {"site_surrogate": False},
        [("edit", "site_surrogate", True)],
    ),
    "a key's parent loses its surrogate key": (
        SITE_IN_KEY | {"sale_site": "plain"},
        [("edit", "site_surrogate", False)],
    ),
    "a column becomes a reference as its row turns bad": (
        {"sale_load": "merge", "key_type": "bigint"},
        [("edit", "site", "there"), ("edit", "shipped_required", "true")],
    ),
    "a wildcard follows a type 2 column that left": ({}, [("edit", "town", None), RUN, ("edit", "note", "*")]),
    "files pass an inactive table": (
        STAGED,
        [SWITCHED_OFF, ("deliver", "part", 5, 1), RUN, ("deliver", "part", 6, 1), RUN],
    ),
    "a correction passes an inactive table": (STAGED, [SWITCHED_OFF, ("deliver", "part", 1, 3), RUN]),
    "the file that outdated a late one is undone": (
        {"sale_load": "replace", "sale_part": None},
        [("deliver", "sale", 2, 2), RUN, ("undo", "sale")],
    ),
    # In these the product was right, and the comparison asked for more than is promised.
    "a part comes after its sale": ({"skip_footer": "1", "on_missing": "reject"}, [("edit", "mart", "copy")]),
    "only one home needs the unknown member": (
        {"part_where": "town <> 'Rye'", "on_missing": "unknown"},
        [("edit", "mart", "copy")],
    ),
    "a new source has a file of an undone day": ({}, [("undo", "part"), ("edit", "part_second_source", "tier")]),
    "a value outlasts its archived file": (
        {"part_second_source": "tier"},
        [("archive", "part"), ("edit", "tier_cells", ONLY_GOLD)],
    ),
    "a new source's file was archived": (
        {"part_feed": "other_part", "skip_footer": "1"},
        [("archive", "part"), ("edit", "part_second_source", "")],
    ),
}


@pytest.mark.parametrize("name", HISTORIES)
def test_a_history_ends_where_a_fresh_home_does(tmp_path, name):
    Player(tmp_path).replay(*HISTORIES[name])
