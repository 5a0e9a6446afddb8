"""Deliveries that are merged together, against the same one at a time. MFD_STORIES sets how many stories are tried."""

import json
import os
import random
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import pytest

from metaflow_dagster.errors import Refused
from metaflow_dagster.loading import combined_writer, combining, guards, merge_writer
from metaflow_dagster.tables.journal import journal_name
from tests.homes import ScratchHome, dimension, in_pieces, reference

SEEDS = range(int(os.environ.get("MFD_SEED", 0)), int(os.environ.get("MFD_STORIES", 4)))
IDS_AND_TIMES = {"load_id", "_load_id", "_delivery", "_inserted", "_last_updated", "_valid_from", "_valid_to", "_at"}


@contextmanager
def loading(combined, undo_depth=2):
    """Lowers the limits, so that a few tiny files are combined and trip the guards. Gives the sizes of the merges."""
    sizes, merge_together = [], combined_writer.merge_together

    def counting(txn, table, unmerged):
        sizes.append(len(unmerged.loads))
        return merge_together(txn, table, unmerged)

    with (
        patch.object(combining, "FEWEST_COMBINED", 2 if combined else 10**6),
        patch.object(combining, "FEWEST_RELOADED", 2 if combined else 10**6),
        patch.object(merge_writer.MergeWriter, "undo_depth", undo_depth),
        patch.object(merge_writer, "_USUAL_DELETES", 3),
        patch.object(guards, "_USUAL_BLANKS", 2),
        patch.object(combined_writer, "merge_together", counting),
    ):
        yield sizes


class Story:
    """Random seeds and files."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.deletes, self.scd = ["missing", "", "feed"][seed % 3], "2221"[seed % 4]
        self.has_origin, self.has_maker, self.has_key, self.pieces = (self.chance(p) for p in (0.3, 0.3, 0.8, 0.3))
        self.max_deletes = self.random.choice(["", "50%", "100%"]) if self.deletes else ""
        self.path = self.random.choice(["x/{date}", "x/{date}", "x/{date}", "{region}/{date}", "x/*"])
        self.members = {}
        self.files = {day: self.file() for day in range(2, 22, 2)}
        self.late = self.file()

    def chance(self, share):
        return self.random.random() < share

    def file(self):
        choice, lines = self.random.choice, []
        columns = ["code", "colour", "size", "origin", "maker", "op", *["name"] * self.chance(0.9)]
        blank = self.chance(0.04)
        for code in self.random.sample("ABCDEFG", 7):
            row = self.members.setdefault(code, {"code": code, "colour": "red", "size": "1", "maker": "m"})
            for name, values in {"colour": "rb ", "size": "12", "name": "xy ", "origin": "uf ", "maker": "mno"}.items():
                if self.chance(0.12):
                    row[name] = choice(values).strip()
            row = row | {"op": "D" * self.chance(0.15)} | ({"colour": ""} if blank else {})
            row |= {"size": "bad"} if self.chance(0.04) else {}
            line = ",".join(row.get(name, "") for name in columns) + ",one too many" * self.chance(0.01)
            lines += [line] * self.chance(0.8 if self.deletes == "missing" else 0.5) * choice([1] * 20 + [2])
        return "\n".join([",".join(columns), *lines]) + "\n" * self.chance(0.96)

    def seeds(self, home, **colour):
        cells = {"colour": {"scd": self.scd, **colour}, "size": {"scd": self.scd, "type": "int"}}
        cells |= {"name": {"optional": "true"}} | ({"origin": {"scd": "0"}} if self.has_origin else {})
        cells |= {"maker": reference("dw.maker", "maker", scd=self.scd, on_missing="infer")} if self.has_maker else {}
        key = "region code" if "region" in self.path else "code"
        part = {"deletes": {"feed": "op = 'D'"}.get(self.deletes, self.deletes), "max_deletes": self.max_deletes}
        home.seeds(
            datasets=[{"dataset": "feed", "path": f"{{table}}/{self.path}.csv"}],
            tables=[
                {"table": "dw.part", "source": "feed", "max_rejects": "2", **part},
                {"table": "dw.maker", "source": "feed"},
            ],
            columns=[*dimension(key=key, **cells)[not self.has_key :], *dimension("dw.maker")],
        )

    def deliver(self, home, days):
        for day in days:
            region, day_there = ("y", day - 2) if "region" in self.path and day % 6 == 0 else ("x", day)
            home.put(f"part/{region}/2026-03-{day_there:02}.csv", self.files.get(day, self.late))


def contents(home):
    """All that is stored, with load ids and load times as the loads' ranks, since a rollback uses up ids."""
    loads = home.query("select * from _mfd.loads order by load_id, table_name").to_dicts()
    rank = {0: 0} | {number: n for n, number in enumerate(sorted({load["load_id"] for load in loads}), 1)}
    rank |= {load["loaded_at"]: rank[load["load_id"]] for load in loads}

    def rows(table, where="true"):
        found = home.query(f"select * from {table} where {where}").to_dicts()
        for row in found:
            row |= {name: rank.get(value, value) for name, value in row.items() if name in IDS_AND_TIMES}
            if row.get("_is_deleted") or row.get("_is_current") is False:
                row["_fingerprint"] = None  # it can never match
            for name in ("parquet", "place", "reason", "_load_id" * ("_kind" in row)):
                row.pop(name, None)
        return sorted(found, key=repr)

    for load in loads:
        detail = json.loads(load.pop("detail"))
        detail["files"] = {path: digest for path, (digest, _) in detail.get("files", {}).items()}
        detail["corrects"] = [rank[number] for number in detail.get("corrects", ())]
        load |= detail | {name: rank[detail.get(name, 0)] for name in ("undo_floor", "origin")}
        load |= {name: rank.get(load[name], load[name]) for name in ("load_id", "loaded_at", "effective_at")}
        load |= dict.fromkeys(["revision", "seconds", "run_id"])
    tables = {f"{schema}.{name}" for schema, name in home.rows("table_schema, table_name", "information_schema.tables")}
    found = {
        name: rows(name) for name in ("dw.part", "dw.maker", "_mfd.rejects", journal_name("dw.part")) if name in tables
    }
    return found | {
        "loads": loads,
        "undo data": sorted({row["load_id"] for row in rows("_mfd.undo_data", "kind = 'rows'")}),
    }


