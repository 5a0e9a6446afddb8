"""Edits of tables whose rows cannot simply be read again: from a database, from a query, or adopted."""

import os
import re
import subprocess
import sys
from datetime import datetime

import pytest

from metaflow_dagster.errors import Refused
from tests.homes import DATED, dimension
from tests.operations.test_formats import RELEASED, code_of
from tests.seed_edits.remedies import follow_remedies
from tests.seed_edits.small_star import FEEDS, TRACKED, star, status
from tests.source_databases import scratch_database

ORDERS = [{"dataset": "orders", "connection": "erp", "path": "orders"}]
READ = {"source": "orders", "load": "append", "watermark": "id"}


@pytest.fixture
def erp(home):
    with scratch_database("sqlite", home.path) as erp:
        home.settings(f'[connections.erp]\nurl = "{erp.url}"')
        erp.run("create table orders (id int); insert into orders values (1), (2)")
        yield erp


def through(staging, **read):
    return [{"table": staging, **read}, {"table": "dw.part", "source": staging, "load": "append"}]


@pytest.mark.parametrize("before", [[{"table": "dw.part", **READ}], through("stage.old", **READ)])
def test_other_staging_does_not_double_what_was_appended_from_a_database(home, erp, before):
    home.seeds(datasets=ORDERS, tables=before)
    home.load()
    home.seeds(tables=through("stage.part", **READ))
    home.run()
    assert follow_remedies(home) == ["mfd rebuild dw.part --lose-history"]
    erp.run("insert into orders values (3)")
    home.load()
    assert home.rows("id") == [(1,), (2,), (3,)]


def test_an_append_can_keep_its_rows_and_go_on_with_another_source(home, erp):
    home.seeds(datasets=ORDERS, tables=[{"table": "dw.part", **READ}])
    home.load()
    erp.run("create table newer (id int); insert into newer values (7)")
    home.seeds(datasets=[{**ORDERS[0], "path": "newer"}], tables=through("stage.part", **READ))
    home.run()
    follow_remedies(home)
    assert home.rows("id") == [(1,), (2,), (7,)]


def test_the_refusal_of_a_reload_names_one_that_keeps_the_rows(home, erp):
    home.seeds(datasets=ORDERS, tables=[{"table": "dw.part", **READ}])
    home.load()
    home.seeds(tables=[{"table": "dw.part", **READ, "where": "id % 2 = 0"}])
    with pytest.raises(Refused) as refusal:
        home.reload("dw.part")
    home.reload("dw.part", datetime.fromisoformat(re.search(r"--from ([^`]+)`", str(refusal.value))[1]))
    erp.run("insert into orders values (3), (4)")
    home.load()
    assert (home.rows("id"), status(home).state) == ([(1,), (2,), (4,)], "loaded")


@pytest.mark.parametrize("path", [DATED, "in/*.csv"])
@pytest.mark.parametrize("load", ["append", "replace"])
def test_dropping_the_former_staging_loads_nothing_twice(home, path, load):
    home.seeds(datasets=[{"dataset": "feed", "path": path}], tables=through("stage.old", source="feed", load=load))
    home.load("in/2026-03-01.csv", "id 1")
    home.load("in/2026-03-02.csv", "id 2")
    home.undo("dw.part")
    home.seeds(tables=through("stage.part", source="feed", load=load))
    home.load()
    home.drop("stage.old")
    home.load("in/2026-03-03.csv", "id 3")
    assert home.rows("id") == [(1,), (3,)]
    home.reload("dw.part")
    assert home.rows("id") == [(1,), (3,)]


@pytest.mark.parametrize(
    "first", ["select * from stage.sale", "select code, s.town from stage.part join stage.sale s using (code)"]
)
def test_an_edited_query_gives_the_present_although_its_former_tables_had_later_dates(home, first):
    home.put("q.sql", first)
    home.seeds(
        datasets=[*FEEDS, {"dataset": "q", "path": "q.sql", "connection": "warehouse"}],
        tables=[
            {"table": "stage.part", "source": "feed", "load": "replace"},
            {"table": "stage.sale", "source": "sales", "load": "replace"},
            {"table": "dw.part", "source": "q"},
        ],
        columns=dimension(town=TRACKED),
    )
    home.deliver("in/2026-03-01.csv", "code,town A,Ayr")
    home.load("sales/2026-03-05.csv", "code,town A,Ely")
    home.put("q.sql", "select * from stage.part")
    follow_remedies(home)
    assert home.rows("town, _is_current") == [("Ayr", True), ("Ely", False)]
    home.load("in/2026-03-02.csv", "code,town A,Rye")
    assert home.rows("town", "dw.part_current") == [("Rye",)]


