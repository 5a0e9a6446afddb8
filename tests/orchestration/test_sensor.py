"""The sensor tick by tick, on a clock of the test's own. Its requests run for real."""

import time
from types import SimpleNamespace

import dagster as dg
import pytest

from metaflow_dagster import Home, build_definitions
from metaflow_dagster.orchestration import partitions
from metaflow_dagster.orchestration.names import Names
from metaflow_dagster.orchestration.sensing import sensor as sensor_module
from tests.orchestration.homes import PARTS, STAGED, eventually, family, kill


class Daemon:
    """Does with a tick's result what Dagster's daemon does."""

    def __init__(self, scratch, instance):
        self.scratch, self.instance, self.cursor, self.now = scratch, instance, None, time.time()
        self.definitions = self.skipped = None

    def reload(self):
        self.definitions = build_definitions(self.scratch.path)

    def tick(self, after=5):
        self.now += after
        if self.definitions is None:
            self.reload()
        with dg.SensorEvaluationContext(
            self.instance.get_ref(), cursor=self.cursor, definitions=self.definitions
        ) as context:
            tick = self.definitions.resolve_sensor_def("mfd_sensor").evaluate_tick(context)
        self.cursor, self.skipped = tick.cursor, tick.skip_message
        for request in tick.dynamic_partitions_requests or ():
            self.instance.add_dynamic_partitions(request.partitions_def_name, request.partition_keys)
        return tick.run_requests[0] if tick.run_requests else None

    def launch(self, request):
        tags = {**request.tags, "dagster/sensor_name": "mfd_sensor"}
        if request.job_name != "load_batch":
            job = self.definitions.resolve_job_def(request.job_name)
            job.execute_in_process(request.run_config, self.instance, tags=tags, raise_on_error=False)
            return request.run_config.get("select", request.job_name)
        tables = sorted(".".join(key.path) for key in request.asset_selection)
        arguments = (str(self.scratch.path), "", tables, request.partition_key)
        job = dg.build_reconstructable_job("metaflow_dagster.orchestration.build", "batch_job", arguments)
        dg.execute_job(job, self.instance, tags=tags)
        return tables

    def settle(self, ticks=4, after=5):
        """The tables of each run that the next ticks launch."""
        return [self.launch(request) for _ in range(ticks) if (request := self.tick(after))]


@pytest.fixture
def daemon(scratch, instance, monkeypatch):
    daemon = Daemon(scratch, instance)
    monkeypatch.setattr(sensor_module, "time", SimpleNamespace(time=lambda: daemon.now))
    return daemon


@pytest.fixture
def parts(scratch, daemon):
    scratch.seeds(**PARTS).with_hooks().put("in/part/1.csv", "code,weight\nA,1")
    assert daemon.settle() == [["dw.order", "dw.other", "dw.part"]]
    (scratch.path / "hooks.log").unlink()
    return scratch


def test_it_is_on_makes_the_first_key_and_needs_no_warehouse(scratch, instance, daemon):
    scratch.seeds(**PARTS).put("in/part/1.csv", "code,weight\nA,1")
    assert daemon.tick() is None
    assert daemon.definitions.resolve_sensor_def("mfd_sensor").default_status == dg.DefaultSensorStatus.RUNNING
    assert [daemon.tick().partition_key] == instance.get_dynamic_partitions("mfd_batches")
    assert not (scratch.path / "warehouse.duckdb").exists()


def test_it_waits_for_a_file_to_stop_changing_and_runs_only_its_table(parts, daemon):
    for weight in range(2, 6):
        parts.put("in/part/2.csv", f"code,weight\nA,{weight}")
        assert daemon.tick() is None
    assert daemon.tick(after=1) is None
    assert daemon.settle() == [["dw.part"]]
    assert parts.rows("select weight from dw.part") == [(5,)]
    assert parts.hook_calls() == ["before", "after"]


def test_one_run_takes_staged_tables_through_every_date(scratch, daemon):
    scratch.seeds(**STAGED).with_hooks()
    for day in (1, 2, 3):
        scratch.put(f"in/2026-03-0{day}.csv", f"code,colour\nA,{day}")
    assert daemon.settle() == [["dw.part", "stg.part"]]
    assert scratch.rows("select count(*) from dw.part") == [(3,)]
    assert scratch.hook_calls() == ["before", "after"]


def test_it_finishes_what_a_run_under_another_executor_left_pending(scratch, instance, daemon):
    scratch.seeds(**STAGED).with_hooks()
    daemon.settle()
    for day in (1, 2, 3):
        scratch.put(f"in/2026-03-0{day}.csv", f"code,colour\nA,{day}")
    daemon.tick()
    request = daemon.tick()  # the sensor has now seen the files, so they cannot be why it runs again
    job = daemon.definitions.resolve_implicit_global_asset_job_def()
    job.execute_in_process(instance=instance, partition_key=request.partition_key)
    assert scratch.rows("select count(*) from dw.part") == [(1,)]
    assert daemon.settle() == [["dw.part", "stg.part"]]
    assert scratch.rows("select count(*) from dw.part") == [(3,)]
    assert scratch.hook_calls() == ["before", "after"] * 3


