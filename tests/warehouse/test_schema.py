"""Schema changes and adopted tables, on every back end."""

from datetime import date, datetime
from decimal import Decimal

import polars as pl
import pytest

from metaflow_dagster.errors import Unavailable
from metaflow_dagster.metadata.column_types import BIGINT, BOOLEAN, DATE, DOUBLE, INT, TEXT, TIMESTAMP, ColumnType
from metaflow_dagster.warehouse.base import Condition, StoredColumn
from metaflow_dagster.warehouse.schema_changes import (
    AddColumn,
    Comment,
    CreateIndex,
    CreateTable,
    CreateView,
    DropColumn,
    DropTable,
    DropView,
    RenameColumn,
    RenameTable,
    WidenColumn,
)


def rows(warehouse, sql):
    return pl.concat(warehouse.query(sql)).rows()


def test_a_table_is_found_whatever_its_case(warehouse):
    warehouse.alter(CreateTable("Dw.DimÄ", {"Id": INT}))
    warehouse.alter(CreateTable("DW.other", {"Id": INT}))
    warehouse.insert("dw.dimä", pl.DataFrame({"Id": [1]}))
    assert warehouse.describe("DW.DIMÄ") == (StoredColumn("Id", INT),)
    assert rows(warehouse, 'select "Id" from "Dw"."DimÄ"') == [(1,)]
    assert rows(warehouse, 'select count(*) from "Dw".other') == [(0,)]
    warehouse.alter(DropTable("dw.OTHER"))
    assert warehouse.tables() == ["Dw.DimÄ"]


@pytest.mark.parametrize("size", [3, 200_000])
def test_one_transaction_alters_and_writes_many_times_over(site, size):
    warehouse = site.open()
    warehouse.alter(CreateTable("dw.t", {"id": INT, "v0": INT}))
    warehouse.alter(CreateIndex("dw.t", ("id",)))
    warehouse.insert("dw.t", pl.select(id=pl.int_range(size), v0=0))
    with warehouse.transaction():
        for step in range(1, 4):
            warehouse.alter(AddColumn("dw.t", f"v{step}", INT, 7))
            warehouse.insert("dw.t", pl.DataFrame({"id": [-step], f"v{step}": [step]}))
            assert warehouse.update("dw.t", pl.DataFrame({"id": [0, -step], "v0": [step] * 2}), ["id"]) == 2
            warehouse.alter(WidenColumn("dw.t", f"v{step}", BIGINT))
            assert warehouse.delete("dw.t", [Condition("id", "=", step)]) == (step < size)
            warehouse.alter(RenameColumn("dw.t", f"v{step}", f"w{step}"))
        warehouse.alter(WidenColumn("dw.t", "v0", BIGINT))
    assert site.sql("select * from dw.t where id < 4 order by id") == [
        (-3, 3, None, None, 3),
        (-2, 2, None, 2, 7),
        (-1, 1, 1, 7, 7),
        (0, 3, 7, 7, 7),
    ]


def test_a_table_is_dropped_and_made_again_in_one_transaction(site):
    warehouse = site.open()
    warehouse.alter(CreateTable("dw.t", {"id": INT}))
    with warehouse.transaction():
        warehouse.insert("dw.t", pl.DataFrame({"id": [1]}))
        warehouse.alter(CreateIndex("dw.t", ("id",)))
        warehouse.alter(DropTable("dw.t"))
        assert warehouse.describe("dw.t") is None
        warehouse.alter(CreateTable("dw.t", {"code": TEXT}))
        warehouse.insert("dw.t", pl.DataFrame({"code": ["a"]}))
    assert site.sql("select * from dw.t") == [("a",)]


def test_a_view_follows_its_table(site):
    warehouse = site.open()
    warehouse.alter(CreateTable("warehouse.t", {"id": INT, "day": DATE, "gone": BOOLEAN}))
    warehouse.insert("warehouse.t", pl.DataFrame({"id": [1, 2], "day": date(2026, 3, 1), "gone": [False, True]}))
    warehouse.alter(CreateView("warehouse.t_current", "warehouse.t", {"gone": False}))
    with warehouse.transaction():
        warehouse.alter(AddColumn("warehouse.t", "note", TEXT, "it's 5%"))
        warehouse.alter(WidenColumn("warehouse.t", "day", TIMESTAMP))
        warehouse.alter(WidenColumn("warehouse.t", "id", TEXT))
        warehouse.alter(RenameColumn("warehouse.t", "id", "code"))
        warehouse.alter(RenameColumn("warehouse.t", "gone", "deleted"))
    assert rows(warehouse, "select code, note from warehouse.t_current") == [("1", "it's 5%")]
    schema = "warehouse.warehouse" if site.is_duckdb else "warehouse"
    assert site.sql(f"select * from {schema}.t_current") == [("1", datetime(2026, 3, 1), False, "it's 5%")]
    warehouse = site.open()
    for view in ["warehouse.t_current", "warehouse.t_current", "none.v"]:
        warehouse.alter(DropView(view))
    assert site.sql("select count(*) from information_schema.views where table_name = 't_current'") == [(0,)]


