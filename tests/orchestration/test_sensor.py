"""The sensor tick by tick, on a clock of the test's own. Its requests run for real."""

import re
import socket
import threading
import time

import dagster as dg
import duckdb
import pytest

from metaflow_dagster import Home
from metaflow_dagster.datasets.stores.folder import FolderStore
from metaflow_dagster.orchestration.build import code_location
from metaflow_dagster.orchestration.dagster_internals import last_evaluation
from metaflow_dagster.orchestration.sensing import sensor as sensor_module
from tests.orchestration.homes import ERP, PARTS, STAGED, erp, eventually, family, kill

STOCK = {
    "datasets": "dataset,path,connection\nerp,main.stock,erp",
    "tables": "table,source,load\nraw.stock,erp,replace",
}


@pytest.fixture
def parts(scratch, daemon):
    scratch.seeds(**PARTS).with_hooks().put("in/part/1.csv", "code,weight\nA,1")
    assert daemon.settle(3) == [["dw.part"]]
    (scratch.path / "hooks.log").unlink()
    return scratch


def test_it_is_on_shows_what_is_pending_and_makes_no_warehouse(scratch, shown, daemon):
    scratch.seeds(**PARTS).put("in/part/1.csv", "code,weight\nA,1")
    assert daemon.tick() is None
    assert daemon.skipped == "Waiting for the files and seeds to stop changing: dw.part."
    assert daemon.definitions.resolve_sensor_def("mfd_sensor").default_status == dg.DefaultSensorStatus.RUNNING
    assert shown.partitions("dw.part") == {"1.csv": "MISSING"}
    assert not (scratch.path / "warehouse.duckdb").exists()
    eventually((scratch.path / ".mfd/repository.sqlite").exists, "the seeds to be recorded")


def test_it_waits_for_a_file_to_stop_changing_and_runs_only_its_table(parts, shown, daemon):
    for weight in range(2, 6):
        parts.put("in/part/2.csv", f"code,weight\nA,{weight}")
        assert daemon.tick() is None
    assert daemon.settle() == [["dw.part"]]
    assert parts.rows("select weight from dw.part") == [(5,)]
    assert parts.hook_calls() == ["before", "after"]
    assert shown.materialized("dw.part") == ["1.csv", "2.csv"]
    assert daemon.skipped == "Nothing new: no file is waiting to load."


def test_it_reports_what_happens_outside_dagster(parts, shown, daemon):
    parts.put("in/part/2.csv", "code,weight\nB,2\nC,3")
    Home(parts.path).run()
    assert daemon.settle() == []
    assert (shown.latest("dw.part")["delivery"], shown.rows("dw.part")) == ("in/part/2.csv", 3)
    Home(parts.path).undo("dw.part")
    assert daemon.settle() == []
    assert (shown.partitions("dw.part"), shown.rows("dw.part")) == ({"1.csv": "MATERIALIZED"}, 1)


def test_it_loads_a_deleted_warehouse_again(parts, shown, daemon):
    (parts.path / "warehouse.duckdb").unlink()
    request = daemon.tick()
    assert (shown.partitions("dw.part"), shown.rows("dw.part")) == ({"1.csv": "MISSING"}, None)
    assert daemon.launch(request) == ["dw.part"]
    assert shown.rows("dw.part") == 1


def test_it_never_waits_for_the_warehouse_nor_opens_it_while_nothing_changes(parts, daemon):
    with duckdb.connect(parts.path / "warehouse.duckdb", read_only=True):
        assert (daemon.tick(), daemon.skipped) == (None, "Nothing new: no file is waiting to load.")
    parts.put("in/part/2.csv", "code,weight\nB,2")
    with Home(parts.path).loader():
        assert daemon.settle() == []
        assert "which is held by process" in daemon.skipped
    assert daemon.settle() == [["dw.part"]]


def test_it_finishes_what_another_run_left_pending(scratch, daemon):
    scratch.seeds(**STAGED)
    for day in (1, 2, 3):
        scratch.put(f"in/2026-03-0{day}.csv", f"code,colour\nA,{day}")
    Home(scratch.path).run("stg.part")
    assert daemon.settle() == [["dw.part", "stg.part"]]
    assert scratch.rows("select count(*) from dw.part") == [(3,)]


