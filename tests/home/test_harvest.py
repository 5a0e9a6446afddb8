import sqlite3
from contextlib import closing

import pytest

from metaflow_dagster.errors import UsageError
from metaflow_dagster.home.harvest import expand_wildcards, harvest
from metaflow_dagster.home.history import history
from metaflow_dagster.metadata.seeds import read_seeds


def put(home, name, text):
    (home / name).parent.mkdir(parents=True, exist_ok=True)
    (home / name).write_text(text)


def erp(home, script):
    with closing(sqlite3.connect(home / "erp.sqlite")) as source:
        source.executescript(script)


@pytest.fixture
def home(tmp_path):
    put(tmp_path, "metadata_seeds/settings.toml", '[connections.erp]\nurl = "sqlite:///erp.sqlite"\n')
    put(tmp_path, "metadata_seeds/datasets.csv", "dataset,path,connection\nerp,main.{table},erp\nraw,in/{table}/*.csv")
    put(tmp_path, "metadata_seeds/tables.csv", "table,source,load\nerp.*,erp,merge\nraw.*,raw,consolidate\n")
    put(tmp_path, "in/banks/1.csv", "iban,name\nX1,First\n")
    erp(tmp_path, 'create table "order-lines" (id integer primary key); create table order_lines (no int primary key)')
    return tmp_path


def tables(home, fresh):
    return set(expand_wildcards(read_seeds(home), fresh)[0].tables)


ALL = {"erp.order-lines", "erp.order_lines", "raw.banks"}


def test_only_a_fresh_expansion_opens_the_sources_and_the_others_remember_it(home):
    assert tables(home, fresh=False) == set()
    assert tables(home, fresh=True) == ALL
    erp(home, "create table later (id integer primary key)")
    catalog, _ = expand_wildcards(read_seeds(home), fresh=False)
    assert set(catalog.tables) == ALL
    assert [column.name for column in catalog.table("erp.order_lines").business_key] == ["no"]


def test_a_table_that_vanishes_stays_in_the_catalog(home):
    tables(home, fresh=True)
    erp(home, "drop table order_lines; create table later (id integer primary key)")
    assert tables(home, fresh=True) == tables(home, fresh=False) == ALL | {"erp.later"}


def test_a_source_that_is_down_keeps_its_tables_and_stops_no_other(home):
    harvest(read_seeds(home), ())
    (home / "erp.sqlite").write_text("this is not a database, though it is long enough to be one")
    put(home, "in/assets/1.csv", "id\n1\n")
    catalog, failures = expand_wildcards(read_seeds(home), fresh=True)
    assert set(catalog.tables) == ALL | {"raw.assets"}
    assert list(failures) == ["erp.*"]
    harvested = harvest(read_seeds(home), ())
    assert {each.connection: (each.sources, bool(each.failures)) for each in harvested.connections} == {
        "erp": (0, True),
        "home": (2, False),
    }
    assert not harvested.ok
    assert all(event.columns for event in history(read_seeds(home), ()))


def test_an_inactive_connection_is_not_opened(home):
    put(home, "metadata_seeds/settings.toml", '[connections.erp]\nurl = "sqlite:///gone.sqlite"\nactive = false\n')
    harvested = harvest(read_seeds(home), ())
    assert harvested.ok
    assert [each.connection for each in harvested.connections] == ["home"]


def test_history_shows_what_changed_between_harvests(home):
    changed = [sum(each.changed for each in harvest(read_seeds(home), ()).connections) for _ in range(2)]
    assert changed == [3, 0]
    erp(home, "alter table order_lines add column qty int")
    harvest(read_seeds(home), ())
    events = history(read_seeds(home), (), "erp.order_lines")
    assert [list(map(str, event.drift)) for event in events] == [[], ["column 'qty' was added"]]
    assert history(read_seeds(home), (), "erp:main.order_lines") == events
    with pytest.raises(UsageError, match="Did you mean"):
        history(read_seeds(home), (), "erp.order_line")
