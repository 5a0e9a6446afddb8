"""What only a server has: locks, races between processes, limits on names and text, and lost connections."""

import os
import traceback
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from threading import Event
from time import sleep

import polars as pl
import pytest
from sqlalchemy import make_url

from metaflow_dagster.errors import Held, Unavailable
from metaflow_dagster.metadata.column_types import BIGINT, BOOLEAN, DATE, INT, TEXT, ColumnType
from metaflow_dagster.warehouse.base import Condition
from metaflow_dagster.warehouse.schema_changes import (
    AddColumn,
    CreateIndex,
    CreateTable,
    CreateView,
    DropColumn,
    DropTable,
    RenameColumn,
    SetPrimaryKey,
    WidenColumn,
)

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


def test_a_lock_taken_inside_a_transaction_lasts_until_its_end(any_server):
    first, second = any_server.open(), any_server.open(timeout=0)
    with first.transaction():
        with first.locked(["dw.t"], print):
            first.alter(CreateTable("dw.t", {"id": INT}))
        with pytest.raises(Unavailable), second.locked(["dw.t"], print):
            pass
    with second.locked(["dw.t"], print):
        assert second.count("dw.t") == 0


def test_who_waited_for_a_lock_sees_the_columns_that_its_holder_added(any_server):
    first, second = any_server.open(), any_server.open()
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


def test_an_error_after_many_rows_is_not_taken_for_their_end(postgres):
    postgres.sql("create view t as select 1 / (5000 - i) as n from generate_series(1, 9000) i")
    warehouse = postgres.open()
    with pytest.raises(Unavailable, match="division by zero"):
        list(warehouse.query("select n from t"))
    assert pl.concat(warehouse.query("select n from t limit 4999")).height == 4999


def test_a_bulk_insert_in_which_every_column_is_constant(postgres):
    postgres.sql("create table t (n bigint, flag boolean, day date)")
    warehouse, rows = (
        postgres.open(),
        pl.DataFrame({"n": [-7] * 300, "flag": True, "day": pl.Series([None] * 300, dtype=pl.Date)}),
    )
    with warehouse.transaction():
        warehouse.insert("public.t", rows)
    assert warehouse.read("public.t", {"n": BIGINT, "flag": BOOLEAN, "day": DATE}).equals(rows)


@pytest.fixture
def role(postgres):
    """A role that may log in, and has no rights yet."""
    name = f"mfd_{uuid.uuid4().hex}"
    postgres.sql(f"create role {name} login")
    yield name
    postgres.sql(f"drop owned by {name} cascade; drop role {name}")


def as_role(site, role):
    return make_url(site.url).set(username=role).render_as_string()


def with_view(site):
    warehouse = site.open()
    warehouse.alter(CreateTable("dw.t", {"id": INT, "pay": INT, "live": BOOLEAN}))
    warehouse.insert("dw.t", pl.DataFrame({"id": [1, 2], "live": True}))
    warehouse.alter(CreateView("dw.t_current", "dw.t", {"live": True}))


VIEW_CHANGES = [
    AddColumn("dw.t", "note", TEXT),
    WidenColumn("dw.t", "id", BIGINT),
    RenameColumn("dw.t", "pay", "salary"),
    DropColumn("dw.t", "pay"),
    CreateView("dw.t_current", "dw.t", {"live": True}),
]


def test_a_recreated_view_still_applies_row_level_security(postgres, role):
    with_view(postgres)
    postgres.sql(f"""alter table dw.t enable row level security;
        alter view dw.t_current set (security_invoker = true, security_barrier = true);
        grant usage on schema dw to {role}; grant select on dw.t, dw.t_current to {role}""")
    for change in [*VIEW_CHANGES[:3], DropColumn("dw.t", "salary"), VIEW_CHANGES[-1]]:
        postgres.open().alter(change)
        assert pl.concat(postgres.open(url=as_role(postgres, role)).query("select id from dw.t_current")).is_empty()
        [(options,)] = postgres.sql("select reloptions from pg_class where relname = 't_current'")
        assert options == ["security_invoker=true", "security_barrier=true"], change


