"""Drives the product and the model through random histories. MFD_HISTORIES, MFD_STEPS and MFD_SEED vary them."""

import os
import tempfile
from collections import Counter, defaultdict
from contextlib import ExitStack
from datetime import datetime
from itertools import pairwise
from pathlib import Path
from typing import ClassVar
from unittest.mock import patch

import polars as pl
import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

from metaflow_dagster.errors import Refused
from metaflow_dagster.loading import unchanged_rows
from metaflow_dagster.loading.fingerprints import Stage
from metaflow_dagster.loading.publishing import publish
from metaflow_dagster.repairs.undo import undo
from tests.history.model import BAD, File, Rules, members, versions
from tests.homes import WAREHOUSES, ScratchHome, counting_unchanged, dimension, in_pieces, reference
from tests.publishing.copies import assert_equal, read_delta

CODES = ["A", "B", "C", "D"]
DAYS = st.integers(1, 6)
VALUES = {
    "colour": ["red", "blue", None],
    "size": [1, 1, 1, 2, None, BAD],
    "boss": ["A", "B", "Z", None],
    "name": ["x", "y", None],
    "origin": ["UK", "FR", None],
}
RULES = st.builds(
    Rules,
    versioned=st.sampled_from([True, True, False]),
    deletes=st.sampled_from(["missing", "", "feed"]),
    timing=st.sampled_from(["dated", "dated", "dated", "changed_at", "undated"]),
    has_origin=st.booleans(),
    has_boss=st.booleans(),
    scoped=st.booleans(),
)


def write_seeds(home, rules):
    scd, key = "2" if rules.versioned else "1", "division + " * rules.scoped
    as_of = (lambda column: column) if rules.versioned else (lambda _: "")
    cells = {
        "colour": {"scd": scd},
        "size": {"scd": scd, "type": "int", "optional": "true"},
        "boss": reference("dw.part", f"{'home + ' * rules.scoped}boss", scd=scd, as_of=as_of("current")),
        "name": {"optional": "true"},
        "origin": {"scd": "0", "optional": "true"},
    }
    name = "{number}" if rules.timing == "undated" else "{date}_{letter}"
    part = {
        "deletes": {"feed": "op = 'D'"}.get(rules.deletes, rules.deletes),
        "changed_at": "ts" * (rules.timing == "changed_at"),
        "max_deletes": "100%" * bool(rules.deletes),
        "max_rejects": "100%",
    }
    home.seeds(
        datasets=[
            {"dataset": "parts", "path": f"in/{{division}}/{name}.csv"},
            {"dataset": "sales", "path": "s/*.csv"},
            {"dataset": "lake", "path": "lake/{table}", "format": "delta"},
        ],
        tables=[
            {"table": "dw.part", "source": "parts", "publish": "lake", **part},
            {"table": "dw.sale", "source": "sales", "load": "append", "publish": "lake"},
        ],
        columns=[
            *dimension(key="division code" if rules.scoped else "code", **{c: cells[c] for c in rules.columns}),
            {"table": "dw.sale", "column": "id", "type": "int"},
            {"table": "dw.sale", "column": "sold", "type": "date"},
            {"table": "dw.sale", "column": "then_sk", **reference("dw.part", f"{key}code", as_of=as_of("sold"))},
            {"table": "dw.sale", "column": "now_sk", **reference("dw.part", f"{key}code", as_of=as_of("current"))},
        ],
    )


