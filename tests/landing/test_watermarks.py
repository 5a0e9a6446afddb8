from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import psycopg
import pytest

from metaflow_dagster.datasets.databases.alchemy.sqlite import Sqlite
from metaflow_dagster.errors import Refused
from tests.source_databases import scratch_database

TIMES = {"sqlite": "datetime", "postgres": "timestamp", "mariadb": "datetime(6)"}


@pytest.fixture(params=["sqlite", "postgres", "mariadb"])
def erp(request, home):
    with scratch_database(request.param, home.path) as erp:
        home.settings(f'[connections.erp]\nurl = "{erp.url}"')
        yield erp


def only(*kinds):
    return pytest.mark.parametrize("erp", kinds, indirect=True)


def follow(home, erp, mark="integer", others="id integer", path=None, load="append", **table):
    erp.run(f"create table if not exists part ({others}, mark {mark})")
    columns = [{"table": "dw.part", "column": "id", "type": "int"}]
    table = {"load": load, "watermark": "mark", **table}
    home.one_table(columns, path or f"{erp.schema}.part", {"connection": "erp"}, **table)


def arrive(home, erp, values):
    """Inserts rows and runs. Gives all the ids in the warehouse."""
    erp.run(f"insert into part values {values}")
    home.load()
    return ids(home)


def ids(home):
    return [number for (number,) in home.rows("id")]


def test_ties_nulls_duplicates_and_late_rows_come_once(home, erp):
    follow(home, erp, lookback="5")
    assert arrive(home, erp, "(1, 10), (2, 100), (3, null)") == [1, 2, 3]
    assert arrive(home, erp, "(2, 100), (3, null), (4, 95), (5, 103)") == [1, 2, 2, 3, 3, 4, 5]
    assert arrive(home, erp, "(6, 98)") == [1, 2, 2, 3, 3, 4, 5, 6]


def test_times_keep_their_microseconds_and_look_back(home, erp):
    follow(home, erp, TIMES[erp.kind], lookback="10m")
    assert arrive(home, erp, "(1, '2026-03-01 09:00:00'), (2, '2026-03-01 10:00:00.000001')") == [1, 2]
    assert arrive(home, erp, "(3, '2026-03-01 09:50:00.000001')") == [1, 2, 3]
    assert arrive(home, erp, "(4, '2026-03-02 00:00:00')") == [1, 2, 3, 4]


def minutes_ago(minutes, zone=UTC):
    return f"'{datetime.now(zone) - timedelta(minutes=minutes):%Y-%m-%d %H:%M:%S}'"


def test_with_no_lookback_a_recent_time_may_commit_late_and_an_update_adds_no_row(home, erp):
    follow(home, erp, TIMES[erp.kind], others="id integer, qty integer")
    first, late, last = map(minutes_ago, (10, 5, 1))
    assert arrive(home, erp, f"(1, 0, {first}), (2, 0, {last})") == [1, 2]
    erp.run("update part set qty = 1 where id = 1")
    assert arrive(home, erp, f"(3, 0, {late})") == [1, 2, 3]
    assert arrive(home, erp, f"(4, 0, {first})") == [1, 2, 3, 4]


@only("sqlite")
def test_a_recent_time_is_judged_in_the_datasets_zone(home, erp):
    erp.run("create table part (id integer, mark datetime)")
    dataset, zone = {"connection": "erp", "timezone": "Pacific/Honolulu"}, ZoneInfo("Pacific/Honolulu")
    home.one_table([{"table": "dw.part", "column": "id"}], "part", dataset, load="append", watermark="mark")
    assert arrive(home, erp, f"(1, {minutes_ago(1, zone)})") == [1]
    assert arrive(home, erp, f"(2, {minutes_ago(5, zone)})") == [1, 2]


@only("postgres")
def test_a_number_that_was_taken_by_an_open_transaction_is_not_lost(home, erp):
    follow(home, erp, "serial")
    with psycopg.connect(erp.url) as slow:
        slow.execute("insert into part values (1)")
        assert arrive(home, erp, "(2)") == [2]
        assert arrive(home, erp, "(3)") == [2, 3]
    assert arrive(home, erp, "(4)") == [1, 2, 3, 4]