def test_a_hold_is_left_alone_until_it_changes_and_then_frees_what_waited(parts, daemon):
    parts.put("in/part/2.csv", "code,weight\nB,heavy")
    parts.put("in/order/1.csv", "number,part\n7,B")
    assert daemon.settle() == [["dw.order", "dw.part"]]
    assert daemon.settle(after=4000) == []
    assert "or it is accepted or skipped: dw.part. Waiting for dw.part: dw.order." in daemon.skipped
    parts.put("in/other/1.csv", "code\nX")
    assert daemon.settle() == [["dw.other"]]
    parts.put("in/part/2.csv", "code,weight\nB,2")
    assert daemon.settle() == [["dw.order", "dw.part"]]
    assert parts.is_loaded()


def test_what_waited_behind_a_hold_loads_once_it_is_skipped(parts, daemon):
    parts.put("in/part/2.csv", "code,weight\nB,heavy")
    parts.put("in/part/3.csv", "code,weight\nC,3")
    daemon.settle()
    Home(parts.path).skip("dw.part")
    assert daemon.settle() == [["dw.part"]]
    assert parts.rows("select code from dw.part where code in ('B', 'C')") == [("C",)]


def test_a_new_table_loads_even_where_the_definitions_cannot_reload(parts, daemon):
    parts.put("in/new/1.csv", "code\nN")
    parts.seeds(tables="table,source,load\ndw.new,feed,append\ndw.part,feed,\ndw.order,feed,\ndw.other,feed,")
    assert daemon.settle() == [["dw.new"]]
    assert parts.rows("select code from dw.new") == [("N",)]


def test_broken_seeds_fail_the_tick_in_a_project_and_are_alerted_once(parts, daemon):
    parts.seeds(tables="table,source\ndw.part,fed")
    assert daemon.tick() is None
    with pytest.raises(dg.Failure, match=r"tables\.csv:2.*Did you mean 'feed'"):
        daemon.tick()
    eventually(lambda: parts.hook_calls() == ["on_failure", "after"], "the hooks")


def test_broken_seeds_are_a_failed_check_in_a_location_of_their_own(scratch, instance, daemon, monkeypatch):
    monkeypatch.setenv("MFD_HOME", str(scratch.seeds(**PARTS | {"tables": "table,source\ndw.part,fed"}).path))
    daemon.definitions = code_location()
    assert daemon.settle() == []
    check = last_evaluation(instance, dg.AssetCheckKey(dg.AssetKey("seeds_have_problems"), "seeds"))
    assert not check.passed
    assert "Did you mean 'feed'?" in check.metadata["The seeds have problems"].value


def test_a_hook_that_hangs_does_not_stop_a_tick(parts, daemon, monkeypatch):
    monkeypatch.setattr(sensor_module, "_HOOK_WAIT_SECONDS", 0)
    parts.put("hook.py", parts.read("hook.py").replace('== "before"', '== "on_failure"'))
    parts.put("pause", "")
    parts.seeds(tables="table,source\ndw.part,fed")
    try:
        daemon.tick()
        assert "after" not in parts.hook_calls()
    finally:
        (parts.path / "pause").unlink()
    eventually(lambda: "after" in parts.hook_calls(), "the hooks to go on")


