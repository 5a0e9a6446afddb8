"""Random transactions at the source, from several sessions at once, while loads are killed at random.

A trigger notes what each transaction did, and the history must agree with it. MFD_TEST_LOG_ROUNDS sets how many
loads are started on each warehouse, and MFD_TEST_SEED the choices.
"""

import os
import random
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import groupby
from threading import Event

import psycopg

from metaflow_dagster import Home
from tests.log.shop import large, open_shop
from tests.operations.processes import Child, unix_only

ROUNDS = int(os.environ.get("MFD_TEST_LOG_ROUNDS", "8"))
SEED = os.environ.get("MFD_TEST_SEED", "1")
TABLES, KEYS, WRITERS = ("part", "site"), 25, 3

WITNESS = """
create table witness (number serial, xid bigint default txid_current(), name text, id int, after jsonb);
create function witness() returns trigger language plpgsql as $$ begin
    if tg_op = 'TRUNCATE' then
        execute format('insert into witness (name, id) select %L, id from %I', tg_table_name, tg_table_name);
    end if;
    if tg_op in ('UPDATE', 'DELETE') then insert into witness (name, id) values (tg_table_name, old.id); end if;
    if tg_op in ('INSERT', 'UPDATE') then
        insert into witness (name, id, after) values (tg_table_name, new.id, to_jsonb(new));
    end if;
    return null;
end $$"""
TABLE = """
create table {0} (id int primary key, qty int, note text);
create trigger rows after insert or update or delete on {0} for each row execute function witness();
create trigger all_rows before truncate on {0} execute function witness()"""


def statement(chance):
    table, key, other, qty = chance.choice(TABLES), chance.randrange(KEYS), chance.randrange(KEYS), chance.randrange(99)
    note = chance.choice([large(qty), large(qty), "'small'", "null"])
    return chance.choice(
        [
            *[f"insert into {table} values ({key}, {qty}, {note}) on conflict do nothing"] * 3,
            *[f"update {table} set qty = {qty} where id = {key}"] * 2,
            f"update {table} set qty = qty + 1 where id between {key} and {key + 3}",
            f"update {table} set note = {note} where id = {key}",
            f"update {table} set extra = {note} where id = {key}",
            f"update {table} set id = {other} where id = {key}",
            f"delete from {table} where id = {key}",
        ]
    )


def write(url, chance, stop):
    """Statements that collide, or that come before their column, roll back: alone or with their transaction."""
    with psycopg.connect(url, autocommit=True, options="-c deadlock_timeout=20ms") as session:
        while not stop.wait(chance.uniform(0, 0.1)):
            with suppress(psycopg.DatabaseError), session.transaction():
                for _ in range(chance.randint(1, 4)):
                    if chance.random() < 0.3:
                        with suppress(psycopg.DatabaseError), session.transaction():
                            session.execute(statement(chance))
                    else:
                        session.execute(statement(chance))
                    time.sleep(chance.choice([0, 0, 0.02]))
                if chance.random() < 0.1:
                    raise psycopg.Rollback


def load(path, part_changes):
    from metaflow_dagster.datasets.databases.log import backlog

    backlog.PART_CHANGES = part_changes
    result = Home(path).run()
    assert result.ok, result


def committed_states(shop, table):
    """By key, the states that transactions left, without repeats. None is a delete."""
    states = defaultdict(list)
    rows = shop.rows(f"select id, xid, after from witness where name = '{table}' order by id, number")
    for (key, _), changes in groupby(rows, lambda row: row[:2]):
        *_, (_, _, after) = changes
        state = after and (after["qty"], after["note"], after.get("extra"))
        if state != (states[key] or [None])[-1]:
            states[key].append(state)
    return {key: each for key, each in states.items() if each}


def stored_states(home, table):
    states = defaultdict(list)
    sql = f"select id, qty, note, extra, _is_deleted from dw.{table} order by id, _valid_from"
    for key, *values, is_deleted in home.query(sql).rows():
        states[key] += [tuple(values), *[None] * is_deleted]
    return states


@unix_only
def test_the_history_has_each_committed_change_once(any_home):
    chance, stop, done = random.Random(SEED), Event(), Counter()
    with open_shop() as shop, ThreadPoolExecutor(WRITERS) as pool:
        shop.run(WITNESS, *map(TABLE.format, TABLES))
        shop.followed_by(any_home, "part")
        first = Child(load, any_home.path, 1000)
        first.succeed()
        seconds = time.monotonic() - first.began
        writers = [pool.submit(write, shop.url, random.Random(f"{SEED} {n}"), stop) for n in range(WRITERS)]
        try:
            for number in range(ROUNDS):
                if number == ROUNDS // 4:
                    shop.followed_by(any_home, *TABLES)  # site joins, and is copied amid the writes
                if number == ROUNDS // 3:
                    shop.run(*(f"alter table {table} add extra text" for table in TABLES))
                if number % 10 == 5:
                    shop.run(f"truncate {TABLES[number // 10 % 2]}")
                child = Child(load, any_home.path, chance.choice([5, 1000]))
                if number % 3 == 2:
                    child.succeed()
                    seconds = time.monotonic() - child.began
                else:
                    done["killed" if child.kill_after(chance.uniform(0.1, 1) * seconds) else "too quick"] += 1
        finally:
            stop.set()
        assert [writer.result() for writer in writers] == [None] * WRITERS
        any_home.load()
        for table in TABLES:
            columns = "id, qty, note, extra"
            assert any_home.rows(columns, f"dw.{table}_current") == shop.rows(
                f"select {columns} from {table} order by 1"
            )
        committed = committed_states(shop, "part")
        assert stored_states(any_home, "part") == committed
        of_site = committed_states(shop, "site")
        assert all(of_site[key][-len(states) :] == states for key, states in stored_states(any_home, "site").items())
        print(f"{sum(map(len, committed.values()))} states of part, loads {dict(done)}")
        assert committed and len(shop.slots) == 1
