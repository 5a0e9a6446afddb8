"""Random histories, one for each seed. MFD_TEST_HISTORIES sets how many of each kind are tried."""

import os
import random
from itertools import pairwise

import pytest

from tests.homes import ScratchHome, dimension
from tests.landing.layouts import dated, day, joined, settled, staged

COUNT = int(os.environ.get("MFD_TEST_HISTORIES", "0"))
CODES, DAYS = ("P1", "P2", "P3"), range(1, 6)


def seeds(usual):
    return pytest.mark.parametrize("seed", range(COUNT or usual))


def some(chance, items):
    return sorted(chance.sample(list(items), chance.randint(1, len(items))))


def two_feeds(chance):
    """Each day's files, by path. A feed skips some days, and may start late."""
    files = {number: {} for number in DAYS}
    for number in some(chance, DAYS):
        rows = (f"{code},{chance.randint(1, 2)}" for code in some(chance, CODES))
        files[number][dated("part", number)] = " ".join(["code,kind_id", *rows])
    for number in some(chance, DAYS):
        files[number][dated("kind", number)] = f"id,name 1,{chance.choice('ab')} 2,{chance.choice('bc')}"
    return files


def versions_by_date(files):
    """What loading date by date gives, worked out without the product."""
    staging, versions, current = {}, [], {}
    for number, arrived in files.items():
        for path, lines in arrived.items():
            staging[path.split("/")[1]] = dict(line.split(",") for line in lines.split()[1:])
        now = {code: staging["kind"][kind] for code, kind in staging["part"].items()} if len(staging) == 2 else {}
        for code in CODES:
            if code in current and current[code][1] != now.get(code):
                current.pop(code)[3] = number
            if code in now and code not in current:
                current[code] = [code, now[code], number, None]
                versions.append(current[code])
    return sorted(map(tuple, versions))


def run_and_reload_the_late(home):
    for _ in range(9):
        held = [table.hold for table in home.run().tables if table.hold]
        if not held:
            return
        assert "mfd reload" in held[0].reason
        home.reload(held[0].table, day(int(held[0].delivery[-6:-4])))


@seeds(6)
def test_a_backfill_in_any_batching_equals_loading_date_by_date(home, seed):
    chance = random.Random(seed)
    files = two_feeds(chance)
    joined(home, chain=chance.random() < 0.5, deletes="missing", max_deletes="100%")
    tables = list(home.catalog().tables)
    for arrived in files.values():
        for path, lines in arrived.items():
            home.deliver(path, lines)
        for _ in range(chance.choice([0, 0, 1, 2])):
            assert home.run(some(chance, tables)).ok
    home.load()
    assert home.versions("code, kind") == versions_by_date(files)
    assert settled(home)


@seeds(4)
def test_late_files_and_reloads_equal_loading_date_by_date(home, seed):
    chance = random.Random(seed)
    files = two_feeds(chance)
    joined(home, chain=chance.random() < 0.5, deletes="missing", max_deletes="100%")
    arrivals = [file for arrived in files.values() for file in arrived.items()]
    chance.shuffle(arrivals)
    for path, lines in arrivals:
        home.deliver(path, lines)
        if chance.random() < 0.4:
            run_and_reload_the_late(home)
    run_and_reload_the_late(home)
    assert [row for row in home.versions("code, kind") if row[2] != row[3]] == versions_by_date(files)
    assert settled(home)
    before = home.versions("sk, code, kind")
    home.reload("dw.part", day(chance.choice(DAYS)))
    assert home.versions("sk, code, kind") == before


class Dimension:
    """A random design and its files. The wrong mapping takes `a` and `b` from other columns."""

    def __init__(self, chance):
        self.types = {name: chance.choice("0122") for name in "ab"}
        self.deletes = chance.choice(["", "missing", "op = 'D'"])
        self.path = chance.choice(["in/{date}.csv", "in/*.csv"])
        self.staging = chance.choice([None, None, "replace", "append"])
        self.staging = "replace" if self.staging and self.deletes == "missing" else self.staging
        self.files = {f"in/2026-03-0{number}.csv": self._lines(chance) for number in DAYS[: chance.randint(2, 5)]}

    def _lines(self, chance):
        values = ("u", "u", "v", "")
        rows = (",".join([code, *chance.choices(values, k=4), chance.choice("UUUD")]) for code in some(chance, CODES))
        return " ".join(["code,a,b,x,y,op", *rows])

    def declare(self, home, sources):
        columns = dimension(**{n: {"scd": self.types[n], "source": s} for n, s in zip("ab", sources, strict=True)})
        table = {"deletes": self.deletes, "max_deletes": "100%" if self.deletes else ""}
        if self.staging:
            staged(home, columns, self.path, {"load": self.staging}, **table)
        else:
            home.one_table(columns, self.path, **table)

    def load(self, home, sources, start=0, stop=None):
        self.declare(home, sources)
        for path, lines in list(self.files.items())[start:stop]:
            home.deliver(path, lines)
        home.load()

    def content(self, home):
        """With each time as the number of its delivery, since an undated one has the time of its load."""
        if "2" not in self.types.values():
            return home.rows("code, a, b, _is_deleted")
        times = home.rows("distinct effective_at", "_mfd.loads", "table_name = 'dw.part' and outcome = 'loaded'")
        number = {time: n for n, (time,) in enumerate(times)} | {None: None}
        rows = home.rows("code, _valid_from, _valid_to, a, b, _is_deleted, _is_current")
        return [(code, number[start], number[end], *rest) for code, start, end, *rest in rows]


def first_keys(home):
    return dict(home.query("select code, min(sk) from dw.part group by code").rows())


@seeds(5)
def test_a_reload_equals_having_had_the_right_mapping_and_a_second_changes_nothing(any_home, tmp_path, seed):
    chance = random.Random(seed)
    design, control = Dimension(chance), ScratchHome(tmp_path / "control")
    design.load(control, "ab")
    right = chance.choice([0, chance.randrange(len(design.files))])
    design.load(any_home, "ab", stop=right)
    design.load(any_home, chance.choice(["xy", "ay", "ba"]), start=right)
    since = any_home.rows("effective_at", "_mfd.loads", f"delivery = '{list(design.files)[right]}'")[0][0]
    keys = first_keys(any_home)
    design.declare(any_home, "ab")
    any_home.reload("dw.part", since if right else None)
    assert design.content(any_home) == design.content(control)
    assert first_keys(any_home) == keys
    assert all(one < other for one, other in pairwise(any_home.rows("sk")))
    assert settled(any_home)
    for home in (any_home, control):
        before = home.rows("*")
        home.reload("dw.part")
        assert home.rows("*") == before
