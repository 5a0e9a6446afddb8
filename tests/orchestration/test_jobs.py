import sqlite3
from contextlib import closing

import dagster as dg
import pytest

from metaflow_dagster import Home, build_definitions
from tests.orchestration.homes import PARTS, PATIENCE, STAGED, Scratch, eventually

LOAD = ("dagster", "job", "execute", "-m", "metaflow_dagster.definitions", "-j", "load")


@pytest.fixture
def load(scratch, instance):
    def run(job="load", **config):
        definition = build_definitions(scratch.path).resolve_job_def(job)
        return definition.execute_in_process(config, instance=instance, raise_on_error=False)

    return run


def key(table):
    return dg.AssetKey(table.split("."))


def metadata(instance, table):
    event = instance.get_latest_materialization_event(key(table))
    return {label: value.value for label, value in event.asset_materialization.metadata.items()}


def check(instance, table):
    return instance.get_latest_asset_check_evaluation_record(dg.AssetCheckKey(key(table), "deliveries")).evaluation


def failure(result):
    return result.get_step_failure_events()[0].step_failure_data.error.message


def steps_by_batch(instance):
    runs = instance.get_runs(dg.RunsFilter(job_name="load_batch"), ascending=True)
    return [sorted(run.step_keys_to_execute) for run in runs]


def erp(scratch, *statements):
    with closing(sqlite3.connect(scratch.path / "erp.sqlite")) as database:
        database.executescript(";".join(statements))


def test_the_command_loads_the_sample_as_mfd_does_and_a_second_time_changes_nothing(scratch, tmp_path):
    scratch.sample().put("dagster.yaml", "telemetry: {enabled: false}")
    first = scratch.command(*LOAD)
    assert first.returncode == 0, first.stderr
    twin = Scratch(tmp_path / "twin").sample()
    assert Home(twin.path).run().ok
    assert scratch.contents() == twin.contents()
    before = scratch.contents(times=True)
    second = scratch.command(*LOAD)
    assert second.returncode == 0, second.stderr
    assert "Nothing to load." in second.stderr
    assert scratch.contents(times=True) == before


def test_an_interrupt_in_a_batch_ends_the_job_and_the_next_finishes_it(scratch):
    tables = "table,source,load\n" + "\n".join(f"s.t{number},feed,append" for number in range(30))
    scratch.seeds(datasets="dataset,path\nfeed,in.csv", tables=tables).with_hooks().put("in.csv", "n\n1")
    scratch.put("dagster.yaml", "telemetry: {enabled: false}")
    with scratch.process("load.log", *LOAD) as job:
        eventually(lambda: "s__t0 - STEP_SUCCESS" in scratch.read("load.log"), "the first table")
        job.terminate()
        assert job.wait(PATIENCE) != 0
    assert scratch.read("load.log").count('Started execution of run for "load_batch"') == 1
    assert scratch.hook_calls() == ["before", "on_failure", "after"]
    assert Home(scratch.path).run().ok
    assert set(map(len, scratch.contents().values())) == {1}


def test_later_batches_run_only_the_tables_with_work_and_hooks_are_called_once(scratch, instance, load):
    scratch.seeds(**STAGED | {"tables": STAGED["tables"] + "\nstg.copy,days,append"}).with_hooks()
    for day, colour in enumerate(["red", "green", "blue"], 1):
        scratch.put(f"in/2026-03-0{day}.csv", f"code,colour\nA,{colour}")
    assert load().success
    assert scratch.rows("select colour from dw.part order by _valid_from") == [("red",), ("green",), ("blue",)]
    staged = ["dw__part", "stg__part"]
    assert steps_by_batch(instance) == [["dw__part", "stg__copy", "stg__part"], staged, staged]
    assert len(instance.get_dynamic_partitions("mfd_batches")) == 3
    assert scratch.hook_calls() == ["before", "after"]


def test_work_that_is_left_pending_is_said(scratch, instance, load):
    scratch.seeds(**STAGED)
    for day in (1, 2, 3):
        scratch.put(f"in/2026-03-0{day}.csv", f"code,colour\nA,{day}")
    result = load(select=["stg.part"])
    assert result.success
    assert any("still pending: stg.part (2)" in entry.user_message for entry in instance.all_logs(result.run_id))
    assert metadata(instance, "stg.part")["deliveries pending"] == 2


def test_a_hold_fails_the_job_with_its_remedy_while_other_tables_load(scratch, instance, load):
    scratch.seeds(**PARTS).with_hooks().put("in/part/1.csv", "code,weight\nA,heavy")
    scratch.put("in/order/1.csv", "number,part\n7,A")
    scratch.put("in/other/1.csv", "code\nX")
    result = load()
    assert not result.success
    for words in ("1.csv:2", "heavy", "mfd skip dw.part", "dw.order waits for dw.part"):
        assert words in failure(result)
    assert scratch.rows("select code from dw.other") == [("X",)]
    assert check(instance, "dw.part").severity == dg.AssetCheckSeverity.ERROR
    assert "mfd skip dw.part" in check(instance, "dw.part").metadata["remedy"].value
    assert scratch.hook_calls() == ["before", "on_failure", "after"]

    Home(scratch.path).skip("dw.part")
    assert load().success
    assert check(instance, "dw.part").passed


