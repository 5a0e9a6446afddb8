import socket
import subprocess
import sys
import threading
import time
import uuid

import pytest
import sqlalchemy as sa

from metaflow_dagster.datasets.databases import Databases
from metaflow_dagster.errors import Unavailable
from metaflow_dagster.metadata.specs import ConnectionSpec, DatasetSpec

SECRET = "s3cr3t-word"
on_servers = pytest.mark.parametrize("erp", ["postgres", "mariadb"], indirect=True)


def failure(url, databases=None, **options):
    dataset = DatasetSpec("feed", "part", ConnectionSpec("erp", "database", url, options))
    with pytest.raises(Unavailable, match="'erp'") as raised:
        (databases or Databases()).read(dataset, {})
    assert raised.value.__context__ is None
    assert SECRET not in str(raised.value)
    return str(raised.value)


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server


@pytest.mark.parametrize("kind", ["sqlite", "duckdb"])
def test_a_missing_file_is_not_created(tmp_path, kind):
    assert "no file" in failure(f"{kind}:///{tmp_path.as_posix()}/erp.db")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("scheme", ["postgresql", "mysql", "mariadb"])
def test_a_dead_server_is_tried_once_in_a_run(listener, scheme):
    hanging_up = threading.Thread(target=lambda: listener.accept()[0].close())
    hanging_up.start()
    url, databases = f"{scheme}://u:{SECRET}@127.0.0.1:{listener.getsockname()[1]}/erp", Databases()
    assert len({failure(url, databases) for _ in range(3)}) == 1
    hanging_up.join()
    listener.setblocking(False)
    with pytest.raises(BlockingIOError):
        listener.accept()


@pytest.mark.parametrize("scheme", ["postgresql", "mariadb"])
def test_a_server_that_never_answers_is_given_up(listener, scheme):
    started = time.monotonic()
    assert "time" in failure(f"{scheme}://u:{SECRET}@127.0.0.1:{listener.getsockname()[1]}/erp", connect_timeout=1)
    assert time.monotonic() - started < 12


@pytest.mark.parametrize("erp", ["mariadb"], indirect=True)
def test_a_query_may_take_longer_than_a_login(erp):
    erp.connection = ConnectionSpec("erp", "database", erp.url, {"connect_timeout": 1})
    assert erp.first_column("select sleep(1.2)") == [0]


@on_servers
def test_a_wrong_login_shows_no_password(erp):
    url = sa.make_url(erp.url).set(username=f"u{uuid.uuid4().hex[:8]}", password=SECRET)
    assert url.username in failure(url.render_as_string(hide_password=False))


def test_a_malformed_url_shows_no_password(listener):
    failure(f"postgresql://u:{SECRET}%zz@127.0.0.1:{listener.getsockname()[1]}/erp", connect_timeout=1)


@pytest.mark.parametrize(
    ("scheme", "module", "extra"),
    [("mysql", "pymysql", "mysql"), ("mssql", "mssql_python", "mssql"), ("oracle", "oracledb", "oracle")],
)
def test_a_missing_driver_names_its_extra(monkeypatch, listener, scheme, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    assert f".[{extra}]" in failure(f"{scheme}://u:{SECRET}@127.0.0.1:{listener.getsockname()[1]}/erp")


def test_an_unknown_dialect_is_named():
    assert "no dialect 'postgress'" in failure("postgress://")


@pytest.mark.parametrize("erp", ["sqlite", "postgres", "mariadb"], indirect=True)
def test_a_table_that_vanishes_during_the_run(erp):
    erp.run("create table part (n integer)")
    with Databases() as databases:
        databases.tables(erp.dataset("{table}"), {})
        erp.run("drop table part")
        assert "part" in failure(erp.url, databases)


@pytest.mark.parametrize("erp", ["postgres"], indirect=True)
def test_lost_connections_are_made_again_and_half_a_result_is_no_result(erp):
    erp.run("create table part as select 1 as n")
    dying = "select n, case n when 90000 then pg_terminate_backend(pg_backend_pid()) end from generate_series(1, 1e5) n"
    with Databases() as databases:
        with pytest.raises(Unavailable, match="'erp'"):
            databases.read(erp.dataset(dying), {})
        for _ in range(2):
            with databases.read(erp.dataset("part"), {}) as reading:
                assert next(reading.chunks()).height == 1
            others = "datname = current_database() and pid <> pg_backend_pid()"
            erp.run(f"select pg_terminate_backend(pid, 5000) from pg_stat_activity where {others}")


def test_an_error_late_in_a_result_fails_the_whole_read(erp):
    erp.run("create table d as select 0 as n" + "".join(f" union all select {n}" for n in range(1, 50)))
    overflow = "abs(-9223372036854775807 - case when a.n + b.n + c.n = 147 then 1 else 0 end)"
    with pytest.raises(Unavailable, match=r"(?i)overflow|out of range"):
        erp.read(f"select {overflow} as v from d a, d b, d c")


@pytest.mark.parametrize("erp", ["duckdb", "postgres"], indirect=True)
def test_arrow_sources_do_without_sqlalchemy(erp):
    script = f"""import sys
from metaflow_dagster.datasets.databases import Databases
from metaflow_dagster.metadata.specs import ConnectionSpec, DatasetSpec
Databases().read(DatasetSpec("d", "q.sql", ConnectionSpec("erp", "database", {erp.url!r}), query="select 1"), {{}})
print(sorted({{"sqlalchemy", "pyarrow", "pandas"}} & set(sys.modules)))"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.strip() == "[]"
