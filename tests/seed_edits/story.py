"""Draws a history of edits and loads, and plays it on a home as a user would."""

import csv
import re
import shutil
from contextlib import suppress

from metaflow_dagster import Home
from metaflow_dagster.errors import Held, Refused
from tests.seed_edits import feeds
from tests.seed_edits.remedies import follow_remedies, run
from tests.seed_edits.star import CHOICES, DEFAULTS, Star, edits

_TABLES_BESIDE = ("mart", "rate", "site", "part_staging", "sale_staging")
_SHAPING = (
    *_TABLES_BESIDE,
    *("part", "part_name", "part_key", "part_load", "part_surrogate", "part_site", "part_feed", "part_second_source"),
    *(
        "sale",
        "sale_name",
        "sale_load",
        "sale_files",
        "sale_feed",
        "sale_part",
        "folder",
        "key_type",
        "town",
        "deletes",
    ),
)


def draw_focus(draw, count):
    """Draw a few choices for a history to edit, so that their edits meet. Half of them change the shape of the star."""
    return list(dict.fromkeys(draw.sample(_SHAPING, count // 2) + draw.sample(list(CHOICES), count - count // 2)))


def draw_start(draw, focus=()):
    """Draw the first choices. Both tables of the star start active."""
    odds = dict.fromkeys(CHOICES, 0.15) | dict.fromkeys([*_TABLES_BESIDE, *focus], 0.3)
    odds |= {"part": 0, "sale": 0, "part_load": 0.05}
    return {name: draw.choice(CHOICES[name][1:]) for name in CHOICES if draw.random() < odds[name]}


def draw_steps(draw, start, count, focus=()):
    """Draw `count` steps, and the runs between them. A step is the name of a method of `Story`, and its arguments."""
    choices, edited, steps = dict(start), [], []
    for number in range(1, count + 1):
        kind = draw.choice(["edit"] * 11 + ["deliver"] * 5 + ["undo"] * 2 + ["repair"] * 2) if edited else "edit"
        if kind == "edit":
            if number == 1 and draw.random() < 0.3:
                steps += [_draw_delivery(draw, choices, 9), ("run",)]
            name, value = _draw_edit(draw, choices, edited, focus)
            choices[name] = value
            edited.append(name)
            steps.append(("edit", name, value))
        elif kind == "deliver":
            steps.append(_draw_delivery(draw, choices, number))
        else:
            verb = draw.choice(["reload", "reload", "rebuild", "drop", "archive"]) if kind == "repair" else "undo"
            steps.append((verb, draw.choice(["part", "sale"])))
        if kind in ("edit", "deliver") and number < count:
            steps += draw.choice([[], [], [("run",)], [("run",)], [("run",)], [("follow_remedies",)]])
    return steps


def _draw_edit(draw, choices, edited, focus):
    """Draw an edit that changes a file. One in four edits the same choice again, so that things leave and return."""
    before = Star(choices).files()
    while True:
        among = focus if focus and draw.random() < 0.95 else list(CHOICES)
        name = draw.choice(edited if edited and draw.random() < 0.25 else among)
        value = draw.choice(edits(choices, name))
        if Star(choices | {name: value}).files() != before:
            return name, value


def _draw_delivery(draw, choices, variant):
    star = Star(choices)
    if "." in (star.rate or "") and draw.random() < 0.5:
        return ("add_rate",)
    feed = draw.choice(["part"] * 3 + ["sale"] * 2 + ["site"] * star.has_site)
    return "deliver", feed, draw.choice(feeds.DAYS), variant


class Story:
    """A home, and what its user knows: the choices, the files delivered, and those that were undone or archived."""

    def __init__(self, path, choices, warehouse=None):
        self.home, self.warehouse, self.choices = Home(path), warehouse, dict(choices)
        self.files = {(feed, day): 0 for feed, days in feeds.FIRST_DAYS.items() for day in days}  # gives the variant
        self.undone, self.archived, self.rates = set(), set(), 2
        self.remedies, self._corrected = [], set()
        self._ever = {name: {str(value)} for name, value in (DEFAULTS | choices).items()}  # each value it has had
        self._did_without_input = self._undid_parts = False

    @property
    def star(self):
        return Star(self.choices)

    def write_all(self):
        """Write the seeds and the input."""
        self._write_seeds()
        for (feed, day), variant in self.files.items():
            self.deliver(feed, day, variant)
        for folder in feeds.FOLDERS["part"]:
            self._put(f"{self.star.folder}/{folder}/_SUCCESS", "")
        feeds.write_rates(self.home.path / self.star.folder)
        feeds.write_database(self.home.path / "erp.sqlite", self.rates)

    def afresh(self, path, warehouse=None):
        """Make a home with the same seeds and input, less the files that were undone."""
        fresh = Story(path, self.choices, warehouse)
        without = self.undone | (self.archived if self._did_without_input else set())
        fresh.files = {file: variant for file, variant in self.files.items() if file not in without}
        fresh.rates = self.rates
        fresh.write_all()
        return fresh

    def play(self, steps):
        """Take the steps, switch on the tables that were left off, and follow the remedies."""
        for verb, *arguments in steps:
            getattr(self, verb)(*arguments)
        for table in ("part", "sale"):
            if self.choices.get(table) == "inactive":
                self.edit(table, "there")
        self.follow_remedies()
        if "." in (self.star.rate or ""):  # `status` does not look into a database
            self.run()
            self.follow_remedies()

    def edit(self, name, value):
        if name == "folder":
            (self.home.path / self.star.folder).rename(self.home.path / value)
        if name.endswith("_feed"):  # what was undone or archived in one folder says nothing of the other
            self._deliver_again(self.undone | self.archived)
        if name == "part_second_source" and self.archived and self.star.part_feed == "other_part":
            self._did_without_input = True  # that source's own first file was archived before it could have it
        self.choices[name] = value
        if self.star.part_merges and self.star.part_second_source is not None:  # its files were never undone
            self._deliver_again(file for file in self.undone if file[0] == "part")
        if self.star.sale_load == "consolidate":  # it takes all the files that are there
            self._deliver_again(file for file in self.undone if file[0] == "sale")
        self._ever[name].add(str(value))
        self._write_seeds()

    def deliver(self, feed, day, variant):
        """Write a new, a late or a corrected file."""
        for folder in feeds.FOLDERS[feed]:
            self._put(self._path(folder, day), feeds.content(folder, day, variant))
        if self.files.get((feed, day), variant) != variant:
            self._corrected.add((feed, day))
        self.files[feed, day] = variant
        self.undone.discard((feed, day))
        self.archived.discard((feed, day))

    def add_rate(self):
        self.rates += 1
        feeds.write_database(self.home.path / "erp.sqlite", self.rates)

    def run(self):
        return run(self.home)

    def reload(self, role):
        if table := self._table(role):
            with suppress(Refused):
                self.home.reload(table)

    def rebuild(self, role):
        if table := self._table(role):
            with suppress(Refused):
                self.home.rebuild(table)

    def drop(self, _):
        """Drop the tables of the star that have left the seeds, and so forget what was undone in them."""
        for role in ("sale", "part"):
            if self.choices.get(role) == "away":
                stored = self.home.query("select distinct table_name from _mfd.loads")["table_name"]
                for table in {name for name, _ in CHOICES[f"{role}_name"]} & set(stored):
                    with suppress(Refused):
                        self.home.drop(table)
                        self._deliver_again(file for file in self.undone | self.archived if file[0] == role)

    def undo(self, role):
        """Undo the table's last load. If that was a correction, the user then corrects the file once more."""
        if not (table := self._table(role)):
            return
        try:
            delivery = self.home.undo(table).delivery
        except (Refused, Held):
            return
        self._undid_parts |= role == "part"
        if not (found := re.search(r"2026-03-0(\d)", delivery)) or self.star.sale_load == "consolidate":
            return self._deliver_again(file for file in self.files if file[0] == role)
        file = role, int(found[1])
        loads = self.home.query(f"select table_name from _mfd.loads where delivery like '%{found[0]}%'")["table_name"]
        loaded_once = list(loads).count(table) == 1 and not (file in self._corrected or self._changed_feed)
        if loaded_once and file != ("part", 1):  # the star needs its first parts
            self.undone.add(file)
        else:
            self._deliver_again([file])

    def archive(self, _):
        """Remove the oldest part file, once it is loaded."""
        if self._table("part") and ("part", 4) not in self.undone:
            self.follow_remedies()
            (self.home.path / self._path(self.star.part_feed, 1)).unlink(missing_ok=True)
            self.archived.add(("part", 1))

    def follow_remedies(self):
        self.remedies += follow_remedies(self.home, self._before_remedy)

    def _before_remedy(self, trouble):
        """Check that history is given up only where input is gone, and note that it was."""
        assert "Mend the seeds" not in trouble.reason, f"valid seeds are blamed: {trouble.reason}"
        self._did_without_input |= "is gone" in trouble.reason and "--" in trouble.remedy
        if "--lose-history" in trouble.remedy:
            overwritten = "undated" in self._ever["sale_files"] and any(feed == "sale" for feed, _ in self._corrected)
            gone = self.archived or overwritten or self._changed_feed or "dw.rate" in trouble.remedy
            unlisted = self._lost_second_source and "'second', which is no longer among" in trouble.reason
            assert gone or unlisted, f"`{trouble.remedy}` gives up history, though all input is there: {trouble.reason}"

    def lost_history(self, table):
        """Whether only the table's present values are promised, because some of its input cannot be had again."""
        if table == "dw.rate":  # a database was read, or a file that the seeds no longer name
            kinds = {source.partition(" ")[0] for source in self._ever["rate"] - {"None"}}
            return len(kinds) > 1 or any("." in kind for kind in kinds)
        return bool(self.archived) and self._did_without_input

    def sales_that_depend_on_order(self):
        """Give the ids of the sales whose part may have come before them in one home, and after them in the other."""
        star = self.star
        may_lag = self._undid_parts or self._ever["part"] != {"there"} or self._ever["part_staging"] != {""}
        may_be_left_out = star.skip_footer or "town" in star.part_where or "allowed" in star.tier_cells or self.archived
        if may_lag or any(variant for (feed, _), variant in self.files.items() if feed == "part"):
            parts = feeds.SOLD[:-1] if may_be_left_out else feeds.SOMETIMES
        else:
            parts = self._parts_that_come_later()
        files = (feeds.content(star.sale_feed, day, n) for (feed, day), n in self.files.items() if feed == "sale")
        sales = (sale for text in files for sale in csv.DictReader(text.splitlines()))
        return {int(sale["id"]) for sale in sales if (sale["site"], sale["code"]) in parts}

    def _parts_that_come_later(self):
        """Give the parts of the second file that the seeds do not take from the first, where neither was corrected."""
        star = self.star
        first, second = (list(csv.DictReader(feeds.content(star.part_feed, day, 0).splitlines())) for day in (1, 4))
        taken = first[:-1] if star.skip_footer else first
        taken = [row for row in taken if not ("town" in star.part_where and row["town"] == "Rye")]
        taken = [row for row in taken if "allowed" not in star.tier_cells or row["tier"] in ("gold", "-", "")]
        return {(row["site"], row["code"]) for row in second} - {(row["site"], row["code"]) for row in taken}

    def copy_of(self, other):
        """Start as a copy of another story's folder, whose warehouse is DuckDB."""
        shutil.copytree(other.home.path, self.home.path)

    @property
    def _lost_second_source(self):
        """Whether dw.part had a source that it no longer lists. What came from it is rightly given up."""
        listed = self.star.part_merges and self.star.part_second_source is not None
        return self._ever["part_second_source"] != {"None"} and not listed

    @property
    def _changed_feed(self):
        return len(self._ever["part_feed"]) > 1 or len(self._ever["sale_feed"]) > 1

    def _table(self, role):
        return getattr(self.star, f"{role}_name")[0] if getattr(self.star, role) == "there" else None

    def _deliver_again(self, files):
        for feed, day in list(files):
            self.deliver(feed, day, self.files[feed, day] + 10)

    def _path(self, feed, day):
        return f"{self.choices.get('folder', DEFAULTS['folder'])}/{feed}/{feeds.date(day)}.csv"

    def _write_seeds(self):
        for name, text in self.star.files().items():
            elsewhere = self.warehouse and name.endswith("settings.toml")
            self._put(name, f'warehouse = "{self.warehouse}"\n{text}' if elsewhere else text)

    def _put(self, name, text):
        path = self.home.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