def reported(result):
    return [
        (table.hold and (table.hold.delivery, table.hold.reason), table.failure, table.pending, table.rows)
        for table in result.tables
    ] + [(one.delivery, one.counts, one.notes, one.drift, one.ddl) for table in result.tables for one in table.loads]


def run_past_holds(home):
    """Accepts or skips whatever is held, and tells what each run reported and left."""
    seen = []
    while True:
        result = home.run()
        seen += [reported(result), contents(home)]
        if not (hold := next((table.hold for table in result.tables if table.hold), None)):
            return seen
        home.accept("dw.part") if hold.guard else home.skip("dw.part")


def history(home):
    """What a reload must leave, whichever loads it says wrote the rows."""
    audit = ("sk", "_load_id", "_inserted", "_last_updated", "_fingerprint")
    return sorted(({n: v for n, v in row.items() if n not in audit} for row in contents(home)["dw.part"]), key=repr)


def reloaded(home):
    try:
        return reported(home.reload(["dw.part"]))
    except Refused as refusal:
        return str(refusal)


def tell(story, home):
    story.seeds(home)
    story.deliver(home, list(story.files)[: story.random.choice([0, 2])])
    yield from run_past_holds(home)
    story.deliver(home, story.files)
    yield from run_past_holds(home)
    home.undo("dw.part")
    story.deliver(home, [7])
    yield from run_past_holds(home)


def test_a_combined_merge_gives_what_one_delivery_at_a_time_gives(tmp_path):
    merges = []
    for seed in SEEDS:
        told = {}
        for combined in (False, True):
            story, home = Story(seed), ScratchHome(tmp_path / f"{seed} {combined}")
            with loading(combined) as sizes, in_pieces() if story.pieces and combined else ExitStack():
                told[combined] = list(tell(story, home))
                if story.chance(0.3) and "date" in story.path:  # a reload under the same seeds
                    told[combined] += [reloaded(home), [row | {"_fingerprint": 0} for row in contents(home)["dw.part"]]]
                story.max_deletes = "100%" * bool(story.deletes)
                story.seeds(home, expression=story.random.choice(["upper(colour)", "'grey'", "colour || size"]))
                story.files[10] = story.file()
                story.deliver(home, [10] * (story.chance(0.5) and "date" in story.path))
                told[combined] += [isinstance(reloaded(home), str), history(home)]
                story.files[25] = story.files[18]  # which a wrong fingerprint would pass over
                story.deliver(home, [9, 25])
                home.run()
                told[combined].append(history(home))
            assert combined or not sizes
            merges += sizes
        for step, (plain, together) in enumerate(zip(told[False], told[True], strict=False)):
            for name in plain if isinstance(plain, dict) else ():
                for expected, found in zip(plain[name], together[name], strict=False):
                    assert found == expected, f"seed {seed}, step {step}, {name}"
                assert together[name] == plain[name], f"seed {seed}, step {step}, {name}"
            assert together == plain, f"seed {seed}, step {step}"
    assert sum(size > 1 for size in merges) >= len(SEEDS)