def test_a_store_that_hangs_stops_only_its_own_tables(scratch, daemon, monkeypatch):
    monkeypatch.setattr(sensor_module, "SOURCE_TIMEOUT_SECONDS", 2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        options = f'endpoint = "http://127.0.0.1:{silent.getsockname()[1]}", region = "us-east-1", max_retries = 0'
        keys = 'access_key_id = "a", secret_access_key = "b"'
        scratch.seeds(
            f'[connections.lake]\nurl = "s3://bucket"\noptions = {{ {options}, {keys} }}',
            datasets="dataset,path,connection\nnear,in/*.csv,\nfar,in/*.csv,lake",
            tables="table,source,load\ns.near,near,append\ns.far,far,append\ns.copy,s.far,append",
        )
        scratch.put("in/1.csv", "n\n1")
        assert daemon.settle() == [["s.near"]]
        assert daemon.skipped == "The connection 'lake' has not answered yet, so s.far must wait."


@pytest.mark.parametrize("slow", ["files", "digest"])
def test_a_slow_listing_or_a_large_file_is_taken_up_once_it_answers(parts, daemon, monkeypatch, slow):
    answer, quick = threading.Event(), getattr(FolderStore, slow)
    monkeypatch.setattr(sensor_module, "SOURCE_TIMEOUT_SECONDS", 0.5)
    monkeypatch.setattr(FolderStore, slow, lambda *arguments: answer.wait() and quick(*arguments))
    parts.put("in/part/1.csv", "code,weight\nA,2")
    try:
        assert daemon.settle(2) == []
        assert re.search("has not answered yet|Still looking at", daemon.skipped)
    finally:
        answer.set()
    assert eventually(lambda: daemon.settle(1), "the run") == [["dw.part"]]


def test_a_cancelled_run_is_not_started_again_until_something_changes(parts, instance, daemon):
    parts.put("in/part/2.csv", "code,weight\nB,2")
    daemon.tick()
    request = daemon.tick()
    job = daemon.definitions.resolve_job_def("load")
    tags = {**job.run_tags, **request.tags}
    instance.report_run_canceled(instance.create_run_for_job(job, run_config=request.run_config, tags=tags))
    assert daemon.settle(2) == []
    assert "after a cancelled run: dw.part." in daemon.skipped
    parts.put("in/part/3.csv", "code,weight\nC,3")
    assert daemon.settle() == [["dw.part"]]


def test_a_failure_is_tried_again_a_few_times_and_then_left(parts, daemon):
    (parts.path / "warehouse.duckdb").write_text("not a database")
    parts.put("in/part/2.csv", "code,weight\nB,2")
    assert daemon.settle() == [["dw.part"]] * 2
    assert "The ledger cannot be read" in daemon.skipped
    assert daemon.settle(5, after=4000) == [["dw.part"]] * 3
    assert "after several failed runs: dw.part." in daemon.skipped


def test_a_live_run_is_left_alone_and_a_dead_one_is_failed_alerted_and_followed_up(parts, instance, daemon):
    parts.put("in/part/2.csv", "code,weight\nB,2")
    parts.put("pause", "")
    parts.put("part.yaml", "select: [dw.part]")
    load = ("dagster", "job", "execute", "-m", "metaflow_dagster.definitions", "-j", "load", "-c", "part.yaml")
    parts.put("../instance/dagster.yaml", "telemetry: {enabled: false}")
    with parts.process("run.log", *load, DAGSTER_HOME=instance.root_directory) as process:
        eventually(parts.hook_calls, "the run to start")
        [run] = instance.get_runs(limit=1)
        assert daemon.settle(2) == []
        assert "is still at work on dw.part" in daemon.skipped
        parts.put("in/other/1.csv", "code\nX")
        assert [daemon.tick(), daemon.tick().run_config] == [None, {"select": ["dw.other"]}]
        assert instance.get_run_by_id(run.run_id).status == dg.DagsterRunStatus.STARTED
        kill(family(process))
        process.wait()
    (parts.path / "pause").unlink()
    assert daemon.settle() == [["dw.other", "dw.part"]]
    assert instance.get_run_by_id(run.run_id).is_failure
    eventually(lambda: sorted(parts.hook_calls()) == ["after", "after", "before", "before", "on_failure"], "the hooks")


def test_a_materialize_that_fails_before_it_loads_leaves_no_key_red(parts, shown, daemon, materialize):
    parts.seeds('[hooks]\nbefore = ["no-such-program"]')
    daemon.tick()
    assert not materialize("dw.part", "1.csv").success
    assert shown.partitions("dw.part") == {"1.csv": "FAILED"}
    daemon.settle(2)
    assert (shown.partitions("dw.part"), shown.verdict("dw.part")) == ({"1.csv": "MATERIALIZED"}, "passed")


def test_a_request_that_never_became_a_run_is_made_again(parts, daemon):
    parts.put("in/part/2.csv", "code,weight\nB,2")
    daemon.tick()
    assert daemon.tick() is not None
    assert daemon.settle() == [["dw.part"]]


def test_a_table_past_its_max_age_fails_its_check_without_a_run(scratch, shown, daemon):
    scratch.seeds(datasets=PARTS["datasets"], tables="table,source,load,max_age\ns.a,feed,append,1s")
    scratch.put("in/a/1.csv", "n\n1")
    assert daemon.settle(2) == [["s.a"]]
    time.sleep(1.1)
    assert daemon.settle(2) == []
    assert shown.verdict("s.a") == "ERROR: Stale"


def test_files_for_a_new_table_of_a_wildcard_are_harvested_and_loaded(scratch, daemon):
    scratch.seeds(datasets=PARTS["datasets"], tables="table,source,load\nraw.*,feed,append")
    assert daemon.settle(2) == []
    scratch.put("in/stock/1.csv", "n\n1")
    assert daemon.settle(5) == ["harvest", ["raw.stock"]]
    assert scratch.rows("select n from raw.stock") == [(1,)]


def test_the_sensor_notices_files_in_another_case_come_and_go(scratch, shown, daemon):
    scratch.seeds(datasets=PARTS["datasets"], tables="table,source,load\nraw.*,feed,append")
    scratch.put("in/stock/1.csv", "n\n1")
    daemon.settle(5)
    if (scratch.path / "in/Stock").exists():
        pytest.skip("The file system ignores case.")
    scratch.put("in/Stock/2.csv", "n\n2")
    assert daemon.settle(5) == ["harvest", ["raw.Stock"]]
    assert scratch.rows("select n from raw.stock") == [(1,)]
    (scratch.path / "in/Stock/2.csv").rename(scratch.path / "in/stock/2.csv")
    assert daemon.settle(5) == ["harvest", ["raw.stock"]]
    assert scratch.rows("select n from raw.stock order by n") == [(1,), (2,)]


def test_a_database_is_left_to_the_schedule_but_can_be_materialized(scratch, shown, daemon, materialize):
    erp(scratch.seeds(ERP, **STOCK), "create table stock (n integer)", "insert into stock values (1)")
    assert daemon.settle() == []
    assert daemon.skipped == "Not read yet, since the sensor leaves databases to the job `load`: raw.stock."
    assert shown.partitions("raw.stock") == {"erp (erp)": "MISSING"}
    assert materialize("raw.stock", "erp (erp)").success
    assert shown.partitions("raw.stock") == {"erp (erp)": "MATERIALIZED"}


@pytest.mark.parametrize(("hook", "runs"), [("before", [["raw.stock"]]), ("after", [])])
def test_a_database_that_a_failed_run_did_not_read_is_read_once(scratch, shown, daemon, launch, hook, runs):
    erp(scratch.seeds(ERP, **STOCK), "create table stock (n integer)", "insert into stock values (1)")
    daemon.settle(2)
    scratch.seeds(f'{ERP}\n[hooks]\n{hook} = ["no-such-program"]')
    assert not launch().success
    scratch.seeds(ERP)
    assert daemon.settle() == runs
    assert shown.partitions("raw.stock") == {"erp (erp)": "MATERIALIZED"}


def test_the_cursor_does_not_grow_with_files(parts, daemon):
    before = len(daemon.cursor)
    for number in range(200):
        parts.put(f"in/other/{number}.csv", "code\nX")
    daemon.tick()
    assert len(daemon.cursor) < before + 100


def test_it_watches_each_of_a_tables_sources(scratch, shown, daemon):
    scratch.seeds(
        datasets="dataset,path\nerp,erp/{date}.csv\ncrm,crm/{date}.csv",
        tables="table,source\ndw.part,erp|crm",
        columns="table,column,type,key,from\ndw.part,code,text,business,\ndw.part,town,text,,\ndw.part,tier,text,,crm",
    )
    for name, text in {"erp/2026-03-01.csv": "code,town\nA,Ayr", "crm/2026-03-01.csv": "code,tier\nA,gold"}.items():
        scratch.put(name, text)
        assert daemon.settle() == [["dw.part"]]
    assert scratch.rows("select town, tier from dw.part") == [("Ayr", "gold")]
    assert shown.materialized("dw.part") == ["erp/2026-03-01.csv", "crm/2026-03-01.csv"]
    parents = daemon.definitions.resolve_asset_graph().get(dg.AssetKey(["dw", "part"])).parent_keys
    assert parents == {dg.AssetKey(["sources", "erp"]), dg.AssetKey(["sources", "crm"])}
