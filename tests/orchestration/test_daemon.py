"""The real web server and daemon under plain `dagster dev`. It is one story, so that they start only once."""

from metaflow_dagster import Home
from tests.orchestration.homes import WAIT_SECONDS, Scratch, eventually, family, free_port, kill, living
from tests.orchestration.web import Server

REGIONS = "sample_data/reference/region.csv"


def add_region(scratch, code):
    scratch.put(REGIONS, f"{scratch.read(REGIONS)}{code},Region {code}")


def has_region(scratch, code):
    return scratch.rows(f"select count(*) from dw.region where code = '{code}'") == [(1,)]


def test_a_bad_day_under_plain_dagster_dev(scratch, tmp_path):
    scratch.sample().with_hooks().put("../instance/dagster.yaml", "telemetry: {enabled: false}")
    web = Server(free_port())
    arguments = ("dagster", "dev", "-w", "workspace.yaml", "--port", str(web.port))
    with scratch.process("dev.log", *arguments, DAGSTER_HOME=str(tmp_path / "instance")) as dev:
        web.wait()
        eventually(lambda: "after" in scratch.hook_calls(), "the sensor to load the sample")
        assert scratch.is_loaded()

        a_run_that_is_killed_is_followed_up(scratch, dev)
        three_racing_runs_load_each_row_once(scratch, web, Scratch(tmp_path / "twin"))
        edited_and_broken_seeds_show_without_a_restart(scratch, web)


def a_run_that_is_killed_is_followed_up(scratch, dev):
    scratch.put("pause", "")
    add_region(scratch, "NEW")
    eventually(lambda: len(scratch.hook_calls()) == 3, "the sensor's run")
    [hook] = [process for process in living(family(dev)) if str(scratch.path / "hook.py") in process.cmdline()]
    kill([hook.parent(), hook])
    (scratch.path / "pause").unlink()
    eventually(lambda: len(scratch.hook_calls()) == 7, "a second run")
    assert scratch.hook_calls()[2:].count("on_failure") == 1
    assert has_region(scratch, "NEW")


def three_racing_runs_load_each_row_once(scratch, web, twin):
    """The `before` hook holds all three at the start."""
    scratch.put("pause", "")
    calls = len(scratch.hook_calls())
    for day in (4, 5, 6):
        for kind in ("sale", "customer"):
            last = scratch.read(f"sample_data/raw/{kind}/2026-03-03.csv")
            scratch.put(f"sample_data/raw/{kind}/2026-03-0{day}.csv", last.replace("\n10", f"\n{day}0"))
    eventually(lambda: len(scratch.hook_calls()) == calls + 1, "the sensor's run")
    web.launch("__ASSET_JOB", partition="2026-03-01.csv", table="dw.customer")
    with scratch.process("run.log", "metaflow_dagster", "run") as command:
        eventually(lambda: len(scratch.hook_calls()) == calls + 3, "all three runs")
        (scratch.path / "pause").unlink()
        assert command.wait(WAIT_SECONDS) == 0
    eventually(web.is_idle, "the runs to end")
    assert scratch.hook_calls()[calls:] == ["before"] * 3 + ["after"] * 3
    twin.sample()
    for file in (scratch.path / "sample_data").rglob("*.csv"):
        twin.put(file.relative_to(scratch.path), file.read_text(encoding="utf-8"))
    assert Home(twin.path).run().ok
    assert scratch.contents() == twin.contents()


def edited_and_broken_seeds_show_without_a_restart(scratch, web):
    tables = scratch.read("metadata_seeds/tables.csv")
    scratch.seeds(tables=f"{tables}copy.region,reference_file,replace")
    eventually(lambda: web.assets() == {"seeds_have_problems"}, "the problems")
    scratch.seeds(tables=f"{tables}copy.region,reference_files,replace")
    eventually(lambda: "copy/region" in web.assets(), "the new asset")
    eventually(lambda: scratch.states()["copy.region"] == "loaded", "the new table")
