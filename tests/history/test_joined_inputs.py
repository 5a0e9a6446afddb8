"""Drives a query over dated files, an undated file and a database through random histories.

MFD_HISTORIES, MFD_STEPS and MFD_SEED vary them.
"""

import os
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from metaflow_dagster.errors import Refused
from metaflow_dagster.ledger.records import now
from tests.homes import DATED, ScratchHome, dimension
from tests.source_databases import scratch_database

QUERY = """
select e.code, e.town, c.segment, r.region
from stage.erp e left join stage.crm c using (code) left join stage.regions r using (town)
"""
COLUMNS = "code, town, segment, region"
CODES, TOWNS = st.sampled_from("ABC"), st.sampled_from(["Ayr", "Ely"])
MEMBERS = st.dictionaries(CODES, TOWNS, min_size=1)
SEGMENTS = st.dictionaries(CODES, st.sampled_from(["tin", "gold"]), min_size=1)
REGIONS = st.dictionaries(TOWNS, st.sampled_from(["north", "south"]), min_size=1)
EXPORTS = st.dictionaries(st.integers(1, 6), SEGMENTS, max_size=2)


def lines(header, pairs):
    return " ".join([header, *map(",".join, pairs.items())])


class JoinedInputs(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.stack = ExitStack()
        self.home = ScratchHome(Path(self.stack.enter_context(tempfile.TemporaryDirectory())))
        self.erp = self.stack.enter_context(scratch_database("sqlite", self.home.path))
        self.exports, self.members, self.regions = {}, {}, {}

    def teardown(self):
        self.stack.close()

    @initialize(first=SEGMENTS, members=MEMBERS, regions=REGIONS, through_a_table=st.booleans())
    def start(self, first, members, regions, through_a_table):
        self.home.settings(f'[connections.erp]\nurl = "{self.erp.url}"')
        self.home.put("part.sql", QUERY)
        staged = {"erp": "erp", "crm": "crm", "regions": "regions"} | ({"joined": "query"} if through_a_table else {})
        source = "stage.joined" if through_a_table else "query"
        self.home.seeds(
            datasets=[
                {"dataset": "erp", "path": "main.part", "connection": "erp"},
                {"dataset": "crm", "path": DATED},
                {"dataset": "regions", "path": "regions.csv"},
                {"dataset": "query", "path": "part.sql", "connection": "warehouse"},
            ],
            tables=[
                *({"table": f"stage.{name}", "source": dataset, "load": "replace"} for name, dataset in staged.items()),
                {"table": "dw.part", "source": source, "deletes": "missing", "max_deletes": "100%"},
            ],
            columns=dimension(town={"scd": "2"}, segment={"scd": "2"}, region={"scd": "2"}),
        )
        self.erp.run("create table part (code text, town text)")
        self.change({2: first}, members, regions)
        self.run()

    def change(self, exports, members, regions):
        for day, segments in exports.items():
            self.exports[day] = segments
            self.home.deliver(f"in/2026-03-0{day}.csv", lines("code,segment", segments))
        if members:
            self.members = members
            self.erp.run(f"delete from part; insert into part values {', '.join(map(str, members.items()))}")
        if regions:
            self.regions = regions
            self.home.deliver("regions.csv", lines("town,region", regions))

    def result(self):
        segments = self.exports[max(self.exports)]
        return [(code, town, segments.get(code), self.regions.get(town)) for code, town in sorted(self.members.items())]

    def run(self):
        self.home.load()
        assert self.home.rows(COLUMNS, "dw.part_current") == self.result()

    def as_of(self, time):
        return self.home.rows(COLUMNS, where=f"_valid_from <= '{time}' and coalesce(_valid_to > '{time}', true)")

    @rule(exports=EXPORTS, members=st.none() | MEMBERS, regions=st.none() | REGIONS)
    def deliver(self, exports, members, regions):
        """With no new date, an undated change is never backdated."""
        time, before, dated = now(), self.result(), any(day >= max(self.exports) for day in exports)
        self.change(exports, members, regions)
        self.run()
        assert dated or self.as_of(time) == before

    @rule(select=st.sampled_from(["dw.part", "stage.crm", "stage.erp", "*"]), members=st.none() | MEMBERS)
    def reload(self, select, members):
        """Whatever has changed meanwhile, the past stays as it was."""
        time = now()
        past = "select code, town, segment, region, _valid_from from dw.part where _valid_from < '{}' order by all"
        before = self.home.query(past.format(time)).rows()
        self.change({}, members, None)
        self.home.run("stage.erp")
        with suppress(Refused):
            self.home.reload(select)
        self.run()
        assert self.home.query(past.format(time)).rows() == before


def test_the_current_rows_equal_the_query_s_result():
    options = settings(
        max_examples=int(os.environ.get("MFD_HISTORIES", "6")),
        stateful_step_count=int(os.environ.get("MFD_STEPS", "5")),
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(seed(int(os.environ.get("MFD_SEED", "1")))(JoinedInputs), settings=options)
