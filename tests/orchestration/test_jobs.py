"""The jobs: what they load, and how they end."""

import dagster as dg

from metaflow_dagster import Home, build_definitions
from tests.orchestration.homes import ERP, PARTS, STAGED, WAIT_SECONDS, Scratch, erp, eventually
from tests.orchestration.shown import failure, key

LOAD = ("dagster", "job", "execute", "-m", "metaflow_dagster.definitions", "-j", "load")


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


def test_a_hold_in_an_earlier_stage_does_not_stop_a_later_one(scratch, launch):
    scratch.seeds(
        datasets=PARTS["datasets"],
        tables="table,source,load,stage\ns.first,feed,append,1\ns.second,feed,append,2",
    )
    scratch.put("in/first/1.csv", "a,b\n1,2\n1,2,3\n4,5")
    scratch.put("in/second/1.csv", "a\n1")
    assert "s.second" not in failure(launch())
    assert scratch.rows("select a from s.second") == [(1,)]


def test_select_and_params_narrow_the_load(scratch, launch):
    scratch.seeds(
        datasets="dataset,path\nfeed,in/{site}/*.csv", tables="table,source,load\ns.a,feed,append\ns.b,feed,append"
    )
    scratch.put("in/north/1.csv", "n\n1")
    scratch.put("in/south/1.csv", "n\n2")
    assert launch(select=["s/a"], params={"site": "south"}).success
    assert scratch.rows("select n from s.a") == [(2,)]
    assert scratch.states()["s.b"] == "pending"
    assert "Did you mean 's.a'" in failure(launch(select=["s.aa"]))


def test_a_wildcard_is_harvested_first_and_each_database_source_is_read_once(scratch, shown, launch):
    scratch.seeds(
        'schedule = "0 2 * * *"\n[connections.erp]\nurl = "sqlite:///erp.sqlite"',
        datasets=STAGED["datasets"].replace("path", "path,connection") + ",\nerp,main.{table},erp",
        tables=STAGED["tables"] + "\nraw.*,erp,replace",
        columns=STAGED["columns"],
    )
    erp(scratch, "create table stock (n integer)", "insert into stock values (1)")
    for day in (1, 2):
        scratch.put(f"in/2026-03-0{day}.csv", f"code,colour\nA,{day}")
    assert launch().success
    assert scratch.rows("select n from raw.stock") == [(1,)]
    assert shown.materialized("raw.stock") == ["erp (erp)"]

    erp(scratch, "update stock set n = 2", "create table price (n integer)", "insert into price values (9)")
    schedule = build_definitions(scratch.path).resolve_schedule_def("mfd_databases")
    assert schedule.default_status == dg.DefaultScheduleStatus.RUNNING
    assert launch(**schedule(dg.build_schedule_context()).run_config).success
    assert scratch.rows("select n from raw.stock union all select n from raw.price") == [(2,), (9,)]
    assert shown.materialized("raw.stock") == ["erp (erp)", "erp (erp) #2"]
    assert "last read at" in shown.latest("sources.erp (stock)")


def test_the_harvest_job_finds_tables_and_fails_on_an_unreachable_connection(scratch, launch):
    scratch.seeds(
        ERP,
        datasets="dataset,path,connection\nerp,main.{table},erp",
        tables="table,source,load\nraw.*,erp,replace",
    )
    erp(scratch, "create table stock (n integer)")
    assert launch("harvest").success
    assert key("raw.stock") in build_definitions(scratch.path).resolve_all_asset_keys()

    scratch.seeds('[connections.erp]\nurl = "postgresql://u:hunter2@127.0.0.1:1/erp"')
    for job in ("harvest", "load"):
        message = failure(launch(job))
        assert "erp" in message
        assert "hunter2" not in message


def test_an_interrupt_ends_the_job_and_calls_the_hooks(scratch):
    scratch.seeds(**PARTS).with_hooks().put("pause", "")
    scratch.put("dagster.yaml", "telemetry: {enabled: false}")
    with scratch.process("load.log", *LOAD) as job:
        eventually(scratch.hook_calls, "the `before` hook")
        job.terminate()
        assert job.wait(WAIT_SECONDS) != 0
    assert scratch.hook_calls() == ["before", "on_failure", "after"]
    assert list(scratch.path.glob(".mfd/runs/*")) == []


def test_one_run_takes_staged_tables_through_every_date(scratch, instance, launch):
    scratch.seeds(**STAGED).with_hooks()
    for day, colour in enumerate(["red", "green", "blue"], 1):
        scratch.put(f"in/2026-03-0{day}.csv", f"code,colour\nA,{colour}")
    assert launch().success
    assert scratch.rows("select colour from dw.part order by _valid_from") == [("red",), ("green",), ("blue",)]
    assert len(instance.get_runs()) == 1
    assert scratch.hook_calls() == ["before", "after"]


def test_work_that_is_left_pending_is_said(scratch, shown, launch):
    scratch.seeds(**STAGED)
    for day in (1, 2, 3):
        scratch.put(f"in/2026-03-0{day}.csv", f"code,colour\nA,{day}")
    result = launch(select=["stg.part"])
    assert result.success
    assert "still pending: stg.part (2, until dw.part moves on)" in shown.log(result)
    assert list(shown.partitions("stg.part").values()) == ["MATERIALIZED", "MISSING", "MISSING"]


