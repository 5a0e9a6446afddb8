"""The benchmark at a tiny size, with no peers. Nothing here judges a time."""

from dataclasses import replace
from itertools import pairwise
from xml.etree import ElementTree

import duckdb
import pytest

from benchmarks import inputs
from benchmarks.__main__ import main
from benchmarks.checks import verify
from benchmarks.report import END, START, write_report
from benchmarks.results import merge_results, read_results, results_file
from benchmarks.rows import customers
from benchmarks.runner import run_trials
from benchmarks.specs import Failed, Result, Step
from benchmarks.tools import TOOLS
from benchmarks.trial import Trial
from benchmarks.workloads import all_workloads
from benchmarks.workloads.customers import first_load, snapshot


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MFD_BENCHMARK_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(inputs, "SETTLED_SECONDS", 0)


def test_mfd_and_hand_sql_give_the_expected_rows(tmp_path, capsys):
    options = ["--tools", "mfd,sql", "--scale", "0.002", "--repeat", "1", "--keep", str(tmp_path / "kept")]
    assert main(["type2-1m", "facts-5m", *options]) == 0
    results = read_results(results_file(0.002))
    assert {name: set(tools) for name, tools in results.items()} == {
        "type2-1m": {"mfd", "sql"},
        "facts-5m": {"mfd", "sql"},
    }
    assert all(result.peak_mb and result.stored_mb for tools in results.values() for result in tools.values())
    assert "1M snapshot, type 2" in capsys.readouterr().out
    assert (tmp_path / "kept/type2-1m/mfd/before/warehouse.duckdb").exists()


def test_a_tool_that_loads_the_wrong_rows_gets_no_time():
    workload = snapshot("snapshot", "", 1000)
    stale = replace(workload, steps=(workload.steps[0],) * 2)
    result = run_trials([Trial(stale, TOOLS["sql"])], repeat=2)["sql"]
    assert result.error.startswith("wrong result")
    assert not result.seconds


def test_a_tool_that_fails_gets_no_time():
    workload = replace(first_load("first", "", 10), steps=(Step(command=("mfd", "no-such-command")),))
    assert run_trials([Trial(workload, TOOLS["mfd"])], repeat=1)["mfd"].error == "exit 2"


@pytest.mark.parametrize(
    "damage",
    [
        "update dw.customer set balance = balance + 0.01 where code = 'C000000007'",
        "update dw.customer set first_name = last_name, last_name = first_name where code = 'C000000007'",
        "update dw.customer set city = null where code = 'C000000007'",
        "insert into dw.customer from dw.customer limit 1",
        "alter table dw.customer alter joined type timestamp",
        "drop table dw.customer",
    ],
)
def test_the_check_notices(tmp_path, damage):
    workload, warehouse = first_load("first", "", 100), tmp_path / "warehouse.duckdb"
    with duckdb.connect(warehouse) as db:
        db.execute(f"create schema dw; create table dw.customer as {customers(100)}")
    verify(workload, warehouse, "true", "")
    with duckdb.connect(warehouse) as db:
        db.execute(damage)
    with pytest.raises(Failed, match="wrong result"):
        verify(workload, warehouse, "true", "")


def test_a_snapshot_is_shuffled_with_five_percent_changed_and_one_new():
    before, after = (duckdb.sql(customers(20_000, number)).fetchall() for number in (0, 1))
    assert len(after) == len({row[0] for row in after}) == 20_200
    assert 900 < len(set(before) - set(after)) < 1100
    assert sum(a < b for a, b in pairwise(after)) < 10_500


def test_names_are_unique_and_every_base_exists():
    workloads = [each for group in all_workloads(1).values() for each in group]
    names = {each.name for each in workloads}
    assert len(names) == len(workloads)
    assert {each.base for each in workloads} <= names | {None}
    assert all(each.checks or each.says for each in workloads)


def test_the_report_merges_runs_and_keeps_the_prose(tmp_path):
    file, page = tmp_path / "results.json", tmp_path / "performance.md"
    merge_results(file, "first-1m", {"mfd": Result("1", "a <box>", [9]), "dlt": Result("2", "a <box>", [6])})
    merge_results(file, "first-1m", {"mfd": Result("1", "a <box>", [1, 2, 7]), "dbt": Result("3", "a <box>", [5])})
    page.write_text(f"Above\n{START}\nstale\n{END}\nBelow\n")
    write_report(all_workloads(1), read_results(file), tmp_path)
    text = page.read_text()
    row = next(line for line in text.splitlines() if "`first-1m`" in line)
    assert [cell.strip() for cell in row.split("|")[2:-1]] == ["2.00", "", "6.00", "5.00", "", "", "2.50x"]
    assert text.startswith("Above\n") and text.endswith("\nBelow\n") and "stale" not in text
    assert "a <box>" in "".join(ElementTree.parse(tmp_path / "images/performance.svg").getroot().itertext())
