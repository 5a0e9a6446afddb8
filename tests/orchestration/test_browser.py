"""A user's first days with `mfd ui`, in a real browser. Most of it is one story, so that the steps share a server.

Each page that is checked is also saved as a picture, in the test's temporary folder.
"""

import re
import signal
from contextlib import contextmanager
from itertools import count

import pytest
from playwright.sync_api import expect, sync_playwright

from metaflow_dagster import Home
from tests.orchestration.homes import WAIT_SECONDS, eventually, family, free_port, living
from tests.orchestration.web import Server
from tests.servers import server

QUIET_CHROMIUM = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",  # Playwright's own filter would turn the cache off
]
CUSTOMERS, SALES = "sample_data/raw/customer", "sample_data/raw/sale"
FIRST_SALES = "staging.sale (2026-03-01.csv)"
GROUPS = "/locations/metaflow_dagster.definitions/asset-groups"
SENSOR = "/locations/metaflow_dagster.definitions/sensors/mfd_sensor"
TABLES = {"lake": 2, "staging": 2, "star": 6}  # by group
MATERIALIZE = "__ASSET_JOB"


class Visit:
    def __init__(self, scratch, page):
        self.scratch, self.page, self.home, self.web = scratch, page, Home(scratch.path), Server(free_port())
        self._pictures = 0

    @contextmanager
    def ui(self):
        with self.scratch.process("ui.log", "metaflow_dagster", "ui", "--port", str(self.web.port)) as process:
            self.web.wait()
            yield process

    def see(self, path, *patterns, without=(), after_clicking=None):
        """Opens a page again and again until its text has all the patterns, and gives that text."""

        def text():
            return " ".join(self.page.inner_text("body").split())

        def fits():
            seen = text()
            return all(re.search(each, seen) for each in patterns) and not any(each in seen for each in without)

        looks = count(16, 16)  # a slow machine needs longer to draw the page

        def opened():
            self.page.goto(self.web.url + path)
            if after_clicking:
                self.page.get_by_role("button", name=after_clicking).first.click()
            return any(fits() or self.page.wait_for_timeout(250) for _ in range(next(looks)))

        try:
            eventually(opened, f"{patterns} on {path}")
        finally:
            self._pictures += 1
            self.page.screenshot(path=self.scratch.path.parent / f"{self._pictures:02}.png")
        return text()

    def overview(self, table, *patterns):
        """It must have the table's real row count."""
        [status] = self.home.status(table).tables
        return self.see(f"/assets/{table.replace('.', '/')}", rf"Row count {status.rows} ", *patterns)

    def check(self, table, *patterns, without=()):
        return self.see(f"/assets/{table.replace('.', '/')}?view=checks", *patterns, without=without)

    def all_green(self, group="star"):
        filled, passed = (rf"(?:{each}.*){{{TABLES[group]}}}" for each in ("100% filled", "1 / 1 Passed"))
        self.see(f"{GROUPS}/{group}", filled, passed, without=["Never materialized"])

    @contextmanager
    def next_run(self, job, outcome="SUCCESS"):
        """The block starts one run of the job, or gives the sensor cause to. Its id is then in `run`."""

        def runs():
            return {run["id"] for run in self.web.runs() if run["jobName"] == job}

        before = runs()
        yield
        self.run = eventually(lambda: runs() - before, f"a run of {job}").pop()
        assert self.web.outcome(self.run) == outcome

    def click(self, name):
        self.page.get_by_role("button", name=name).last.click()

    def customers(self, day, *changes):
        """Writes the day's snapshot: that of the sample's last day, with each (old, new) replaced."""
        text = self.scratch.read(f"{CUSTOMERS}/2026-03-03.csv")
        for old, new in changes:
            text = text.replace(old, new)
        self.scratch.put(f"{CUSTOMERS}/2026-03-{day:02}.csv", text)


@pytest.fixture
def visit(scratch):
    expect.set_options(timeout=WAIT_SECONDS * 1000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=server("chromium"), args=QUIET_CHROMIUM)
        page = browser.new_page(viewport={"width": 1830, "height": 1300}, reduced_motion="reduce")
        page.set_default_timeout(WAIT_SECONDS * 1000)
        yield Visit(scratch.sample(), page)