@only("sqlite")
def test_the_next_read_starts_at_the_lowest_version_that_was_uncommitted(home, erp, monkeypatch):
    """SQL Server tells that version. Here SQLite is made to."""
    follow(home, erp)
    monkeypatch.setattr(Sqlite, "uncommitted_from", lambda *_: 11)
    assert arrive(home, erp, "(1, 10), (3, 12)") == [1, 3]
    monkeypatch.setattr(Sqlite, "uncommitted_from", lambda *_: 13)
    assert arrive(home, erp, "(2, 11)") == [1, 2, 3]


def test_numbers_kept_as_text_go_on_past_nine(home, erp):
    follow(home, erp, "varchar(9)")
    assert arrive(home, erp, "(8, '8'), (9, '9')") == [8, 9]
    assert arrive(home, erp, "(10, '10')") == [8, 9, 10]
    assert arrive(home, erp, "(99, '99'), (100, '100')") == [8, 9, 10, 99, 100]
    assert arrive(home, erp, "(101, '101')") == [8, 9, 10, 99, 100, 101]


@only("sqlite")
def test_a_query_that_cannot_be_wrapped_fails_on_its_first_day(home, erp):
    erp.run("create table part (id integer, mark integer); insert into part values (1, 1)")
    (home.path / "q.sql").write_text("select id, mark, mark from part")
    follow(home, erp, path="q.sql")
    assert "Cannot read q.sql from connection 'erp': the watermark 'mark' is not exactly one" in home.held()


def test_a_date_looks_back_whole_days(home, erp):
    follow(home, erp, "date", lookback="2h")
    assert arrive(home, erp, "(1, '2026-03-01'), (2, '2026-03-03')") == [1, 2]
    assert arrive(home, erp, "(3, '2026-03-02'), (4, '2026-03-03')") == [1, 2, 3, 4]
    assert arrive(home, erp, "(5, '2026-03-04')") == [1, 2, 3, 4, 5]


@only("sqlite", "postgres")
def test_zoned_times_are_ordered_as_instants(home, erp):
    follow(home, erp, "timestamptz" if erp.kind == "postgres" else "datetime")
    assert arrive(home, erp, "(1, '2026-03-01T12:00:00+05:00'), (2, '2026-03-01T08:00:00Z')") == [1, 2]
    assert arrive(home, erp, "(3, '2026-03-01 04:00:00-05:00')") == [1, 2, 3]
    assert arrive(home, erp, "(4, '2026-03-01 09:00:00+00:00')") == [1, 2, 3, 4]


def test_a_value_that_is_no_time_neither_repeats_rows_nor_stops_the_mark(home, erp):
    odd = {"sqlite": "soon", "postgres": "infinity", "mariadb": "0000-00-00"}[erp.kind]
    follow(home, erp, TIMES[erp.kind], lookback="1h")
    assert arrive(home, erp, "(1, '2026-03-01 10:00:00')") == [1]
    assert arrive(home, erp, f"(2, '{odd}')") == [1, 2]
    assert arrive(home, erp, "(3, '2026-03-01 10:30:00')") == [1, 2, 3]
    erp.run("delete from part where id = 2")
    assert arrive(home, erp, "(4, '2026-03-01 10:40:00')") == [1, 2, 3, 4]


def test_text_marks_follow_the_databases_own_order(home, erp):
    follow(home, erp, {"sqlite": "text collate nocase", "postgres": "text", "mariadb": "varchar(9)"}[erp.kind])
    assert arrive(home, erp, "(1, 'b1'), (2, 'b2'), (3, 'C1')") == [1, 2, 3]
    assert arrive(home, erp, "(4, 'b2'), (5, 'd1')") == [1, 2, 3, 4, 5]
    assert arrive(home, erp, "(6, 'd2')") == [1, 2, 3, 4, 5, 6]


@only("sqlite")
def test_rows_are_known_when_whole_numbers_turn_into_fractions(home, erp):
    follow(home, erp, "numeric", "id integer, cost numeric")
    assert arrive(home, erp, "(1, 5, 1)") == [1]
    assert arrive(home, erp, "(2, 5.5, 1.5)") == [1, 2]