@pytest.mark.parametrize("load", ["merge", "append"])
def test_a_rebuild_does_not_lose_adopted_rows_unasked(any_home, load):
    home = any_home
    home.execute(
        "create schema dw; create table dw.part (code text, town text); insert into dw.part values ('A', 'Old')"
    )
    home.one_table(dimension(town=TRACKED)[1:] if load == "merge" else [{"table": "dw.part", "column": "*"}], load=load)
    home.load("in/1.csv", "code,town A,Ayr")
    with pytest.raises(Refused, match=r"the rows that no load gave it.*--lose-history"):
        home.rebuild("dw.part")
    assert home.rows("town") == [("Ayr",), ("Old",)]
    home.rebuild("dw.part", lose_history=True)
    home.rebuild("dw.part")
    assert home.rows("town") == [("Ayr",)]


def test_a_rebuild_does_not_lose_a_column_of_the_users_own_unasked(any_home):
    home = any_home
    home.one_table(dimension(town=TRACKED))
    home.load("in/1.csv", "code,town A,Ayr")
    home.execute("alter table dw.part add column notes text[]; update dw.part set notes = array['mine']")
    home.one_table(dimension(town={}))
    assert status(home).remedy == "mfd rebuild dw.part --lose-history"
    assert "the values of 'notes'" in status(home).reason


def test_a_typo_in_renamed_from_does_not_start_the_table_afresh(home):
    star(home, dimension(town={}))
    home.deliver("in/2026-03-01.csv", "code,town A,Ayr")
    home.load("sales/2026-03-01.csv", "id,sold,code 1,2026-03-01,A")
    (home.path / "in/2026-03-01.csv").unlink()
    star(home, dimension("dw.item", town={}), "dw.item", {"renamed_from": "dw.prat"})
    home.deliver("in/2026-03-02.csv", "code,town B,Ely")
    assert "Did you mean 'dw.part'?" in home.run().tables[0].hold.reason
    star(home, dimension("dw.item", town={}), "dw.item", {"renamed_from": "dw.part"})
    home.load()
    assert home.rows("code", "dw.item") == [("A",), ("B",)]


def test_a_table_that_a_wildcard_found_can_be_dropped_once_its_source_has_gone(home, erp):
    erp.run("create table old (id int); insert into old values (1)")
    home.seeds(
        datasets=[{**ORDERS[0], "path": "main.{table}"}],
        tables=[{"table": "stage.*", "source": "orders", "load": "replace"}],
    )
    home.load()
    with pytest.raises(Refused, match="still in the seeds"):
        home.drop("stage.old")
    erp.run("drop table old")
    assert home.drop("stage.old").rows == 1
    assert [table.table for table in home.run().tables] == ["stage.orders"]
    erp.run("create table old (id int); insert into old values (2)")
    home.load()
    assert home.rows("id", "stage.old") == [(2,)]


def test_staging_that_comes_with_the_upgrade_does_not_double_an_append_from_a_database(home, erp, tmp_path_factory):
    home.seeds(datasets=ORDERS, tables=[{"table": "dw.part", **READ}])
    code = code_of(RELEASED[0], tmp_path_factory.mktemp("code"))
    command = [sys.executable, "-m", "metaflow_dagster", "--home", home.path, "run"]
    subprocess.run(command, cwd=code, env={**os.environ, "PYTHONPATH": str(code)}, check=True)
    home.seeds(tables=through("stage.part", **READ))
    home.run()
    assert follow_remedies(home) == ["mfd rebuild dw.part --lose-history"]
    assert home.rows("id") == [(1,), (2,)]


def test_another_source_table_gives_the_present_although_the_former_had_later_dates(home):
    def seeds(source):
        sources = {"dw.new": "feed", "dw.old": "sales", "dw.part": source}
        home.seeds(
            datasets=FEEDS,
            tables=[{"table": table, "source": source} for table, source in sources.items()],
            columns=[row for table in sources for row in dimension(table, town=TRACKED)],
        )

    seeds("dw.old")
    home.deliver("in/2026-03-01.csv", "code,town A,Ayr")
    home.load("sales/2026-03-05.csv", "code,town A,Ely")
    seeds("dw.new")
    follow_remedies(home)
    assert home.rows("town, _is_current") == [("Ayr", False), ("Ayr", True), ("Ely", False)]
    assert home.load() == []