def test_dagster_shows_the_truth(visit):
    with visit.ui() as ui:
        the_untouched_sample_is_all_green(visit)
        a_bad_file_is_skipped_without_a_terminal_while_its_child_waits(visit)
        visit.web.turn_sensor(on=False)
        materialize_raises_the_row_count_and_keeps_the_overview(visit)
        a_mended_file_turns_green_and_the_failed_runs_can_be_repeated(visit)
        what_happens_outside_dagster_is_shown(visit)
        new_columns_empty_files_and_misnamed_files_are_shown(visit)
        an_edited_expression_needs_a_reload(visit)
        it_is_the_only_one_and_stops_cleanly(visit, ui)
    for name in ("warehouse.duckdb", f"{CUSTOMERS}/2026-03-06.csv", f"{CUSTOMERS}/2026-03-08.csv"):
        (visit.scratch.path / name).unlink()
    with visit.ui():
        a_deleted_warehouse_is_loaded_again(visit)


def test_a_new_instance_shows_what_mfd_run_loaded_and_then_broken_seeds(visit):
    assert visit.scratch.command("metaflow_dagster", "run").returncode == 0
    with visit.ui():
        visit.overview("dw.customer", r"Latest materialization.{0,30} 2026-03-03\.csv", r"rows read [^|]{0,30}? 5 ")
        visit.all_green()
        visit.see(SENSOR, "Nothing new: no file is waiting to load", after_clicking="0 runs requested")
        assert visit.web.runs() == []
        visit.scratch.seeds(
            tables=visit.scratch.read("metadata_seeds/tables.csv") + "copy.region,reference_file,replace"
        )
        visit.check("seeds_have_problems", "Failed", r"tables\.csv:\d+: .*Did you mean 'reference_files'\?")


def the_untouched_sample_is_all_green(visit):
    visit.all_green()
    eventually(visit.scratch.is_loaded, "every table")
    visit.see("/asset-groups", r"lake 4\b", r"staging 2\b", r"star 10\b", without=["fetching"])  # one status each
    for group in ("lake", "staging"):
        visit.all_green(group)
    deleted, new_version = r"deleted 5 C005 ", r"new version 4 → 8 C004 .* standard → gold"
    visit.overview("dw.customer", "When this version began", "A sample", deleted, new_version, "current members")
    expect(visit.page.locator("strong", has_text="gold")).to_be_visible()
    visit.see("/guess/load/playground", r'For example: \["dw.region"')


def a_bad_file_is_skipped_without_a_terminal_while_its_child_waits(visit):
    with visit.next_run("load", "FAILURE"):
        visit.customers(4, ("Tobias Wren", "Wren, Tobias"))
    visit.check("dw.sale", "Waits for dw.customer")
    visit.check("dw.customer", "Held", r"2026-03-04\.csv:3", "To accept it")
    (visit.scratch.path / CUSTOMERS / "2026-03-04.csv").unlink()
    visit.check("dw.customer", "was held, and is gone")
    link = visit.page.get_by_role("link", name="/guess/skip/").get_attribute("href")
    visit.see(link, "table: dw.customer", "No errors")
    with visit.next_run("skip"):
        visit.click("Launch Run")
    visit.all_green()


def materialize_raises_the_row_count_and_keeps_the_overview(visit):
    eventually(visit.web.is_idle, "the last run")
    visit.overview("dw.customer", "Row count 8 ")
    visit.customers(4, ("Dunmere", "Ashby"))
    with visit.next_run(MATERIALIZE):
        visit.click("Materialize")
        visit.page.get_by_role("button", name="All", exact=True).click()
        visit.click("Launch")
    visit.overview("dw.customer", "Row count 9 ", r"2026-03-04\.csv", "Dunmere → Ashby")
    visit.see(
        "/assets/dw/customer?view=partitions&partition=2026-03-01.csv", r"Materialized \(4\)", "members inserted 5"
    )
    assert "Unsynced" not in visit.see(f"/assets/dw/sale?view=partitions&partition={FIRST_SALES}", "rows inserted 5")