def snapshots(home, days, **table):
    home.one_table(dimension(size={"scd": "2", "type": "int"}), "in/{date}.csv", deletes="missing", **table)
    for day in days:
        home.deliver(f"in/2026-03-{day:02}.csv", f"code,size A,{day} B,{day // 10} C,0")


@pytest.mark.parametrize(
    ("lines", "guard"), [("code,size A,x B,1 C,0", "max_rejects"), ("code,size Z,1", "max_deletes")]
)
def test_a_bad_file_in_a_backfill_holds_from_that_file_on_and_ten_loads_can_be_undone(any_home, lines, guard):
    snapshots(any_home, range(1, 31))
    any_home.deliver("in/2026-03-17.csv", lines)
    with loading(combined=True, undo_depth=10) as sizes:
        (table,) = any_home.run().tables
    assert (table.hold.delivery, table.hold.guard, table.pending) == ("in/2026-03-17.csv", guard, 13)
    assert [load.counts.updated for load in table.loads] == [0, *[1] * 8, 2, *[1] * 6]
    assert sizes[-1] == 5
    any_home.skip("dw.part")
    for _ in range(10):
        any_home.undo("dw.part")
    assert any_home.versions("size", "dw.part")[-1] == (6, 6, None)
    with pytest.raises(Refused):
        any_home.undo("dw.part")


def test_a_column_that_widens_in_a_backfill_starts_another_merge(home):
    home.one_table([*dimension(), {"table": "dw.part", "column": "*", "scd": "2"}], "in/{date}.csv", on_drift="add")
    for day in range(1, 10):
        home.deliver(f"in/2026-03-0{day}.csv", f"code,size A,{day}" if day < 5 else f"code,size,more A,{day}x,1")
    with loading(combined=True) as sizes:
        home.load()
    assert len(sizes) > 1
    assert [size for size, *_ in home.versions("size")] == [*"1234", "5x", "6x", "7x", "8x", "9x"]


def test_a_reload_is_one_merge_through_staging_and_moves_the_references(any_home):
    def seeds(size):
        any_home.seeds(
            datasets=[{"dataset": "feed", "path": "{table}/{date}.csv"}],
            tables=[
                {"table": "staging.part", "source": "feed", "load": "replace"},
                {"table": "dw.part", "source": "staging.part", "deletes": "missing"},
                {"table": "dw.sale", "source": "feed", "load": "append"},
            ],
            columns=[
                *dimension(size={"scd": "2", "type": "int", "expression": size}),
                {"table": "dw.sale", "column": "sold", "type": "date"},
                {"table": "dw.sale", "column": "part", **reference("dw.part", "code", as_of="sold")},
            ],
        )

    seeds("size::int")
    for day in range(1, 6):
        any_home.deliver(f"part/2026-03-0{day}.csv", f"code,size A,{day} B,0")
    any_home.deliver("sale/2026-03-09.csv", "code,sold A,2026-03-03 A,2026-03-05")
    any_home.load()
    seeds("least(size::int, 2)")
    with loading(combined=True) as sizes:
        loads = any_home.reload(["dw.part"]).tables[-1].loads
    assert (sizes, len(loads), sum(load.counts.corrected for load in loads)) == ([5], 5, 2)
    assert any_home.versions("sk, size") == [(1, 1, 1, 2), (2, 0, 1, None), (3, 2, 2, None)]
    assert any_home.rows("part", "dw.sale") == [(3,), (3,)]


def test_a_reload_refuses_a_file_that_would_now_delete_too_many(home):
    snapshots(home, range(1, 6))
    home.load()
    before = contents(home)
    home.deliver("in/2026-03-03.csv", "code,size Z,1")
    with loading(combined=True), pytest.raises(Refused, match=r"in/2026-03-03.csv would delete 3 of the 3"):
        home.reload(["dw.part"])
    assert contents(home) == before


def test_a_reload_goes_by_name_where_files_of_one_date_came_in_another_order(home):
    home.seeds(
        datasets=[{"dataset": "feed", "path": "in/{date}_*.csv"}],
        tables=[
            {"table": "staging.part", "source": "feed", "load": "append"},
            {"table": "dw.part", "source": "staging.part"},
        ],
        columns=dimension(size={}),
    )
    home.load("in/2026-03-01_b.csv", "code,size A,big")
    home.load("in/2026-03-01_a.csv", "code,size A,small")
    with loading(combined=True):
        home.reload(["dw.part"])
    assert home.rows("size") == [("big",)]
    home.load("in/2026-03-02_a.csv", "code,size A,small")
    assert home.rows("size") == [("small",)]