@pytest.mark.parametrize("change", VIEW_CHANGES, ids=lambda change: type(change).__name__)
def test_a_recreated_view_has_exactly_the_grants_that_it_had(postgres, role, change):
    postgres.sql("alter default privileges grant select on tables to public")
    with_view(postgres)
    postgres.sql(f"""revoke select on dw.t_current from public;
        grant select (id), update (pay) on dw.t_current to public;
        grant insert on dw.t_current to pg_monitor with grant option; alter view dw.t_current owner to {role};
        comment on column dw.t_current.id is 'It''s 100%'""")
    state = """select relowner, array(select unnest(relacl)::text order by 1), attacl::text,
        col_description(oid, attnum)
        from pg_class join pg_attribute on attrelid = oid where relname = 't_current' and attname = 'id'"""
    before = postgres.sql(state)
    postgres.open().alter(change)
    assert postgres.sql(state) == before
    assert postgres.sql("select has_table_privilege('public', 'dw.t_current', 'select')") == [(False,)]


@pytest.mark.parametrize("under", ["dw.t", "dw.t_current"])
def test_widening_under_a_users_view_names_it_and_the_remedy_works(postgres, under):
    with_view(postgres)
    postgres.sql(f"create view dw.mine as select id from {under}")
    with pytest.raises(Unavailable, match=r"view dw\.mine depends on .* Drop what depends on it"):
        postgres.open().alter(WidenColumn("dw.t", "id", BIGINT))
    postgres.sql("drop view dw.mine")
    postgres.open().alter(WidenColumn("dw.t", "id", BIGINT))


def test_too_many_columns_and_too_wide_a_row_have_remedies(postgres):
    warehouse, columns = postgres.open(), {f"c{n}": BIGINT for n in range(1600)}
    with pytest.raises(Unavailable, match=r"at most 1600 columns.*several tables"):
        warehouse.alter(CreateTable("dw.t", {**columns, "more": INT}))
    warehouse.alter(CreateTable("dw.t", columns))
    with pytest.raises(Unavailable, match=r"too big.*several tables"):
        warehouse.insert("dw.t", pl.DataFrame({name: [1] for name in columns}))


KEY = "select pg_get_constraintdef(oid) from pg_constraint where conrelid = 'dw.t'::regclass and contype = 'p'"
NOT_NULL = "select attname from pg_attribute where attrelid = 'dw.t'::regclass and attnotnull and attnum > 0 order by 1"


def test_a_published_table_takes_updates_whatever_becomes_of_its_key(postgres):
    postgres.sql("create publication everything for all tables")
    with_view(postgres)
    for key, declared in [((), []), (("id",), ["id"]), (("id",), ["id"]), (("pay",), []), ((), [])]:
        warehouse = postgres.open()
        warehouse.alter(SetPrimaryKey("dw.t", key, ("live",)))
        assert warehouse.update("dw.t", pl.DataFrame({"id": [1], "live": False}), ["id"]) == 1
        assert postgres.sql(KEY) == [(f"PRIMARY KEY ({name})",) for name in declared]
        assert postgres.sql(NOT_NULL) == [(name,) for name in [*declared, "live"]]


def test_the_users_own_primary_key_stays(postgres):
    postgres.sql("create schema dw; create table dw.t (id integer, code text primary key)")
    postgres.open().alter(SetPrimaryKey("dw.t", ("id",)))
    assert postgres.sql(KEY) == [("PRIMARY KEY (code)",)]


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


def test_purging_rewrites_the_tables_that_were_changed(any_server):
    warehouse = any_server.open(timeout=30)
    for table in ("dw.changed", "dw.same"):
        warehouse.alter(CreateTable(table, {"id": INT}))
        warehouse.insert(table, ONE)
    files = "select pg_relation_filenode('dw.changed') as changed, pg_relation_filenode('dw.same') as same"
    before = pl.concat(warehouse.query(files))
    warehouse.delete("dw.changed")
    warehouse.purge()
    assert (pl.concat(warehouse.query(files)) == before).row(0) == (False, True)


def is_in_file(site, table):
    site.sql("checkpoint")
    return site.sql(f"select position('secret' in pg_read_binary_file(pg_relation_filepath('{table}'))) > 0")[0][0]


def blank_a_secret(site, **opening):
    warehouse = site.open(**opening)
    warehouse.update("dw.t", pl.DataFrame({"id": [1], "note": [None]}), ["id"])
    return warehouse


SECRET = """create schema dw; create table dw.t (id integer, note text) {};
    {} insert into dw.t select 1, 'secret' from generate_series(1, 2); analyze dw.t"""


