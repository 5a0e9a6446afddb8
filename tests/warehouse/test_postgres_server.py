"""What only a server has: locks, races between processes, limits on names and text, and lost connections."""

import os
import traceback
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from time import sleep

import polars as pl
import pytest
from sqlalchemy import make_url

from metaflow_dagster.errors import Held, Unavailable
from metaflow_dagster.metadata.column_types import BIGINT, BOOLEAN, DATE, INT, TEXT, ColumnType
from metaflow_dagster.warehouse.base import Condition
from metaflow_dagster.warehouse.schema_changes import AddColumn, CreateIndex, CreateTable, CreateView, WidenColumn

ONE = pl.DataFrame({"id": [1]})


def test_a_lock_keeps_out_only_its_tables_and_names_its_holder(postgres):
    first, second = postgres.open(), postgres.open(timeout=0.2)
    messages = []
    with first.locked(["dw.b"], print):
        held = rf"table DW\.B, which is held by process {os.getpid()} "
        with pytest.raises(Unavailable, match=held), second.locked(["DW.B", "dw.a"], messages.append):
            pass
        with first.locked(["dw.a"], messages.append), second.locked(["dw.c"], messages.append):
            assert len(messages) == 1
    with second.locked(["dw.a", "dw.b"], messages.append):
        assert len(messages) == 1


def test_a_lock_taken_inside_a_transaction_lasts_until_its_end(postgres):
    first, second = postgres.open(), postgres.open(timeout=0)
    with first.transaction():
        with first.locked(["dw.t"], print):
            first.alter(CreateTable("dw.t", {"id": INT}))
        with pytest.raises(Unavailable), second.locked(["dw.t"], print):
            pass
    with second.locked(["dw.t"], print):
        assert second.count("dw.t") == 0


def test_who_waited_for_a_lock_sees_the_columns_that_its_holder_added(postgres):
    first, second = postgres.open(), postgres.open()
    first.alter(CreateTable("dw.t", {"id": INT}))
    with second.locked(["dw.other"], print):
        assert len(second.describe("dw.t")) == 1
        first.alter(AddColumn("dw.t", "note", TEXT))
        with second.locked(["dw.t"], print):
            assert len(second.describe("dw.t")) == 2


def test_two_first_runs_create_the_same_bookkeeping(postgres):
    first, second, started = postgres.open(), postgres.open(), Event()

    def set_up(warehouse):
        with warehouse.transaction():
            warehouse.alter(CreateTable("_mfd.loads", {"id": BIGINT}))
            warehouse.alter(CreateIndex("_mfd.loads", ("id",)))
            warehouse.insert("_mfd.loads", pl.DataFrame({"id": [warehouse.next_id()]}))
            started.set()
            sleep(0.2)

    with ThreadPoolExecutor(1) as thread:
        earlier = thread.submit(set_up, first)
        assert started.wait(10)
        set_up(second)
        earlier.result()
    assert postgres.sql("select id from _mfd.loads order by id") == [(1,), (2,)]
    assert postgres.sql("select count(*) from pg_indexes where tablename = 'loads'") == [(1,)]


def test_long_names_and_nul_characters_are_refused_by_name(postgres):
    warehouse, long = postgres.open(), "é" * 32
    warehouse.alter(CreateTable(f"dw.{long[:31]}", {"note": TEXT}))
    assert warehouse.describe(f"dw.{long}") is None
    for change in [CreateTable(f"dw.{long}", {"id": INT}), AddColumn(f"dw.{long[:31]}", long, INT)]:
        with pytest.raises(Held, match=f"{long}' has 64 bytes"):
            warehouse.alter(change)
    for size in (1, 1000):
        with pytest.raises(Held, match="'note' has a NUL"):
            warehouse.insert(f"dw.{long[:31]}", pl.DataFrame({"note": ["a\0b"] * size}))
    with pytest.raises(Held, match="'note' has a NUL"):
        warehouse.update(f"dw.{long[:31]}", pl.DataFrame({"note": ["a\0b"]}), ["note"])