def test_a_hold_in_an_earlier_stage_does_not_stop_a_later_one(scratch, load):
    scratch.seeds(
        datasets=PARTS["datasets"],
        tables="table,source,load,stage\ns.first,feed,append,1\ns.second,feed,append,2",
    )
    scratch.put("in/first/1.csv", "a,b\n1,2\n1,2,3\n4,5")
    scratch.put("in/second/1.csv", "a\n1")
    assert "s.second" not in failure(load())
    assert scratch.rows("select a from s.second") == [(1,)]


def test_counts_columns_and_changed_rows_are_metadata(scratch, instance, load):
    scratch.seeds(**PARTS).put("in/part/1.csv", "code,weight\nA,1\nB,1")
    load()
    scratch.put("in/part/2.csv", "code,weight\nA,2\nB,1\n[x](y),3")
    load()
    shown = metadata(instance, "dw.part")
    assert [shown[label] for label in ("dagster/row_count", "rows inserted", "rows updated")] == [3, 1, 1]
    assert "weight" in [column.name for column in shown["dagster/column_schema"].columns]
    assert "` 1 ` → ` 2 `" in shown["changed rows"]
    assert "` [x](y) `" in shown["changed rows"]


def test_drift_and_rejects_warn_until_the_next_clean_delivery(scratch, instance, load):
    scratch.seeds(**PARTS | {"tables": "table,source,max_rejects\ndw.part,feed,1\ndw.order,feed,\ndw.other,feed,"})
    scratch.put("in/part/1.csv", "code,weight\nA,1")
    scratch.put("in/part/2.csv", "code,weight,shade\nA,1,dark\nB,heavy,pale")
    for _ in range(2):
        assert load().success
        verdict = check(instance, "dw.part")
        assert (verdict.passed, verdict.severity) == (False, dg.AssetCheckSeverity.WARN)
        findings = [record.data for record in verdict.metadata["findings"].records]
        assert [[each["finding"], each["delivery"], each["column"]] for each in findings] == [
            ["column added", "in/part/2.csv", "shade"],
            ["rows rejected", "in/part/2.csv", ""],
        ]
    scratch.put("in/part/3.csv", "code,weight,shade\nB,2,pale")
    load()
    assert check(instance, "dw.part").passed


def test_select_and_params_narrow_the_load(scratch, load):
    scratch.seeds(
        datasets="dataset,path\nfeed,in/{site}/*.csv", tables="table,source,load\ns.a,feed,append\ns.b,feed,append"
    )
    scratch.put("in/north/1.csv", "n\n1")
    scratch.put("in/south/1.csv", "n\n2")
    assert load(select=["s.a"], params={"site": "south"}).success
    assert scratch.rows("select n from s.a") == [(2,)]
    assert scratch.states()["s.b"] == "pending"
    assert "Did you mean 's.a'" in failure(load(select=["s.aa"]))


def test_a_wildcard_is_harvested_first_and_each_database_source_is_read_once(scratch, instance, load):
    scratch.seeds(
        'schedule = "0 2 * * *"\n[connections.erp]\nurl = "sqlite:///erp.sqlite"',
        datasets=STAGED["datasets"].replace("path", "path,connection") + ",\nerp,main.{table},erp",
        tables=STAGED["tables"] + "\nraw.*,erp,replace",
        columns=STAGED["columns"],
    )
    erp(scratch, "create table stock (n integer)", "insert into stock values (1)")
    for day in (1, 2):
        scratch.put(f"in/2026-03-0{day}.csv", f"code,colour\nA,{day}")
    assert load().success
    assert scratch.rows("select n from raw.stock") == [(1,)]
    assert ["raw__stock" in steps for steps in steps_by_batch(instance)] == [True, False]

    erp(scratch, "update stock set n = 2", "create table price (n integer)", "insert into price values (9)")
    schedule = build_definitions(scratch.path).resolve_schedule_def("mfd_databases")
    assert schedule.default_status == dg.DefaultScheduleStatus.RUNNING
    assert load(**schedule(dg.build_schedule_context()).run_config).success
    assert scratch.rows("select n from raw.stock union all select n from raw.price") == [(2,), (9,)]
    assert steps_by_batch(instance)[-1] == ["raw__price", "raw__stock"]


def test_the_harvest_job_finds_tables_and_fails_on_an_unreachable_connection(scratch, load):
    settings = '[connections.erp]\nurl = "sqlite:///erp.sqlite"'
    scratch.seeds(
        settings,
        datasets="dataset,path,connection\nerp,main.{table},erp",
        tables="table,source,load\nraw.*,erp,replace",
    )
    erp(scratch, "create table stock (n integer)")
    assert load("harvest").success
    assert key("raw.stock") in build_definitions(scratch.path).resolve_all_asset_keys()

    scratch.seeds('[connections.erp]\nurl = "postgresql://u:hunter2@127.0.0.1:1/erp"')
    for job in ("harvest", "load"):
        message = failure(load(job))
        assert "erp" in message
        assert "hunter2" not in message