def test_a_hold_fails_the_job_with_its_remedy_while_other_tables_load(scratch, launch):
    scratch.seeds(**PARTS).with_hooks().put("in/part/1.csv", "code,weight\nA,heavy")
    scratch.put("in/order/1.csv", "number,part\n7,A")
    scratch.put("in/other/1.csv", "code\nX")
    message = failure(launch())
    for words in ("1.csv:2", "heavy", "the job `skip`", "mfd skip dw.part", "dw.order waits for dw.part"):
        assert words in message
    assert scratch.rows("select code from dw.other") == [("X",)]
    assert scratch.hook_calls() == ["before", "on_failure", "after"]


def test_accept_skip_undo_and_reload_are_jobs(scratch, shown, launch):
    scratch.seeds(**PARTS).put("in/part/1.csv", "code,weight\nA,1\nB,heavy")
    launch()
    assert launch("accept", table="dw/part").success
    assert (shown.verdict("dw.part"), shown.latest("dw.part")["rows rejected"]) == ("WARN: Rows rejected", 1)

    scratch.put("in/part/2.csv", "code,weight\nC,heavy")
    launch()
    assert launch("skip", table="dw.part").success
    assert shown.partitions("dw.part") == {"1.csv": "MATERIALIZED"}
    assert "has no held delivery" in failure(launch("skip", table="dw.part"))

    assert launch("undo", table="dw.part").success
    assert (shown.partitions("dw.part"), shown.latest("dw.part")["current members"]) == ({}, 0)

    scratch.put("in/part/3.csv", "code,weight\nD,4")
    launch()
    scratch.seeds(
        columns="table,column,type,key,expression\ndw.part,part_key,bigint,surrogate,\ndw.part,code,text,business,\n"
        "dw.part,weight,int,,cast(weight as int) * 2\ndw.order,number,int,business,\ndw.other,code,text,business,"
    )
    launch()
    assert shown.verdict("dw.part") == "WARN: Needs reload"
    assert "is no date" in failure(launch("reload", select=["dw/part"], **{"from": "Monday"}))
    assert "names no table" in failure(launch("reload", select=[]))
    result = launch("reload", select=["dw/part"])
    assert result.success, failure(result)
    assert scratch.rows("select weight from dw.part where code = 'D'") == [(8,)]
    assert shown.verdict("dw.part") == "passed"


def test_materialize_loads_what_is_pending_whichever_key_is_picked(scratch, shown, launch, materialize):
    scratch.seeds(**PARTS).put("in/part/1.csv", "code,weight\nA,1")
    launch()
    scratch.put("in/part/2.csv", "code,weight\nB,2")
    for _ in range(2):
        assert materialize("dw.part", "1.csv").success
        assert shown.materialized("dw.part") == ["1.csv", "2.csv"]
        assert shown.verdict("dw.part") == "passed"


def test_a_backfill_reports_its_keys_again_and_leaves_the_last_load_on_show(scratch, shown, launch, materialize):
    scratch.seeds(**PARTS)
    for number in (1, 2, 3):
        scratch.put(f"in/part/{number}.csv", f"code,weight\nP{number},1")
    launch()
    before = shown.latest("dw.part")
    assert materialize("dw.part", "1.csv", "2.csv").success
    assert shown.materialized("dw.part") == ["1.csv", "2.csv", "3.csv"] * 2
    assert shown.latest("dw.part") == before
    assert "P3" in before["changed rows"]


def test_materialize_takes_a_staged_table_through_every_date(scratch, shown, launch, materialize):
    scratch.seeds(**STAGED).put("in/2026-03-01.csv", "code,colour\nA,1")
    launch()
    scratch.with_hooks()
    for day in (2, 3, 4):
        scratch.put(f"in/2026-03-0{day}.csv", f"code,colour\nA,{day}")
    assert materialize("stg.part", "2026-03-01.csv").success
    assert list(shown.partitions("stg.part").values()) == ["MATERIALIZED"] * 4
    assert shown.rows("dw.part") == 4
    assert scratch.hook_calls() == ["before", "after"]


def test_a_materialize_that_is_held_turns_no_loaded_key_red(scratch, shown, launch, materialize):
    scratch.seeds(**PARTS).put("in/part/1.csv", "code,weight\nA,1")
    launch()
    scratch.put("in/part/2.csv", "code,weight\nB,heavy")
    assert "heavy" in failure(materialize("dw.part", "1.csv"))
    assert not materialize("dw.part", "2.csv").success
    assert shown.partitions("dw.part") == {"1.csv": "MATERIALIZED", "2.csv": "FAILED"}
    assert shown.verdict("dw.part") == "ERROR: Held"

    scratch.put("in/part/2.csv", "code,weight\nB,2")
    launch()
    assert set(shown.partitions("dw.part").values()) == {"MATERIALIZED"}
    assert "Nothing to load." in shown.log(materialize("dw.part", "2.csv"))


def test_a_check_can_be_run_alone_and_loads_nothing(scratch, instance, shown):
    scratch.seeds(**PARTS).put("in/part/1.csv", "code,weight\nA,1")
    definitions = build_definitions(scratch.path)
    checks = dg.define_asset_job("checks", dg.AssetSelection.checks_for_assets(key("dw.part")))
    job = dg.Definitions.merge(definitions, dg.Definitions(jobs=[checks])).resolve_job_def("checks")
    assert job.execute_in_process(instance=instance).success
    assert (shown.verdict("dw.part"), shown.partitions("dw.part")) == ("passed", {"1.csv": "MISSING"})
