"""Feeds one dimension from two sources in random order, and compares it with a plain model after every step."""

import os
import tempfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import ClassVar

from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

from metaflow_dagster.repairs.undo import undo
from tests.homes import ScratchHome, counting_unchanged, dimension, in_pieces

COLUMNS = {"erp": ("town", "name"), "crm": ("segment", "phone")}  # the first of each may be type 2
VALUES = st.sampled_from(["x", "x", "y", None])


def model(files, deletes):
    """Plays the files day by day. Gives each member's last values, and by day its town and segment, or None if dead.

    A file is {code: (value, value, is a delete, its own day or None)}.
    """
    values, erp_has, days = {}, {}, {}
    for day in range(1, 7):
        for (source, file_day), rows in sorted(files.items()):
            for code, (*given, is_delete, own_day) in rows.items():
                if (own_day or file_day) == day:
                    if not is_delete:
                        values.setdefault(code, {}).update(zip(COLUMNS[source], given, strict=True))
                    if source == "erp":
                        erp_has[code] = not is_delete
            if (source, file_day, deletes) == ("erp", day, "missing"):
                erp_has = {code: code in rows for code in erp_has}
        for code, member in values.items():
            alive = erp_has.get(code, True)
            days.setdefault(code, {})[day] = (member.get("town"), member.get("segment")) if alive else None
    return values, days


def versions(days):
    found = []
    for day, state in days.items():
        if state != days.get(day - 1):
            if found and found[-1][2] is None:
                found[-1][2] = day
            found += [[state, day, None]] if state else []
    return found


class TwoSources(RuleBasedStateMachine):
    late_deliveries = 0
    filtered: ClassVar = Counter()

    @initialize(
        versioned=st.sampled_from([True, True, False]),
        deletes=st.sampled_from(["missing", "missing", "op = 'D'", ""]),
        timed=st.booleans(),
        pieces=st.sampled_from([False, False, True]),
    )
    def start(self, versioned, deletes, timed, pieces):
        self.stack = ExitStack()
        self.stack.enter_context(counting_unchanged(TwoSources.filtered))
        if pieces:
            self.stack.enter_context(in_pieces())
        self.home = ScratchHome(Path(self.stack.enter_context(tempfile.TemporaryDirectory())))
        self.versioned, self.deletes, self.timed = versioned, deletes, timed and deletes != "missing"
        scd, crm = {"scd": "2" if versioned else ""}, {"from": "crm"}
        table = {"deletes": deletes, "max_deletes": "100%" * bool(deletes), "changed_at": "ts" * self.timed}
        self.home.seeds(
            datasets=[{"dataset": name, "path": name + "/{date}.csv"} for name in COLUMNS],
            tables=[{"table": "dw.part", "source": "erp|crm", **table}],
            columns=dimension(town=scd, name={}, segment=scd | crm, phone=crm),
        )
        self.loader = self.stack.enter_context(self.home.loader())
        self.spec = self.loader.catalog.table("dw.part")
        self.files, self.earlier, self.seen = {}, [], {}

    def teardown(self):
        if hasattr(self, "stack"):
            self.stack.close()

    def deliver(self, data, source, day):
        is_delete = st.sampled_from([False, False, source == "erp" and self.deletes.startswith("op")])
        own_day = st.integers(1, 6) if source == "erp" and self.timed else st.none()
        rows = data.draw(st.dictionaries(st.sampled_from("ABC"), st.tuples(VALUES, VALUES, is_delete, own_day)))
        self.send(source, day, rows)

    def send(self, source, day, rows):
        lines = [
            f"{code},{one or ''},{other or ''},{'UD'[deleted]},2026-03-0{at or day}\n"
            for code, (one, other, deleted, at) in rows.items()
        ]
        name, text = f"{source}/2026-03-0{day}.csv", f"code,{','.join(COLUMNS[source])},op,ts\n{''.join(lines)}"
        self.home.put(name, text)
        self.loader.connections.forget(self.spec)
        result = self.loader.load("dw.part")
        (self.home.path / name).unlink()  # nothing may depend on an earlier file still being there
        assert result.ok, result.failure or result.hold.reason
        assert len(result.loads) == (self.seen.get(name) != text)
        if result.loads:
            TwoSources.late_deliveries += any(day <= other for _, other in self.files)
            self.seen[name] = text
            self.earlier = [*self.earlier[-8:], self.files]
            self.files = self.files | {(source, day): rows}
        self.check()

    @rule(data=st.data(), day=st.integers(1, 6))
    def erp_delivers(self, data, day):
        self.deliver(data, "erp", day)

    @rule(data=st.data(), day=st.integers(1, 6))
    def crm_delivers(self, data, day):
        self.deliver(data, "crm", day)

    @precondition(lambda self: self.files and not self.timed)
    @rule(data=st.data(), day=st.integers(1, 6))
    def repeat(self, data, day):
        (source, _), rows = data.draw(st.sampled_from(list(self.files.items())))
        self.send(source, day, rows)

    @precondition(lambda self: len(self.earlier) > 2)
    @rule()
    def take_back(self):
        undo(self.loader.catalog, self.loader.ledger, self.spec)
        self.files = self.earlier.pop()
        self.check()

    def check(self):
        if not self.files:
            return
        values, days = model(self.files, self.deletes)
        if self.versioned:
            stored = self.read("day(_valid_from), day(_valid_to)", "_valid_from is distinct from _valid_to")
            expected = [
                (code, town, values[code].get("name"), segment, values[code].get("phone"), start, end)
                for code in sorted(days)
                for (town, segment), start, end in versions(days[code])
            ]
        else:
            stored = self.read("0", "not _is_deleted")
            names = [*COLUMNS["erp"], *COLUMNS["crm"]]
            expected = [(code, *map(values[code].get, names), 0) for code in sorted(days) if days[code][6]]
        assert stored == expected

    def read(self, more, where):
        sql = f"select code, town, name, segment, phone, {more} from dw.part where {where} order by 1, 6"
        return [row for chunk in self.loader.ledger.warehouse.query(sql) for row in chunk.rows()]


def test_two_sources_against_the_model():
    limits = settings(
        max_examples=int(os.environ.get("MFD_HISTORIES", 20)),
        stateful_step_count=int(os.environ.get("MFD_STEPS", 10)),
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(seed(int(os.environ.get("MFD_SEED", 1)))(TwoSources), settings=limits)
    assert TwoSources.late_deliveries > limits.max_examples
    assert TwoSources.filtered.total()