@pytest.mark.parametrize("new_name", ["dw.u", "dw.T", "mart.u", "fresh.t"])
def test_a_table_is_renamed_with_its_rows_view_comments_indexes_and_grants(ansi_site, new_name):
    ansi_site.sql("""create schema dw; create schema mart;
        create table dw.t (id integer primary key, "a (b)" integer default 7, live boolean);
        create unique index by_size on dw.t ("a (b)"); comment on column dw.t.id is 'The key';
        create table mart.t (id integer primary key); insert into dw.t values (1, 1, true)""")
    ansi_site.open().alter(CreateView("dw.t_current", "dw.t", {"live": True}))
    ansi_site.sql("select 1" if ansi_site.is_duckdb else "grant select on dw.t, dw.t_current to public")
    warehouse, (schema, name) = ansi_site.open(), new_name.split(".")
    table, view = f'{schema}."{name}"', f'{schema}."{name}_current"'
    for commit in (False, True):
        assert warehouse.tables() == ["dw.t", "mart.t"]
        with warehouse.transaction(commit):
            warehouse.insert("dw.t", pl.DataFrame({"id": [2], "a (b)": 2, "live": False}))
            warehouse.alter(RenameTable("dw.t", new_name))
            warehouse.insert(new_name, pl.DataFrame({"id": [3], "live": True}))
    assert warehouse.tables() == sorted([new_name, "mart.t"])
    assert warehouse.count(new_name) == 3
    with pytest.raises(Unavailable, match="constraint"):
        warehouse.insert(new_name, pl.DataFrame({"id": [4]}))
    assert ansi_site.sql(f"select * from {view} order by id") == [(1, 1, True), (3, 7, True)]
    if ansi_site.is_duckdb:
        assert ansi_site.sql("select table_name from duckdb_columns() where comment = 'The key'") == [(name,)]
    else:
        for relation in (table, view):
            assert ansi_site.sql(f"select has_table_privilege('public', '{relation}', 'select')") == [(True,)]


def test_a_table_is_not_renamed_over_another(warehouse):
    for table in ("dw.t", "dw.u", "mart.u"):
        warehouse.alter(CreateTable(table, {"id": INT}))
    for taken in ("dw.u", "mart.u"):
        with pytest.raises(Unavailable, match="already exists"):
            warehouse.alter(RenameTable("dw.t", taken))
    assert warehouse.tables() == ["dw.t", "dw.u", "mart.u"]


def test_a_column_is_dropped_under_its_view_and_index(ansi_site):
    ansi_site.sql("""create schema dw; create table dw.t (bold integer, old integer, live boolean);
        create index by_bold on dw.t (bold)""")
    warehouse = ansi_site.open()
    warehouse.alter(CreateView("dw.t_current", "dw.t", {"live": True}))
    with warehouse.transaction():
        warehouse.insert("dw.t", pl.DataFrame({"old": [1], "bold": 2, "live": True}))
        warehouse.alter(DropColumn("dw.t", "old"))
        warehouse.insert("dw.t", pl.DataFrame({"bold": [3], "live": True}))
    assert [column.name for column in warehouse.describe("dw.t")] == ["bold", "live"]
    assert ansi_site.sql("select * from dw.t_current order by bold") == [(2, True), (3, True)]
    indexes = (
        "index_name from duckdb_indexes()" if ansi_site.is_duckdb else "indexname from pg_indexes where tablename = 't'"
    )
    assert ansi_site.sql(f"select {indexes}") == [("by_bold",)]


def test_comments_are_stored(ansi_site):
    warehouse = ansi_site.open()
    warehouse.alter(CreateTable("dw.t", {"id": INT}))
    warehouse.alter(Comment("dw.t", None, "It's all"))
    warehouse.alter(Comment("dw.t", "id", "100% \\n"))
    duck = "select t.comment, c.comment from duckdb_tables() t join duckdb_columns() c using (table_oid)"
    postgres = "select obj_description('dw.t'::regclass), col_description('dw.t'::regclass, 1)"
    assert ansi_site.sql(duck if ansi_site.is_duckdb else postgres) == [("It's all", "100% \\n")]