def test_purging_says_which_older_transaction_keeps_the_bytes(any_server):
    any_server.sql(SECRET.format("", ""))
    with any_server.connect() as reader, reader.transaction():
        reader.execute("set transaction isolation level repeatable read; select 1")
        with pytest.raises(Unavailable, match=f"server process {reader.info.backend_pid} "):
            blank_a_secret(any_server, timeout=0.2).purge()
        assert is_in_file(any_server, "dw.t")
    warehouse = any_server.open(timeout=30)
    with warehouse.locked(["dw.t"], print):
        warehouse.purge(["dw.t"])
    assert not is_in_file(any_server, "dw.t")
    assert not is_in_file(any_server, "pg_statistic")


def test_purging_says_so_if_another_role_owns_a_partition(postgres, role):
    postgres.sql(SECRET.format("partition by list (id)", "create table dw.one partition of dw.t default;"))
    postgres.sql(f"grant usage on schema dw to {role}; alter table dw.t owner to {role}")
    with pytest.raises(Unavailable, match=r"only its owner, postgres, rewrite the file of dw\.one"):
        blank_a_secret(postgres, timeout=30, url=as_role(postgres, role)).purge()
    assert is_in_file(postgres, "dw.one")
    postgres.sql(f"alter table dw.one owner to {role}")
    postgres.open(timeout=30, url=as_role(postgres, role)).purge(["dw.t"])
    assert not is_in_file(postgres, "dw.one")


def test_behind_a_pooler_a_lock_keeps_others_out_across_transactions(pooled):
    first, second = pooled.open(), pooled.open(timeout=0.1)
    with first.locked(["dw.t"], print):
        first.alter(CreateTable("dw.t", {"id": INT}))
        for _ in range(3):
            first.insert("dw.t", ONE)
            with pytest.raises(Unavailable, match=f"held by process {os.getpid()} "), second.locked(["dw.t"], print):
                pass
    with second.locked(["dw.t"], print):
        assert second.count("dw.t") == 3
    here = "database = (select oid from pg_database where datname = current_database())"
    assert pooled.sql(f"select count(*) from pg_locks where locktype = 'advisory' and {here}") == [(0,)]


def test_behind_a_pooler_our_settings_hold_for_us_and_reach_nobody_else(pooled):
    name = make_url(pooled.url).database
    pooled.sql(f"""alter database {name} set extra_float_digits = 0; alter database {name} set bytea_output = escape;
        alter database {name} set datestyle = 'SQL, DMY'""")
    query = "select 0.1::float8 + 0.2::float8, 'ab'::bytea, date '2026-03-01'"
    warehouse = pooled.open()
    with pooled.open().transaction():  # it takes the server connection that the first was given
        assert pl.concat(warehouse.query(query)).row(0) == (0.1 + 0.2, b"ab", date(2026, 3, 1))
    pooled.url = pooled.products_url
    assert [pooled.sql("show bytea_output") for _ in range(3)] == [[("escape",)]] * 3


def test_behind_a_pooler_nothing_commits_once_the_locks_are_lost(pooled):
    warehouse = pooled.open()
    warehouse.alter(CreateTable("dw.t", {"id": INT}))
    with warehouse.locked(["dw.t"], print), pooled.connect() as other:
        other.execute("""select pg_terminate_backend(pid, 5000) from pg_locks join pg_database d on d.oid = database
            where locktype = 'advisory' and datname = current_database()""")
        with pytest.raises(Unavailable, match="locks"):
            warehouse.insert("dw.t", ONE)
    with warehouse.locked(["dw.t"], print):
        assert warehouse.count("dw.t") == 0


@pytest.mark.parametrize("rows", [0, 1])
def test_a_table_that_is_dropped_and_created_again_keeps_the_users_indexes(postgres, rows):
    postgres.sql("create schema dw; create table dw.t (id int); create table dw.gone (id int)")
    postgres.sql("create index by_id on dw.t (id); create index by_gone on dw.gone (id)")
    warehouse = postgres.open()
    with warehouse.transaction():
        warehouse.alter(DropTable("dw.gone"))
        warehouse.alter(DropTable("dw.t"))
        warehouse.alter(CreateTable("dw.t", {"id": INT}))
        warehouse.insert("dw.t", ONE.head(rows))
    assert postgres.sql("select indexname::text from pg_indexes where schemaname = 'dw'") == [("by_id",)]
