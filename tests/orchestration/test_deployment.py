"""Past one process: PostgreSQL with parallel steps, and Celery workers over an object store."""

import json
import uuid
from contextlib import ExitStack
from importlib.metadata import requires

import dagster as dg
import obstore
import psycopg
import pytest
from obstore.store import AzureStore

from metaflow_dagster import Home, build_definitions
from metaflow_dagster.home import scheduling
from tests.object_stores import new_container
from tests.orchestration.homes import PARTS, WAIT_SECONDS, Scratch, eventually, family, kill
from tests.orchestration.shown import Shown
from tests.servers import server
from tests.warehouse.conftest import scratch_database

PART = "metaflow_dagster.orchestration"
LOAD = ("job", "execute", "-m", "metaflow_dagster.definitions", "-j", "load")
BLOCKED = "select count(*) from pg_stat_activity where datname = current_database() and wait_event = 'relation'"


@pytest.fixture
def database():
    with scratch_database() as url:
        yield url


def blocked_sessions(url):
    with psycopg.connect(url) as connection:
        return connection.execute(BLOCKED).fetchone()[0]


def test_independent_tables_load_at_the_same_time_on_postgresql(scratch, database):
    scratch.seeds(f'warehouse = "{database}"\nparallel = 2', **PARTS).put("in/part/1.csv", "code,weight\nA,1")
    scratch.put("in/other/1.csv", "code\nX")
    assert Home(scratch.path).run().ok
    scratch.put("in/part/2.csv", "code,weight\nA,2")
    scratch.put("in/other/2.csv", "code\nY")
    scratch.put("in/order/1.csv", "number,part\n7,A")
    with psycopg.connect(database) as obstacle:
        obstacle.execute("lock table dw.part, dw.other in exclusive mode")
        with scratch.process("load.log", PART, "dagster", *LOAD) as load:
            eventually(lambda: blocked_sessions(database) == 2, "both tables to be in mid-load")
            obstacle.rollback()
            assert load.wait(WAIT_SECONDS) == 0
    assert scratch.rows('select number, weight from dw."order" join dw.part using (part_key)') == [(7, 2)]


def test_celery_is_refused_on_an_instance_that_workers_cannot_share(scratch, database):
    settings = f'warehouse = "{database}"\nrepository = "{database}"\nexecutor = "celery"\nbroker = "{server("redis")}"'
    scratch.seeds(settings, **PARTS).put("dagster.yaml", "telemetry: {enabled: false}")
    done = scratch.command("dagster", *LOAD)
    assert (done.returncode, "instance on PostgreSQL" in done.stderr) == (1, True)


def test_tables_that_advance_together_share_a_step_for_celery(scratch):
    groups = scheduling.groups(Home(scratch.sample().path).catalog())
    sales, products = ("clean.sale", "dw.sale", "staging.sale"), ("clean.product", "dw.product", "staging.product")
    assert groups[sales] == [products, ("dw.customer",), ("dw.date",), ("dw.store",)]
    assert (groups["dw.store",], len(groups)) == ([("dw.region",)], 6)


def test_groups_that_would_wait_for_each_other_are_one(scratch):
    rows = ["s.a,feed,replace,1", "s.b,feed,replace,2", "s.c,s.a,replace,3"]
    scratch.seeds(datasets=PARTS["datasets"], tables="\n".join(["table,source,load,stage", *rows]))
    assert scheduling.groups(Home(scratch.path).catalog()) == {("s.a", "s.b", "s.c"): []}


class Lake:
    """The sample, with all its files in a container of Azurite's."""

    def __init__(self, scratch):
        self.scratch, self.connection = scratch.sample(), new_container()
        self.store = AzureStore.from_url(
            self.connection.url, client_options={"allow_http": True}, **self.connection.options
        )
        header, *rows = scratch.read("metadata_seeds/datasets.csv").splitlines()
        scratch.seeds(datasets="\n".join([f"connection,{header}", *(f"lake,{row}" for row in rows)]))

    def settings(self):
        options = ", ".join(f"{name} = {json.dumps(value)}" for name, value in self.connection.options.items())
        return f'[connections.lake]\nurl = "{self.connection.url}"\noptions = {{ {options} }}'

    def upload(self, pattern):
        for file in list(self.scratch.path.glob(pattern)):
            obstore.put(self.store, file.relative_to(self.scratch.path).as_posix(), file.read_bytes())
            file.unlink()