@pytest.mark.parametrize("size", [1, 1000])
def test_an_adopted_table_with_odd_types_and_defaults(ansi_site, size):
    ansi_site.sql("""create schema dw; create type mood as enum ('glad', 'sad');
        create table dw.t (id smallint primary key, r real, seen timestamptz, s timestamp(0), m mood, tags integer[],
                           n numeric(5, 2) not null default 1.5)""")
    warehouse = ansi_site.open()
    assert warehouse.describe("dw.t") == (
        StoredColumn("id", INT, exact=False),
        StoredColumn("r", DOUBLE, exact=False),
        StoredColumn("seen", TIMESTAMP),
        StoredColumn("s", TIMESTAMP, exact=False),
        StoredColumn("m", TEXT, exact=False),
        StoredColumn("tags", None),
        StoredColumn("n", ColumnType("decimal", precision=5, scale=2)),
    )
    noon = datetime(2026, 7, 1, 12)
    frame = pl.select(id=pl.int_range(size, dtype=pl.Int32), r=0.5, seen=noon, m=pl.lit("glad"))
    warehouse.insert("dw.t", frame)
    assert warehouse.update("dw.t", frame.with_columns(m=pl.lit("sad")), ["id"]) == size
    columns = {"r": DOUBLE, "seen": TIMESTAMP, "m": TEXT, "n": ColumnType("decimal", precision=5, scale=2)}
    found = warehouse.read("dw.t", columns, keys=pl.DataFrame({"m": ["sad", "other"], "seen": noon}))
    assert found.rows() == [(0.5, noon, "sad", Decimal("1.5"))] * size
    assert warehouse.maximum("dw.t", "seen") == noon
    with pytest.raises(Unavailable):
        warehouse.insert("dw.t", frame.with_columns(pl.col("id") + 70_000))


def test_an_adopted_star_with_keys_and_indexes_can_be_altered_and_updated(ansi_site):
    ansi_site.sql("""create schema dw;
        create table dw.parent (id integer primary key, code text not null unique, size integer);
        create table dw.child (id integer primary key, parent integer references dw.parent (id), size integer,
                               weight integer);
        create index by_size on dw.child (size); create index by_parent_size on dw.parent (size);
        insert into dw.parent values (1, 'a', 1), (2, 'b', 1); insert into dw.child values (1, 1, 1, 1)""")
    warehouse = ansi_site.open()
    with warehouse.transaction():
        for table in ["dw.parent", "dw.child"]:
            warehouse.alter(AddColumn(table, "gone", BOOLEAN, False))
        assert warehouse.update("dw.parent", pl.DataFrame({"id": [1], "code": "a", "gone": True}), ["id"]) == 1
        assert warehouse.update("dw.child", pl.DataFrame({"id": [1], "parent": 2, "size": 3}), ["id"]) == 1
    with warehouse.transaction():
        warehouse.alter(WidenColumn("dw.child", "weight", BIGINT))
        warehouse.alter(RenameColumn("dw.child", "gone", "deleted"))
    with pytest.raises(Unavailable, match=r"(?i)foreign key"):
        warehouse.insert("dw.child", pl.DataFrame({"id": [2], "parent": 9}))
    assert ansi_site.sql("select * from dw.parent order by id") == [(1, "a", 1, True), (2, "b", 1, False)]
    assert ansi_site.sql("select id, parent, size, deleted from dw.child") == [(1, 2, 3, False)]
    indexes = "duckdb_indexes() where index_name" if ansi_site.is_duckdb else "pg_indexes where indexname"
    assert ansi_site.sql(f"select count(*) from {indexes} like 'by%size'") == [(2,)]


@pytest.mark.parametrize("table", ["dw.parent", "dw.child"])
def test_a_broken_constraint_shows_no_value(site, table):
    site.sql("""create schema dw; create table dw.parent (email varchar(40) primary key);
        create table dw.child (email varchar(40) references dw.parent); insert into dw.parent values ('secret1')""")
    with pytest.raises(Unavailable, match="constraint") as failure:
        site.open().insert(table, pl.DataFrame({"email": ["secret1", 'secret"\nsecret']}))
    assert "secret" not in str(failure.value)