class History(RuleBasedStateMachine):
    warehouse = "duckdb"
    finished = deliveries = 0  # histories of more than one file, and all files
    filtered: ClassVar = Counter()  # unchanged rows, by the stage of their fingerprints

    @initialize(
        rules=RULES,
        few_rows=st.sampled_from([0, 0, 0, 100]),
        pieces=st.sampled_from([False, False, True]),
        spare_column=st.booleans(),
    )
    def start(self, rules, few_rows, pieces, spare_column):
        self.stack, self.has_home = ExitStack(), spare_column or (rules.scoped and rules.has_boss)
        self.stack.enter_context(counting_unchanged(History.filtered))
        self.stack.enter_context(patch.object(unchanged_rows, "FEW_ROWS", few_rows))
        if pieces:
            self.stack.enter_context(in_pieces())
        url = self.stack.enter_context(WAREHOUSES[self.warehouse]())
        self.home = ScratchHome(Path(self.stack.enter_context(tempfile.TemporaryDirectory())), url)
        write_seeds(self.home, rules)
        self.rules, self.loader = rules, self.stack.enter_context(self.home.loader())
        self.files, self.earlier, self.seen = {}, [], {}
        self.sales, self.owners, self.days, self.before = [], {}, {}, []

    def teardown(self):
        if hasattr(self, "stack"):
            self.stack.close()
            History.finished += len(self.seen) > 1
            History.deliveries += len(self.seen)

    def load(self, table, name, text):
        """The file is removed at once: nothing may depend on an earlier file still being there."""
        self.home.put(name, text)
        self.loader.connections.forget(self.loader.catalog.table(table))
        result = self.loader.load(table)
        (self.home.path / name).unlink()
        assert result.ok, result.failure or result.hold.reason
        return result.loads

    def draw_rows(self, data):
        rules = self.rules
        absent = data.draw(st.sampled_from([(), (), (), ("size",), ("name",), ("origin", "name")]))
        cells = {name: st.sampled_from(VALUES[name]) for name in rules.columns if name not in absent}
        cells |= {"deleted": st.sampled_from([False, False, True])} if rules.deletes == "feed" else {}
        cells |= {"day": DAYS} if rules.timing == "changed_at" else {}
        row = st.fixed_dictionaries({"code": st.sampled_from(CODES), **cells})
        alike = [row for file in self.files.values() for row in file.rows if set(row) == {"code", *cells}]
        row = st.sampled_from(alike) | row if alike else row  # or few rows would ever be unchanged
        return list(cells), data.draw(st.lists(row, max_size=5, unique_by=lambda row: (row["code"], row.get("day"))))

    def text(self, columns, rows, division):
        spellings = {"deleted": ("op", lambda flag: "UD"[flag]), "day": ("ts", "2026-03-0{}".format)}
        spelt = [(name, *spellings.get(name, (name, str))) for name in ["code", *columns]]
        lines = [[header for _, header, _ in spelt] + ["home"]]
        for row in rows:
            cells = ["" if row[name] is None else spell(row[name]) for name, _, spell in spelt]
            lines.append([*cells, division if row.get("boss") else ""])
        return "".join(",".join(line if self.has_home else line[:-1]) + "\n" for line in lines)

    @rule(data=st.data(), day=DAYS, letter=st.sampled_from("aab"), division=st.sampled_from("nns"))
    def deliver(self, data, day, letter, division):
        self.send(day, letter, division, *self.draw_rows(data))

    def send(self, day, letter, division, columns, rows):
        rules = self.rules
        division, letter = division if rules.scoped else "n", "a" if rules.deletes == "missing" else letter
        day = len(self.seen) + 1 if rules.timing == "undated" else day
        name = f"in/{division}/{day if rules.timing == 'undated' else f'2026-03-0{day}_{letter}'}.csv"
        text = self.text(columns, rows, division)
        loads = self.load("dw.part", name, text)
        assert len(loads) == (self.seen.get(name) != text)
        if loads:
            self.seen[name] = text
            self.days[loads[0].effective_at] = day
            self.earlier.append(self.files)
            self.files = self.files | {name: File(day, name, division, tuple(rows))}
        self.check()

    @rule(data=st.data(), day=DAYS, letter=st.sampled_from("aab"), division=st.sampled_from("nns"))
    def deliver_too(self, data, day, letter, division):
        """Doubles the share of steps that are deliveries."""
        self.deliver(data, day, letter, division)

    @precondition(lambda self: self.files)
    @rule(data=st.data(), day=DAYS)
    def repeat(self, data, day):
        """Sends the rows of an earlier file again, which gives the filter something to drop."""
        file = data.draw(st.sampled_from(list(self.files.values())))
        if file.rows:
            self.send(day, "a", file.division, [name for name in file.rows[0] if name != "code"], file.rows)

    @rule(sales=st.lists(st.tuples(st.sampled_from([*CODES, "Z"]), st.none() | DAYS), min_size=1, max_size=4))
    def sell(self, sales):
        first = len(self.sales)
        lines = (f"{n},n,{code},{f'2026-03-0{day}' if day else ''}\n" for n, (code, day) in enumerate(sales, first))
        self.load("dw.sale", f"s/{first}.csv", "id,division,code,sold\n" + "".join(lines))
        self.sales += sales
        self.check("dw.sale")

    @precondition(lambda self: self.earlier)
    @rule()
    def undo(self):
        try:
            with self.loader.locked(["dw.part"]):
                undo(self.loader.catalog, self.loader.ledger, self.loader.catalog.table("dw.part"))
        except Refused as refusal:
            assert "refers to members" in str(refusal) and (self.sales or self.rules.has_boss)
        else:
            self.files = self.earlier.pop()
        self.check()

    def read(self, table):
        return pl.concat(self.loader.ledger.warehouse.query(f"select * from {table}")).to_dicts()

    def check_copies(self, table):
        """Publishes as a command on that table would, so the other's copy has to follow without being asked for."""
        assert publish(self.loader, [table]) == {}
        for name in ("part", "sale")[: 1 + bool(self.sales)]:
            if (self.home.path / "lake" / name).exists() or f"dw.{name}" == table:
                stored = pl.concat(self.loader.ledger.warehouse.query(f"select * from dw.{name}"))
                assert_equal(read_delta(self.home.path / "lake" / name), stored)

    def check(self, table="dw.part"):
        self.check_copies(table)
        rows, stored = self.read("dw.part"), defaultdict(list)
        for row in sorted(rows, key=lambda row: row.get("_valid_from", 0)):
            key = row.get("division", "n"), row["code"]
            assert self.owners.setdefault(row["sk"], key) == key, "a key was reused"
            stored[key].append(row)
        assert len({row["sk"] for row in rows}) == len(rows)
        expected = {key: versions(self.rules, m) for key, m in members(self.rules, self.files.values()).items()}
        for key in {*stored, *expected}:
            self.check_member(stored, stored.get(key, []), expected.get(key, []))
        for sale in self.read("dw.sale") if self.sales else ():
            code, day = self.sales[sale["id"]]
            own = stored["n", code]
            begun = [row for row in own if not day or row.get("_valid_from", datetime.min) <= datetime(2026, 3, day)]
            assert (sale["then_sk"], sale["now_sk"]) == ((begun or own[:1])[-1]["sk"], own[-1]["sk"])

    def check_member(self, stored, rows, expected):
        latest = {own[-1]["sk"]: key[1] for key, own in stored.items() if own}
        assert all(row.get("boss") is None or row["boss"] in latest for row in rows), "a reference is stale"
        if not expected:
            assert len(rows) <= 1
            for row in rows:
                emptied = row["_is_deleted"] and row.get("_valid_from") == row.get("_valid_to")
                assert row["_is_inferred"] or (emptied and not row.get("_is_current"))
            return
        assert [self.seen_as(row, latest) for row in rows] == [(v.values, v.start, v.end, v.deleted) for v in expected]
        assert not any(row["_is_inferred"] for row in rows)
        if self.rules.versioned:
            assert all(row["_is_current"] == (row["_valid_to"] is None) for row in rows)
            assert all(a["_valid_from"] < a["_valid_to"] <= b["_valid_from"] for a, b in pairwise(rows))

    def seen_as(self, row, codes):
        values = {name: codes.get(row[name]) if name == "boss" else row[name] for name in self.rules.columns}
        start, end = (
            time and self.days.get(time, time.day) for time in (row.get("_valid_from", 0), row.get("_valid_to"))
        )
        return values, start, end, row["_is_deleted"]


