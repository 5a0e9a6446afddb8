"""The real web server and daemon. Each test is one story, so that it starts them only once."""

import json
import re
import signal
from urllib.request import ProxyHandler, Request, build_opener

import dagster as dg
import pytest
from playwright.sync_api import expect, sync_playwright

from metaflow_dagster import Home
from tests.orchestration.homes import PATIENCE, Scratch, eventually, family, free_port, kill, listens, living
from tests.servers import server

QUIET_CHROMIUM = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
REGIONS = "sample_data/reference/region.csv"
LOCATION = {"repositoryLocationName": "metaflow_dagster.definitions", "repositoryName": "__repository__"}
SENSOR = {**LOCATION, "sensorName": "mfd_sensor"}


class Server:
    def __init__(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}"

    def wait(self):
        eventually(lambda: listens(self.port), "the web server")

    def ask(self, query, **variables):
        body = json.dumps({"query": query, "variables": variables}).encode()
        request = Request(f"{self.url}/graphql", body, {"Content-Type": "application/json"})
        with build_opener(ProxyHandler({})).open(request, timeout=PATIENCE) as response:
            return json.load(response)["data"]

    def assets(self):
        return {"/".join(node["assetKey"]["path"]) for node in self.ask("{assetNodes{assetKey{path}}}")["assetNodes"]}

    def runs(self):
        return self.ask("{runsOrError{... on Runs{results{status}}}}")["runsOrError"]["results"]

    def is_idle(self):
        return all(run["status"] in ("SUCCESS", "FAILURE") for run in self.runs())

    def turn_sensor(self, on):
        if on:
            return self.ask("mutation($s:SensorSelector!){resetSensor(sensorSelector:$s){__typename}}", s=SENSOR)
        found = self.ask("query($s:SensorSelector!){sensorOrError(sensorSelector:$s){... on Sensor{id}}}", s=SENSOR)
        return self.ask("mutation($id:String){stopSensor(id:$id){__typename}}", id=found["sensorOrError"]["id"])

    def materialize_all(self, key):
        tags = [{"key": "dagster/partition", "value": key}]
        parameters = {"selector": {**LOCATION, "jobName": "__ASSET_JOB"}, "executionMetadata": {"tags": tags}}
        launched = self.ask("mutation($p:ExecutionParams!){launchRun(executionParams:$p){__typename}}", p=parameters)
        assert launched == {"launchRun": {"__typename": "LaunchRunSuccess"}}


@pytest.fixture
def page():
    expect.set_options(timeout=PATIENCE * 250)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=server("chromium"), args=QUIET_CHROMIUM)
        page = browser.new_page(viewport={"width": 1600, "height": 1000})
        page.set_default_timeout(PATIENCE * 250)
        page.route(lambda url: not url.startswith("http://127.0.0.1:"), lambda route: route.abort())
        yield page


def add_region(scratch, code):
    scratch.put(REGIONS, f"{scratch.read(REGIONS)}{code},Region {code}")


def has_region(scratch, code):
    return scratch.rows(f"select count(*) from dw.region where code = '{code}'") == [(1,)]


def test_a_first_visit_in_the_browser(scratch, page):
    hidden = scratch.sample().path / "later"
    (scratch.path / "sample_data").rename(hidden)  # or the sensor would load it before anybody could click
    web = Server(free_port())
    with scratch.process("ui.log", "metaflow_dagster", "ui", "--port", str(web.port)) as ui:
        web.wait()
        eventually(lambda: web.runs() and web.is_idle(), "the sensor's first run")
        web.turn_sensor(on=False)
        hidden.rename(scratch.path / "sample_data")

        materialize_everything(page, web)
        eventually(lambda: len(web.runs()) > 1 and web.is_idle(), "the run")
        assert scratch.is_loaded()
        see_columns_and_drift(page, web)

        web.turn_sensor(on=True)
        add_region(scratch, "NEW")
        eventually(lambda: has_region(scratch, "NEW"), "the sensor to load the new row")
        page.goto(f"{web.url}/runs")
        expect(page.get_by_text("mfd_sensor").nth(1)).to_be_visible()

        scratch.put(REGIONS, scratch.read(REGIONS).replace("code", "kode", 1))
        eventually(lambda: web.runs()[0]["status"] == "FAILURE", "the hold")
        page.goto(f"{web.url}/assets/dw/region?view=checks")
        expect(page.get_by_text(re.compile("mfd skip dw.region")).first).to_be_visible()
        expect(page.get_by_text(re.compile("kode")).first).to_be_visible()

        assert "already running" in scratch.command("metaflow_dagster", "ui", "--port", str(free_port())).stderr
        started = family(ui)
        ui.send_signal(signal.SIGTERM)
        assert ui.wait(PATIENCE) == 0
        eventually(lambda: not living(started), "all its processes to end")
    assert "enabled: false" in scratch.read(".mfd/dagster/dagster.yaml").partition("telemetry:")[2]
    assert (scratch.path / ".mfd/dagster/history/runs.db").exists()