@only("sqlite")
def test_marks_that_cannot_be_ordered_hold_the_delivery(home, erp):
    follow(home, erp, "")
    arrive(home, erp, "(1, 1)")
    erp.run("insert into part values (2, 'next')")
    assert "number and text" in home.held()


def test_a_new_column_repeats_no_row(home, erp):
    follow(home, erp)
    arrive(home, erp, "(1, 1)")
    erp.run("alter table part add column extra integer default 7")
    assert arrive(home, erp, "(2, 1, 8)") == [1, 2]


@only("sqlite")
def test_a_longer_lookback_repeats_no_row(home, erp):
    follow(home, erp)
    arrive(home, erp, "(1, 1), (2, 5)")
    follow(home, erp, lookback="10")
    assert arrive(home, erp, "(3, 6)") == [1, 2, 3]


@only("sqlite")
def test_undo_takes_the_watermark_back(home, erp):
    follow(home, erp)
    arrive(home, erp, "(1, 1)")
    arrive(home, erp, "(2, 1), (3, 2)")
    home.undo("dw.part")
    assert ids(home) == [1]
    assert arrive(home, erp, "(4, 3)") == [1, 2, 3, 4]


@only("postgres")
@pytest.mark.parametrize("partly", [False, True])
def test_a_reload_rewinds_the_watermark(home, erp, partly):
    follow(home, erp)
    arrive(home, erp, "(1, 1), (2, 2)")
    since = home.query("select max(loaded_at) + interval 1 microsecond from _mfd.loads").item()
    arrive(home, erp, "(3, 2), (4, 3)")
    erp.run("update part set id = 5 where id = 4")
    home.reload("dw.part", since if partly else datetime(2000, 1, 1))
    assert arrive(home, erp, "(6, 3)") == [1, 2, 3, 5, 6]


@only("sqlite")
def test_a_reload_does_not_lose_rows_that_the_source_has_purged(home, erp):
    follow(home, erp)
    arrive(home, erp, "(1, 1), (2, 2)")
    erp.run("delete from part where id = 1; insert into part values (3, 3), (4, 4)")
    with pytest.raises(Refused, match="no longer gives 1 of the rows"):
        home.reload("dw.part")
    assert ids(home) == [1, 2]


@only("sqlite")
def test_another_watermark_column_needs_a_reload(home, erp):
    follow(home, erp)
    arrive(home, erp, "(1, 5)")
    follow(home, erp, watermark="id")
    assert "mfd reload dw.part" in home.held()
    home.reload("dw.part")
    assert arrive(home, erp, "(2, 1)") == [1, 2]


def test_a_merge_takes_the_primary_key_and_only_the_changed_rows(home, erp):
    erp.run("create table part (id integer primary key, name varchar(9), mark integer)")
    table = {"table": "dw.part", "source": "feed", "watermark": "mark"}
    home.seeds(datasets=[{"dataset": "feed", "connection": "erp", "path": f"{erp.schema}.part"}], tables=[table])
    arrive(home, erp, "(1, 'nut', 1), (2, 'bolt', 2)")
    erp.run("update part set name = 'screw', mark = 2 where id = 1")
    assert [load.counts.read for load in home.load()] == [1]
    assert home.rows("id, name") == [(1, "screw"), (2, "bolt")]


@only("sqlite")
@pytest.mark.parametrize("load", ["merge", "append"])
def test_one_parameters_mark_hides_no_rows_of_another(home, erp, load):
    home.put("part.sql", "select * from part where region = {region}")
    follow(home, erp, others="id integer, region text", path="part.sql", load=load)
    home.seeds(columns=[{"table": "dw.part", "column": "id", "key": "business" if load == "merge" else ""}])
    erp.run("insert into part values (1, 'north', 9), (2, 'south', 1)")
    assert home.run(params={"region": "north"}).ok
    (south,) = home.run(params={"region": "south"}).tables
    if load == "merge":
        assert ids(home) == [1, 2]
    else:
        assert "--param region=north" in south.hold.reason
