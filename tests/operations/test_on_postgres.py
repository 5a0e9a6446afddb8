"""Loads into PostgreSQL as it is really run: behind a pooler, under a publication, and with limited roles."""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from threading import Barrier

import pytest

from metaflow_dagster import Home
from metaflow_dagster.errors import Unavailable
from metaflow_dagster.ledger.ledger import Ledger
from tests.homes import DATED, ScratchHome, dimension, reference, scratch_postgres
from tests.operations import story
from tests.operations.test_races import race
from tests.servers import through_pgbouncer


@pytest.fixture
def home(tmp_path):
    with scratch_postgres() as url:
        yield ScratchHome(tmp_path, url)


def test_runs_that_overlap_behind_a_pooler_load_everything_once(home, tmp_path_factory):
    calm, pooled = (
        ScratchHome(tmp_path_factory.mktemp("calm")),
        ScratchHome(home.path, through_pgbouncer(home.postgres)),
    )
    for each in (calm, pooled):
        story.first_days(each)
    race(pooled, (), (), ())
    calm.load()
    assert story.differences(story.content(pooled), story.content(calm)) == []


@pytest.mark.parametrize("counted_before", [False, True])
def test_without_any_lock_the_ledger_takes_a_delivery_once(home, monkeypatch, counted_before):
    home.one_table([{"table": "dw.part", "column": "code"}], load="append")
    home.load("in/1.csv", "code A")
    if not counted_before:  # as before a table's first load, or after an upgrade
        home.execute("delete from _mfd.commits")
    home.deliver("in/2.csv", "code B")
    both, record = Barrier(2), Ledger.record

    def record_together(ledger, load):
        """Both runs have written the rows before either records that."""
        if load.delivery == "in/2.csv":
            both.wait(30)
        record(ledger, load)

    monkeypatch.setattr("metaflow_dagster.warehouse.sql.warehouse.ServerWarehouse.locked", lambda *_: nullcontext())
    monkeypatch.setattr(Ledger, "record", record_together)
    with ThreadPoolExecutor(2) as threads:
        results = list(threads.map(lambda _: Home(home.path).run(), range(2)))
    assert all(result.ok for result in results)
    assert home.rows("code") == [("A",), ("B",)]


def test_a_nul_makes_a_bad_row_with_its_line(home):
    def with_note(**cells):
        columns = dimension(note=cells, boss=reference("dw.part", "boss"))
        home.one_table(columns, path="in/*.jsonl")

    with_note()
    rows = [("A", "ok", None), ("B", "x\0y", None), ("C\0", "ok", None), ("D", "ok", "A\0")]
    home.put("in/1.jsonl", "".join(json.dumps({"code": c, "note": n, "boss": b}) + "\n" for c, n, b in rows))
    reason = home.held()
    assert [f"in/1.jsonl:{line}: " in reason for line in (1, 2, 3, 4)] == [False, True, True, True]
    assert home.accept("dw.part").ok
    assert home.rows("code") == [("A",)]
    assert [reject.column for reject in home.rejects()] == ["note", "code", "boss"]
    assert home.rejects()[0].raw["note"] == "x\0y"
    with_note(expression="replace(note, chr(0), '')")
    home.reload("dw.part")
    assert home.rows("note", where="code = 'B'") == [("xy",)]


def constraints(home):
    """The primary key of dw.part, and its NOT NULL columns."""
    keys = home.rows("pg_get_constraintdef(oid)", "pg_constraint", "conrelid = 'dw.part'::regclass and contype = 'p'")
    required = home.rows(
        "attname::text", "pg_attribute", "attrelid = 'dw.part'::regclass and attnotnull and attnum > 0"
    )
    return [key.removeprefix("PRIMARY KEY ") for (key,) in keys], {name for (name,) in required}


def test_keys_follow_the_seeds_and_a_publication_blocks_nothing(home):
    home.execute("create publication everything for all tables")
    steps = [
        (dimension(town={})[1:], ["(code)"]),
        (dimension(town={"scd": "2"})[1:], []),
        (
            dimension(town={"scd": "2"}, boss=reference("dw.part", "boss", on_missing="unknown", as_of="current")),
            ["(sk)"],
        ),
    ]
    for step, (columns, key) in enumerate(steps):
        home.one_table(columns, path=DATED, deletes="missing")
        for day in (2 * step + 2, 2 * step + 1):
            home.load(f"in/2026-03-0{day}.csv", f"code,town,boss A,t{day}, B,t{day},")
        keys, required = constraints(home)
        assert keys == key
        assert {"_load_id", "_is_deleted"} <= required and ("code" in required) == (step == 0)
    home.undo("dw.part")
    assert home.reload("dw.part").ok