@pytest.mark.parametrize("warehouse", WAREHOUSES)
def test_any_history_matches_the_model(warehouse):
    with WAREHOUSES[warehouse]():  # a skip inside the state machine would count as its failure
        histories = int(os.environ.get("MFD_HISTORIES", 60 if warehouse == "duckdb" else 12))
    History.warehouse, History.finished, History.deliveries = warehouse, 0, 0
    limits = settings(
        max_examples=histories,
        stateful_step_count=int(os.environ.get("MFD_STEPS", 10)),
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],
    )
    run_state_machine_as_test(seed(int(os.environ.get("MFD_SEED", 1)))(History), settings=limits)
    print(f"{History.finished} histories of more than one file, {History.deliveries} files")
    assert History.deliveries >= histories


@pytest.mark.parametrize("stage", Stage)
def test_a_history_with_each_kind_of_fingerprint(stage):
    """Random histories seldom reach some of them, and which they reach changes with any edit of the source."""
    History.warehouse, history = "duckdb", History()
    History.filtered.clear()
    rules = Rules(True, "missing", "dated", has_origin=False, has_boss=stage == Stage.VALUES)
    history.start(rules, few_rows=0, pieces=False, spare_column=stage == Stage.FIELDS)
    try:
        for day, colour in ((1, "red"), (4, "blue"), (2, None), (5, "blue")):
            rows = [{**dict.fromkeys(rules.columns), "code": code} for code in CODES]
            history.send(day, "a", "n", rules.columns, [{**rows[0], "colour": colour}, *rows[1:]])
    finally:
        history.teardown()
    assert set(+History.filtered) == {stage}