def test_text_is_never_cut_to_its_length(postgres):
    warehouse, short = postgres.open(), ColumnType("text", 3)
    warehouse.alter(CreateTable("dw.t", {"id": INT, "code": short}))
    warehouse.insert("dw.t", pl.DataFrame({"id": [1], "code": ["abc"]}))
    assert warehouse.describe("dw.t")[1].type == short
    assert warehouse.count("dw.t", [Condition("code", "=", "abcd")]) == 0
    with pytest.raises(Unavailable, match="too long"):
        warehouse.update("dw.t", pl.DataFrame({"id": [1], "code": ["abcd"]}), ["id"])


def test_an_infinite_date_is_an_error_and_not_null(postgres):
    postgres.sql("create table t as select 'infinity'::date as day")
    with pytest.raises(Unavailable, match="'infinity' in 'day'"):
        postgres.open().read("public.t", {"day": DATE})


def test_a_view_keeps_its_grants_when_a_column_is_widened(postgres):
    warehouse = postgres.open()
    warehouse.alter(CreateTable("dw.t", {"id": INT, "live": BOOLEAN}))
    warehouse.alter(CreateView("dw.t_current", "dw.t", {"live": True}))
    postgres.sql("grant select on dw.t_current to public")
    postgres.open().alter(WidenColumn("dw.t", "id", BIGINT))
    assert postgres.sql("select has_table_privilege('public', 'dw.t_current', 'select')") == [(True,)]


def test_a_small_delta_with_null_keys_scans_no_table(postgres):
    warehouse, columns = postgres.open(), {"a": BIGINT, "b": BIGINT, "c": BIGINT}
    rows = pl.select(a=pl.int_range(100_000)).with_columns(b=pl.when(pl.col("a") % 2 == 0).then("a"), c=0)
    with warehouse.transaction():
        warehouse.alter(CreateTable("dw.t", columns))
        warehouse.alter(CreateIndex("dw.t", ("a", "b")))
        warehouse.insert("dw.t", rows)
    scans = "select pg_stat_get_xact_numscans('dw.t'::regclass)"
    with warehouse.transaction():
        before = pl.concat(warehouse.query(scans)).item()
        for delta in (rows.gather_every(10_001), rows.gather_every(201)):
            assert warehouse.read("dw.t", columns, keys=delta.drop("c")).height == delta.height
            assert warehouse.update("dw.t", delta, ["a", "b"]) == delta.height
        assert pl.concat(warehouse.query(scans)).item() == before


def test_a_lost_connection_commits_nothing_and_does_not_go_on_without_its_locks(postgres):
    warehouse = postgres.open()
    warehouse.alter(CreateTable("dw.t", {"id": INT}))
    pid = pl.concat(warehouse.query("select pg_backend_pid()")).item()
    with warehouse.locked(["dw.t"], print):
        with pytest.raises(Unavailable), warehouse.transaction():
            warehouse.insert("dw.t", ONE)
            with postgres.connect() as other:
                other.execute("select pg_terminate_backend(%s, 5000)", [pid])
            warehouse.insert("dw.t", ONE)
        with pytest.raises(Unavailable, match="locks"):
            warehouse.insert("dw.t", ONE)
    assert warehouse.count("dw.t") == 0


def test_a_failed_connection_shows_no_secret(postgres):
    secret = "hunter" + "2secret"
    url = make_url(postgres.url).set(password=secret, database=secret).render_as_string(hide_password=False)
    with pytest.raises(Unavailable) as failure:
        postgres.open(url=url)
    assert secret not in "".join(traceback.format_exception(failure.value))


def test_purging_rewrites_the_tables_that_were_changed(postgres):
    warehouse = postgres.open()
    for table in ("dw.changed", "dw.same"):
        warehouse.alter(CreateTable(table, {"id": INT}))
        warehouse.insert(table, ONE)
    files = "select pg_relation_filenode('dw.changed') as changed, pg_relation_filenode('dw.same') as same"
    before = pl.concat(warehouse.query(files))
    warehouse.delete("dw.changed")
    warehouse.purge()
    assert (pl.concat(warehouse.query(files)) == before).row(0) == (False, True)