def test_a_role_that_only_reads_is_told_what_plan_needs(home):
    role = f"mfd_{uuid.uuid4().hex}"
    home.one_table(dimension())
    home.load("in/1.csv", "code A")
    home.deliver("in/2.csv", "code B")
    home.execute(f"create role {role} login in role pg_read_all_data")
    try:
        reader = ScratchHome(home.path, home.postgres.replace("//postgres@", f"//{role}@"))
        assert (reader.status().tables[0].state, reader.rows("code")) == ("pending", [("A",)])
        with pytest.raises(Unavailable, match="`mfd plan`, which is a load that is rolled back"):
            reader.plan()
    finally:
        home.execute(f"drop role {role}")


def test_erase_fails_while_an_older_snapshot_keeps_the_bytes_and_works_afterwards(home):
    import psycopg

    home.one_table(dimension(email={"sensitive": "true"}))
    home.load("in/1.csv", "code,email A,secret")
    home.settings('lock_timeout = "0"')
    with psycopg.connect(home.postgres.replace("+psycopg", "")) as reader:
        reader.execute("set transaction isolation level repeatable read; select 1")
        with pytest.raises(Unavailable, match="older transaction") as failure:
            home.erase("dw.part", "A")
    assert "Erase again" in failure.value.__notes__[0]
    home.settings()
    home.erase("dw.part", "A")
    home.execute("checkpoint")
    found = "position('secret' in pg_read_binary_file(pg_relation_filepath(oid))) > 0"
    ours = "relkind = 'r' and relnamespace in ('dw'::regnamespace, '_mfd'::regnamespace)"
    assert set(home.rows(found, "pg_class", ours)) == {(False,)}


@pytest.mark.parametrize("second", ["2026-03-01", "2026-03-02"])
def test_a_late_or_corrected_snapshot_leaves_the_unknown_member_alone(home, second):
    boss = reference("dw.part", "boss", on_missing="unknown", as_of="current")
    home.one_table(dimension(town={"scd": "2"}, boss=boss), path=DATED, deletes="missing")
    home.load("in/2026-03-02.csv", "code,town,boss A,Ayr,")
    home.load(f"in/{second}.csv", "code,town,boss A,Ely,")
    assert home.rows("sk, _is_deleted, _valid_to", where="code is null") == [(-1, False, None)]


def test_a_rebuild_keeps_who_may_see_what(home):
    home.one_table(dimension(town={"scd": "2"}))
    home.load("in/1.csv", "code,town A,Ayr B,Ely")
    home.execute("""alter default privileges grant select on tables to public;
        alter table dw.part enable row level security; alter view dw.part_current set (security_invoker = true);
        create policy "Ayr's" on dw.part for select using (town like 'A%'); grant usage on schema dw to pg_monitor;
        grant select on dw.part to pg_monitor; grant select (code) on dw.part_current to pg_monitor""")
    home.rebuild("dw.part")
    home.execute("""set role pg_monitor; create temp table seen as select code from dw.part_current;
        reset role; create table public.seen as table pg_temp.seen""")
    assert home.rows("code", "public.seen") == [("A",)]
    for role, table in [("public", "dw.part"), ("pg_monitor", "dw.part_current")]:
        assert not home.query(f"select has_table_privilege('{role}', '{table}', 'select')").item()


def test_a_key_of_several_parts_is_a_primary_key_while_all_are_required(tmp_path):
    def load(name, rows, required):
        key = [row | {"required": required} for row in dimension(key="site code")[1:]]
        home.one_table(key, deletes="op = 'D'")
        home.load(name, f"site,code,op {rows}")
        return home.rows("pg_get_constraintdef(oid)", "pg_constraint", "conrelid = 'dw.part'::regclass")

    with scratch_postgres() as url:
        home = ScratchHome(tmp_path, url)
        assert load("in/1.csv", "N,A,I ,B,D", "true") == [("PRIMARY KEY (site, code)",)]
        assert load("in/2.csv", ",C,I", "") == []
        assert load("in/3.csv", "S,A,I", "true") == []  # a stored row has no site
        assert home.rows("site, code") == [(None, "C"), ("N", "A"), ("S", "A")]