def a_mended_file_turns_green_and_the_failed_runs_can_be_repeated(visit):
    visit.customers(5, ("Tobias Wren", "Wren, Tobias"))
    failed = {"load": visit.web.launch("load")}
    assert visit.web.outcome(failed["load"]) == "FAILURE"
    failed[MATERIALIZE] = visit.web.launch(MATERIALIZE, partition="2026-03-05.csv", table="dw.customer")
    assert visit.web.outcome(failed[MATERIALIZE]) == "FAILURE"
    child = visit.web.launch(MATERIALIZE, partition=FIRST_SALES, table="dw.sale")
    assert visit.web.outcome(child) == "FAILURE"
    visit.see(f"/runs/{child}", r"dw\.sale waits for dw\.customer")
    visit.check("dw.sale", "Waits for dw.customer", without=["Execution failed"])
    visit.customers(5)
    assert visit.web.outcome(visit.web.launch("load", {"select": ["dw/customer"]})) == "SUCCESS"
    visit.all_green()
    visit.see("/assets/sources/crm_snapshots", r"latest file.*2026-03-05\.csv")
    for job, run in failed.items():
        visit.see(f"/runs/{run}", "Re-execute all")
        with visit.next_run(job):
            visit.click(re.compile("^Re-execute all"))
        visit.see(f"/runs/{visit.run}", r"Nothing to load\.")
    visit.all_green()


def what_happens_outside_dagster_is_shown(visit):
    visit.customers(6, ("Tobias Wren", "Wren, Tobias"))
    visit.home.run()
    visit.home.accept("dw.customer")
    visit.scratch.put(f"{SALES}/2026-03-04.csv", visit.scratch.read(f"{SALES}/2026-03-03.csv").replace("C001", "C999"))
    assert visit.home.run().ok
    visit.web.turn_sensor(on=True)
    visit.overview("dw.sale", "Row count 19 ", r"2026-03-04\.csv", r"members inferred in parents [^|]{0,30}? 1 ")
    assert visit.scratch.rows("select count(*) from dw.customer") == [(11,)]
    visit.overview("dw.customer", "Row count 11 ")
    visit.check("dw.customer", "Rows rejected", "1 of its 5 rows went to quarantine")
    visit.home.undo("dw.sale")
    visit.overview("dw.sale", "Row count 14 ")


def new_columns_empty_files_and_misnamed_files_are_shown(visit):
    scratch = visit.scratch
    for day in (7, 8):
        scratch.put(f"{CUSTOMERS}/2026-03-0{day}.csv", scratch.read("sample_data/next_day/2026-03-04.csv"))
    scratch.put(f"{SALES}/2026-03-05.csv", scratch.read(f"{SALES}/2026-03-03.csv").splitlines()[0])
    misfits = [f"{SALES}/2026-3-22.csv", f"{SALES}/2026-03-21 (1).csv"]
    for name in misfits:
        scratch.put(name, scratch.read(f"{SALES}/2026-03-03.csv"))
    visit.see("/assets/dw/customer", r"Latest materialization.{0,30} 2026-03-08\.csv")
    visit.check("dw.customer", "Column left out: newsletter", "is loaded without it", "add it to columns.csv")
    visit.see("/assets/clean/sale", r"Latest materialization.{0,30} 2026-03-05\.csv", "Row count 19 ")
    visit.check("clean.sale", "does not fit the path", *map(re.escape, misfits))
    status = scratch.command("metaflow_dagster", "status").stdout
    assert re.search(r"clean\.sale +loaded +19 ", status)
    assert "2026-3-22.csv" in status
    for name in misfits:
        (scratch.path / name).unlink()


def an_edited_expression_needs_a_reload(visit):
    columns = visit.scratch.read("metadata_seeds/columns.csv")
    visit.scratch.seeds(columns=columns.replace("quantity * unit_price", "2 * quantity * unit_price"))
    visit.check("dw.sale", "Needs reload", "To reload it")


def it_is_the_only_one_and_stops_cleanly(visit, ui):
    second = visit.scratch.command("metaflow_dagster", "ui", "--port", str(free_port()))
    assert "already running" in second.stderr
    eventually(visit.web.is_idle, "the last run")
    started = family(ui)
    ui.send_signal(signal.SIGTERM)
    assert ui.wait(WAIT_SECONDS) == 0
    eventually(lambda: not living(started), "all its processes to end")
    assert "enabled: false" in visit.scratch.read(".mfd/dagster/dagster.yaml").partition("telemetry:")[2]


def a_deleted_warehouse_is_loaded_again(visit):
    visit.see("/assets/dw/sale", "Row count 19 ")
    eventually(visit.scratch.is_loaded, "every table")
    visit.overview("dw.customer", r"Latest materialization.{0,30} 2026-03-07\.csv")
    visit.see(f"{GROUPS}/star", rf"(?:100% filled.*){{{TABLES['star']}}}")