def materialize_everything(page, web):
    page.goto(f"{web.url}/asset-groups")
    expect(page.get_by_text("staging").first).to_be_visible()
    page.get_by_role("button", name="Materialize all").click()
    page.get_by_role("button", name="All", exact=True).click()
    page.get_by_role("button", name="Launch").click()
    expect(page.get_by_text(re.compile("Created backfill|Launched run")).first).to_be_visible()


def see_columns_and_drift(page, web):
    page.goto(f"{web.url}/assets/dw/customer")
    expect(page.get_by_text("The CRM's customer number.").first).to_be_visible()
    page.goto(f"{web.url}/assets/dw/customer?view=checks")
    expect(page.get_by_text("newsletter").first).to_be_visible()


def test_a_bad_day_under_plain_dagster_dev(scratch, tmp_path):
    scratch.sample().with_hooks().put("../instance/dagster.yaml", "telemetry: {enabled: false}")
    web = Server(free_port())
    arguments = ("dagster", "dev", "-w", "workspace.yaml", "--port", str(web.port))
    with scratch.process("dev.log", *arguments, DAGSTER_HOME=str(tmp_path / "instance")) as dev:
        web.wait()
        eventually(lambda: "after" in scratch.hook_calls(), "the sensor to load the sample")
        assert scratch.is_loaded()
        instance = dg.DagsterInstance.from_config(str(tmp_path / "instance"))

        a_run_that_is_killed_is_followed_up(scratch, dev)
        three_racing_runs_load_each_row_once(scratch, web, instance, Scratch(tmp_path / "twin"))
        edited_and_broken_seeds_show_without_a_restart(scratch, web)


def a_run_that_is_killed_is_followed_up(scratch, dev):
    scratch.put("pause", "")
    add_region(scratch, "NEW")
    eventually(lambda: len(scratch.hook_calls()) == 3, "the sensor's run")
    [hook] = [process for process in living(family(dev)) if str(scratch.path / "hook.py") in process.cmdline()]
    kill([hook.parent(), hook])
    (scratch.path / "pause").unlink()
    eventually(lambda: len(scratch.hook_calls()) == 7, "a second run")
    assert scratch.hook_calls()[2:] == ["before", "on_failure", "after", "before", "after"]
    assert has_region(scratch, "NEW")


def three_racing_runs_load_each_row_once(scratch, web, instance, twin):
    """The `before` hook holds all three at the start."""
    scratch.put("pause", "")
    calls = len(scratch.hook_calls())
    for day in (4, 5, 6):
        for kind in ("sale", "customer"):
            last = scratch.read(f"sample_data/raw/{kind}/2026-03-03.csv")
            scratch.put(f"sample_data/raw/{kind}/2026-03-0{day}.csv", last.replace("\n10", f"\n{day}0"))
    eventually(lambda: len(scratch.hook_calls()) == calls + 1, "the sensor's run")
    web.materialize_all(instance.get_dynamic_partitions("mfd_batches")[0])
    with scratch.process("run.log", "metaflow_dagster", "run") as command:
        eventually(lambda: len(scratch.hook_calls()) == calls + 3, "all three runs")
        (scratch.path / "pause").unlink()
        assert command.wait(PATIENCE) == 0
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