def test_a_hold_is_left_alone_until_it_changes_and_then_frees_what_waited(parts, instance, daemon):
    parts.put("in/part/2.csv", "code,weight\nB,heavy")
    parts.put("in/order/1.csv", "number,part\n7,B")
    assert daemon.settle() == [["dw.order", "dw.part"]]
    failed_key = instance.get_dynamic_partitions("mfd_batches")[-1]
    assert daemon.settle(after=4000) == []
    assert "Held" in daemon.skipped
    parts.put("in/other/1.csv", "code\nX")
    assert daemon.settle() == [["dw.other"]]
    parts.put("in/part/2.csv", "code,weight\nB,2")
    assert daemon.settle(5) == [["dw.order", "dw.part"]]
    assert parts.is_loaded()
    assert failed_key not in instance.get_dynamic_partitions("mfd_batches")


def test_what_waited_behind_a_hold_loads_once_it_is_skipped(parts, daemon):
    parts.put("in/part/2.csv", "code,weight\nB,heavy")
    parts.put("in/part/3.csv", "code,weight\nC,3")
    daemon.settle()
    Home(parts.path).skip("dw.part")
    assert daemon.settle(5) == [["dw.part"]]
    assert parts.rows("select code from dw.part where code in ('B', 'C')") == [("C",)]


def test_changed_seeds_run_their_table_even_before_the_definitions_reload(parts, daemon):
    parts.put("in/new/1.csv", "code\nN")
    parts.seeds(tables="table,source,load\ndw.new,feed,append\ndw.part,feed,\ndw.order,feed,\ndw.other,feed,")
    assert daemon.settle() == [["dw.new"]]
    assert parts.rows("select code from dw.new") == [("N",)]


def test_broken_seeds_are_shown_and_alerted_once(parts, daemon):
    parts.seeds(tables="table,source\ndw.part,fed")
    assert daemon.settle() == []
    assert "tables.csv:2" in daemon.skipped
    assert parts.hook_calls() == ["on_failure", "after"]


def test_a_failure_is_tried_again_a_few_times_and_then_left(parts, daemon):
    (parts.path / "warehouse.duckdb").write_text("not a database")
    parts.put("in/part/2.csv", "code,weight\nB,2")
    assert daemon.settle(6) == [["dw.part"]] * 2
    assert daemon.settle(12, after=4000) == [["dw.part"]] * 3


def test_a_run_that_dies_with_no_code_server_to_say_so_is_failed_alerted_and_followed_up(parts, instance, daemon):
    parts.put("in/part/2.csv", "code,weight\nB,2")
    parts.put("pause", "")
    daemon.tick()
    arguments = ("dagster", "job", "execute", "-m", "metaflow_dagster.definitions", "-j", "load")
    parts.put("../instance/dagster.yaml", "telemetry: {enabled: false}")
    with parts.process("run.log", *arguments, DAGSTER_HOME=instance.root_directory) as process:
        eventually(parts.hook_calls, "the run to start")
        assert daemon.tick() is None
        assert "still at work" in daemon.skipped
        kill(family(process))
        process.wait()
    (parts.path / "pause").unlink()
    assert daemon.settle() == [["dw.part"]]
    assert instance.get_runs(dg.RunsFilter(job_name="load"))[0].status == dg.DagsterRunStatus.FAILURE
    assert parts.hook_calls() == ["before", "on_failure", "after", "before", "after"]


def test_a_request_that_never_became_a_run_is_made_again(parts, daemon):
    parts.put("in/part/2.csv", "code,weight\nB,2")
    daemon.tick()
    assert daemon.tick() is not None
    assert daemon.settle() == []
    assert daemon.settle(after=100) == [["dw.part"]]


def test_a_table_past_its_max_age_is_run_once_to_fail_its_check(scratch, instance, daemon):
    scratch.seeds(datasets=PARTS["datasets"], tables="table,source,load,max_age\ns.a,feed,append,2s")
    scratch.put("in/a/1.csv", "n\n1")
    assert daemon.settle(2) == [["s.a"]]
    time.sleep(2.1)
    assert len(daemon.settle(6)) <= 1
    check = instance.get_latest_asset_check_evaluation_record(dg.AssetCheckKey(dg.AssetKey(["s", "a"]), "deliveries"))
    assert (check.evaluation.passed, check.evaluation.description) == (False, "Stale")


def test_files_for_a_new_table_of_a_wildcard_are_harvested_and_loaded(scratch, daemon):
    scratch.seeds(datasets=PARTS["datasets"], tables="table,source,load\nraw.*,feed,append")
    assert daemon.settle() == []
    scratch.put("in/stock/1.csv", "n\n1")
    assert daemon.settle(5) == ["harvest", ["raw.stock"]]
    assert scratch.rows("select n from raw.stock") == [(1,)]


def test_the_sensor_notices_files_in_another_case_come_and_go(scratch, daemon):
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


def test_database_sources_are_left_to_the_schedule(scratch, daemon):
    scratch.seeds(
        '[connections.erp]\nurl = "sqlite:///erp.sqlite"',
        datasets="dataset,path,connection\nerp,main.stock,erp",
        tables="table,source,load\nraw.stock,erp,replace",
    )
    assert daemon.settle() == []


def test_the_cursor_and_the_keys_do_not_grow_with_files_and_batches(parts, instance, daemon):
    before = len(daemon.cursor)
    for number in range(500):
        parts.put(f"in/other/{number}.csv", "code\nX")
    instance.add_dynamic_partitions("mfd_batches", [f"old {number}" for number in range(partitions.KEYS_KEPT + 5)])
    daemon.tick()
    assert len(daemon.cursor) < before + 100
    assert len(instance.get_dynamic_partitions(Names().own("batches"))) == partitions.KEYS_KEPT
