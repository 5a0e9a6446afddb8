"""The DuckDB file: who holds it, what is left in it, and what happens when it cannot be written."""

import os
import signal
import subprocess
import sys
from contextlib import closing
from threading import Timer

import polars as pl
import pytest

from metaflow_dagster.errors import Unavailable
from metaflow_dagster.metadata.column_types import BOOLEAN, INT, TEXT
from metaflow_dagster.warehouse.base import Condition
from metaflow_dagster.warehouse.schema_changes import CreateTable, CreateView

OPENING = """
import sys
from pathlib import Path
import polars as pl
from metaflow_dagster.errors import Unavailable
from metaflow_dagster.metadata.column_types import BIGINT
from metaflow_dagster.metadata.settings import Settings
from metaflow_dagster.warehouse import open_warehouse
from metaflow_dagster.warehouse.base import Condition
from metaflow_dagster.warehouse.schema_changes import CreateTable
warehouse = open_warehouse(Settings(Path(sys.argv[1]), sys.argv[2], "sqlite://"), print)
warehouse.alter(CreateTable("dw.t", {"id": BIGINT}))
warehouse.insert("dw.t", pl.DataFrame({"id": [1]}))
"""
unix_only = pytest.mark.skipif(os.name == "nt", reason="needs Unix signals or resource limits")


def start(site, script):
    command = [sys.executable, "-c", script, str(site.home), site.url]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def test_no_file_is_made_unless_asked(duck):
    assert duck.open(create=False) is None
    assert list(duck.home.iterdir()) == []


def test_a_second_run_waits_for_the_first_and_names_it(duck):
    first = duck.open()
    with pytest.raises(Unavailable, match=rf"process {os.getpid()} .*lock_timeout"):
        duck.open(timeout=0)
    Timer(0.3, first.close).start()
    assert duck.open().tables() == []
    [message] = duck.messages
    assert f"process {os.getpid()} " in message


def test_another_program_that_holds_the_file_is_named_and_waited_for(duck):
    script = "import duckdb, sys; file = duckdb.connect(sys.argv[1] + '/warehouse.duckdb'); print(flush=True); input()"
    with start(duck, script) as other:
        other.stdout.readline()
        with pytest.raises(Unavailable, match=f"PID {other.pid}"):
            duck.open(timeout=0.1)
        Timer(0.2, other.kill).start()
        assert duck.open().tables() == []


def test_a_connection_in_this_process_is_waited_for_too(duck):
    with duck.connect(), pytest.raises(Unavailable, match="held by another connection"):
        duck.open(timeout=0)


def test_a_file_that_is_no_database_is_left_alone(duck):
    (duck.home / "warehouse.duckdb").write_text("notes")
    with pytest.raises(Unavailable, match=r"warehouse\.duckdb"):
        duck.open()
    assert (duck.home / "warehouse.duckdb").read_text() == "notes"


def test_a_folder_that_cannot_be_written_is_reported(duck):
    (duck.home / ".mfd").touch()
    with pytest.raises(Unavailable, match=r"\.mfd"):
        duck.open()


def test_a_prepared_schema_that_stays_empty_is_dropped(duck):
    warehouse = duck.open()
    warehouse.prepare(["used", "unused"])
    warehouse.alter(CreateTable("used.t", {"id": INT}))
    assert duck.sql("select schema_name from duckdb_schemas() where schema_name like '%used'") == [("used",)]


def test_purging_leaves_no_old_value_in_any_file_and_loses_nothing_else(duck):
    duck.sql("create table parent (id int primary key); create table child (id int references parent (id))")
    duck.sql("insert into parent values (1); insert into child values (1)")
    warehouse = duck.open()
    warehouse.alter(CreateTable("dw.t", {"id": INT, "name": TEXT, "live": BOOLEAN}))
    warehouse.alter(CreateView("dw.t_current", "dw.t", {"live": True}))
    warehouse.insert("dw.t", pl.DataFrame({"id": [1, 2, 3], "name": ["Overwritten", "Removed", "Kept"], "live": True}))
    used = warehouse.next_id()
    duck.close()
    warehouse = duck.open()
    warehouse.update("dw.t", pl.DataFrame({"id": [1], "name": [None]}), ["id"])
    warehouse.delete("dw.t", [Condition("id", "=", 2)])
    with closing(warehouse.connect_again()) as other:
        warehouse.purge()
        assert other.count("main.child") == 1
    assert warehouse.next_id() > used
    assert duck.sql("select id, name from dw.t_current order by id") == [(1, None), (3, "Kept")]
    stored = b"".join(path.read_bytes() for path in duck.home.rglob("*") if path.is_file())
    assert [name for name in (b"Overwritten", b"Removed", b"Kept") if name in stored] == [b"Kept"]


def test_the_ordinary_path_imports_nothing_heavy(duck):
    script = """
warehouse.update("dw.t", pl.DataFrame({"id": [1], "new": [2]}), ["id"], {"new": "id"})
warehouse.read("dw.t", {"id": BIGINT}, [Condition("id", ">", 0)], pl.DataFrame({"id": [2]}))
list(warehouse.stream("dw.t", {"id": BIGINT}))
print(sorted({"sqlalchemy", "sqlglot", "pyarrow", "numpy", "pandas"} & set(sys.modules)))
"""
    assert start(duck, OPENING + script).communicate()[0] == "[]\n"


@unix_only
def test_a_file_that_cannot_grow_gives_a_remedy_and_keeps_what_was_committed(duck):
    script = """
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, (2_000_000, 2_000_000))
try:
    with warehouse.transaction():
        warehouse.insert("dw.t", pl.select(id=pl.int_range(1_000_000).hash(1) // 2))
except Unavailable as error:
    print(error)
warehouse.close()
"""
    with start(duck, OPENING + script) as run:
        assert "Make room" in run.stdout.read()
    assert (run.returncode, duck.sql("select * from dw.t")) == (0, [(1,)])


@unix_only
def test_ctrl_c_stops_a_long_statement_and_rolls_back(duck):
    script = """
try:
    with warehouse.transaction():
        warehouse.insert("dw.t", pl.DataFrame({"id": [2]}))
        print(flush=True)
        list(warehouse.query("select max(hash(range)) from range(1_000_000_000_000)"))
except KeyboardInterrupt:
    print(warehouse.count("dw.t"))
"""
    with start(duck, OPENING + script) as run:
        run.stdout.readline()
        Timer(0.3, run.send_signal, [signal.SIGINT]).start()
        try:
            assert run.communicate(timeout=10)[0] == "1\n"
        finally:
            run.kill()