def test_the_sensor_sees_a_new_object_and_a_load_outside_dagster_on_postgresql(
    scratch, instance, shown, database, monkeypatch
):
    monkeypatch.setattr(f"{PART}.sensing.cursor.QUIET_SECONDS", 0)
    lake = Lake(scratch)
    definitions = build_definitions(scratch.seeds(f'warehouse = "{database}"\n{lake.settings()}').path)
    context = dg.build_sensor_context(instance, definitions=definitions)

    def requested():
        tick = definitions.resolve_sensor_def("mfd_sensor")(context)
        context.update_cursor(tick.cursor)
        return [table for request in tick.run_requests or () for table in request.run_config["select"]]

    assert requested() == []
    lake.upload("sample_data/reference/region.csv")
    assert requested() == ["dw.region"]
    Home(scratch.path).run()
    assert requested() == []
    assert shown.latest("dw.region")["current members"] == 2


@pytest.mark.skipif(
    f"dagster=={dg.__version__}" not in requires("dagster-celery"),
    reason="dagster-celery was installed without the one version of Dagster that it works with",
)
def test_the_sensor_and_two_celery_workers_give_the_tables_of_duckdb_though_one_is_killed(
    scratch, tmp_path, monkeypatch
):
    with ExitStack() as stack:
        warehouse, storage = (stack.enter_context(scratch_database()) for _ in range(2))
        lake, secret = Lake(scratch), uuid.uuid4().hex
        settings = f"""
            warehouse = "{with_password(warehouse)}"
            repository = "{warehouse}"
            executor = "celery"
            broker = "{with_password(server("redis"))}"
            dagster_storage = "{with_password(storage)}"
            """
        scratch.seeds(settings + "\n" + lake.settings()).put(".env", f"WORD={secret}")
        lake.upload("sample_data/raw/customer/2026-03-01.csv")
        assert Home(scratch.path).run("dw.customer").ok
        lake.upload("sample_data/**/*.csv")

        workers = {
            name: stack.enter_context(scratch.process(f"{name}.log", PART, "worker", "-n", f"{name}@test", "-c", "1"))
            for name in ("one", "two")
        }
        obstacle = stack.enter_context(psycopg.connect(warehouse))
        obstacle.execute("lock table dw.customer in exclusive mode")
        stack.enter_context(scratch.process("load.log", PART, "daemon", "run", "-m", "metaflow_dagster.definitions"))
        eventually(lambda: blocked_sessions(warehouse), "dw.customer to be in mid-load")
        monkeypatch.setenv("MFD_DAGSTER_STORAGE", storage.replace("postgresql", "postgresql+psycopg2", 1))
        instance = stack.enter_context(dg.DagsterInstance.from_config(str(scratch.path / ".mfd/dagster")))
        kill(family(workers[dict(steps_taken(instance))["mfd_load_dw__customer"]]))
        obstacle.rollback()

        eventually(lambda: all(run.is_finished for run in instance.get_runs()), "the run to end")
        assert [run.is_success for run in instance.get_runs()] == [True]
        assert "changed rows" in Shown(instance).latest("dw.sale")
        assert {worker for _, worker in steps_taken(instance)} == {"one", "two"}
        assert len({worker for step, worker in steps_taken(instance) if step == "mfd_load_dw__customer"}) == 2
        twin = Scratch(tmp_path / "twin").sample()
        assert Home(twin.path).run().ok
        assert scratch.contents() == twin.contents()
        files = [".mfd/dagster/dagster.yaml", "load.log", "one.log", "two.log"]
        assert secret not in stored_text(storage) + "".join(map(scratch.read, files))


def with_password(url):
    """The test servers take any password."""
    scheme, _, rest = url.partition("://")
    user, _, place = rest.rpartition("@")
    return f"{scheme}://{user or 'default'}:${{WORD}}@{place}"


def steps_taken(instance):
    """Each step that a worker began, with the worker's name."""
    entries = (entry for run in instance.get_runs() for entry in instance.all_logs(run.run_id) if entry.dagster_event)
    events = (entry.dagster_event for entry in entries if entry.dagster_event.is_engine_event)
    named = ((event.step_key, event.engine_event_data.metadata.get("Celery worker")) for event in events)
    return [(step, worker.value.partition("@")[0]) for step, worker in named if worker]


def stored_text(url):
    with psycopg.connect(url) as connection:
        query = "select run_body from runs union all select event from event_logs"
        return "".join(text for (text,) in connection.execute(query))
