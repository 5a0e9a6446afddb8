"""What only SQL Server needs, and the tests whose own SQL must be T-SQL."""

from datetime import date, datetime, time
from decimal import Decimal

import polars as pl
import pytest
import sqlalchemy as sa

from metaflow_dagster.errors import Held, Unavailable, UsageError
from metaflow_dagster.frames.dtypes import dtype_of
from metaflow_dagster.metadata.column_types import BIGINT, BOOLEAN, DOUBLE, INT, TEXT, TIME, TIMESTAMP, UUID, ColumnType
from metaflow_dagster.warehouse import schema_changes as changes
from metaflow_dagster.warehouse.base import StoredColumn
from metaflow_dagster.warehouse.errors import DuplicateKey, FailedOnValue

MANY = pl.select(id=pl.int_range(3000))
STAGED = "select count(*) from sys.tables where schema_id = schema_id('_mfd_staging')"


def test_an_adopted_table_with_an_identity_odd_types_and_a_default(mssql):
    mssql.sql("""create schema dw;
        create table dw.t (id int identity primary key, code char(4), name varchar(9), seen datetimeoffset(6),
                           day datetime, cost money, size tinyint, n numeric(5, 2) not null default 1.5);
        insert into dw.t (code, name, seen) values ('a', 'x', '2026-07-01 14:00 +02:00')""")
    warehouse, short, price = mssql.open(), ColumnType("text", 4), ColumnType("decimal", precision=5, scale=2)
    assert warehouse.describe("dw.t") == (
        StoredColumn("id", INT),
        StoredColumn("code", short, exact=False),
        StoredColumn("name", ColumnType("text", 9), exact=False),
        StoredColumn("seen", TIMESTAMP),
        StoredColumn("day", TIMESTAMP, exact=False),
        StoredColumn("cost", ColumnType("decimal", precision=19, scale=4), exact=False),
        StoredColumn("size", INT, exact=False),
        StoredColumn("n", price),
    )
    warehouse.alter(changes.WidenColumn("dw.t", "code", short))
    warehouse.insert("dw.t", pl.DataFrame({"id": [-1], "code": "東"}))
    found = warehouse.read(
        "dw.t", {"id": INT, "seen": TIMESTAMP, "n": price}, keys=pl.DataFrame({"code": ["a", "東"]})
    ).sort("id")
    assert found.rows() == [(-1, None, Decimal("1.5")), (1, datetime(2026, 7, 1, 12), Decimal("1.5"))]


def test_a_column_widened_to_text_is_spelt_as_a_load_would_spell_it(mssql):
    values = {
        BOOLEAN: (True, "true"),
        DOUBLE: (0.1 + 0.2, "0.30000000000000004"),
        TIME: (time(1, 2, 3, 400), "01:02:03.0004"),
        TIMESTAMP: (datetime(2026, 3, 1), "2026-03-01 00:00:00"),
        UUID: ("aaaaaaaa-0000-4000-8000-00000000000a",) * 2,
    }
    warehouse = mssql.open()
    warehouse.alter(changes.CreateTable("dw.t", {kind.kind: kind for kind in values}))
    warehouse.insert("dw.t", pl.DataFrame([pl.Series(k.kind, [v, None], dtype_of(k)) for k, (v, _) in values.items()]))
    for kind in values:
        warehouse.alter(changes.WidenColumn("dw.t", kind.kind, TEXT))
    assert set(mssql.sql("select * from dw.t")) == {tuple(text for _, text in values.values()), (None,) * len(values)}


@pytest.mark.parametrize(
    "values", [pl.Series([float("nan")]), pl.Series([5e-324]), pl.Series([10**7]).cast(pl.Date), pl.Series(["a\0"])]
)
def test_a_value_that_the_server_lacks_is_refused(values):
    from metaflow_dagster.warehouse.mssql.copy_in import refuse_unstorable

    with pytest.raises(Held, match=r"'size'.*cannot be stored in SQL Server"):
        refuse_unstorable(values.to_frame("size"))
    refuse_unstorable(pl.DataFrame({"a": [0.0, None], "b": date.max, "c": ""}))


def test_text_that_is_too_long_fails_and_loads_once_the_column_is_widened(mssql):
    warehouse, rows = mssql.open(), pl.DataFrame({"id": [1], "code": "secret"})
    warehouse.alter(changes.CreateTable("dw.t", {"id": INT, "code": ColumnType("text", 3)}))
    warehouse.alter(changes.CreateIndex("dw.t", ("code",)))
    warehouse.insert("dw.t", rows.drop("code"))
    for write in (lambda: warehouse.insert("dw.t", rows), lambda: warehouse.update("dw.t", rows, ["id"])):
        with pytest.raises(Unavailable) as failure:
            write()
        assert "sec" not in str(failure.value)
    warehouse.alter(changes.WidenColumn("dw.t", "code", TEXT))
    assert warehouse.update("dw.t", rows, ["id"]) == 1
    assert warehouse.describe("dw.t")[1] == StoredColumn("code", TEXT)


def test_a_numeric_key_is_unique_where_the_rows_allow_and_survives_widening(mssql):
    warehouse, one = mssql.open(), pl.DataFrame({"id": [1]})
    for table, rows in (("dw.t", one), ("dw.repeats", pl.concat([one, one]))):
        warehouse.alter(changes.CreateTable(table, {"id": INT}))
        warehouse.insert(table, rows)
        warehouse.alter(changes.SetPrimaryKey(table, ("id",)))
    warehouse.insert("dw.repeats", one)
    warehouse.alter(changes.WidenColumn("dw.t", "id", BIGINT))
    with pytest.raises(DuplicateKey):
        warehouse.insert("dw.t", one)
    warehouse.alter(changes.SetPrimaryKey("dw.t", ()))
    warehouse.insert("dw.t", one)
    assert warehouse.count("dw.t") == 2


def test_views_and_comments_follow_a_table_through_its_changes(mssql):
    warehouse = mssql.open()
    warehouse.alter(changes.CreateTable("dw.t", {"old": INT, "id": INT, "live": BOOLEAN}))
    warehouse.insert("dw.t", pl.DataFrame({"id": [1, 2], "live": [True, False]}))
    warehouse.alter(changes.CreateIndex("dw.t", ("old",)))
    warehouse.alter(changes.CreateView("dw.t_current", "dw.t", {"live": True}))
    warehouse.alter(changes.DefineView("mart.v", "select id from dw.t_current;"))
    for column, text in [(None, "Draft"), (None, "It's all"), ("id", "100% é")]:
        warehouse.alter(changes.Comment("dw.t", column, text))
    warehouse.alter(changes.DropColumn("dw.t", "old"))
    warehouse.alter(changes.WidenColumn("dw.t", "id", TEXT))
    assert pl.concat(warehouse.query("select * from mart.v")).rows() == [("1",)]
    warehouse.alter(changes.RenameTable("dw.t", "dw.u"))
    assert list(warehouse.views()) == ["dw.u_current"]
    assert mssql.sql("select * from dw.u_current") == [("1", True)]
    comments = "select cast(value as nvarchar(99)) from sys.extended_properties where major_id = object_id('dw.u')"
    assert mssql.sql(comments + " order by minor_id") == [("It's all",), ("100% é",)]


@pytest.mark.parametrize("commit", [True, False])
def test_staging_tables_go_with_their_transaction_and_so_do_those_of_a_killed_load(mssql, commit):
    mssql.sql("create schema _mfd_staging; create table _mfd_staging.t7_1 (c0 int)")
    warehouse, other = mssql.open(), mssql.open()
    for each, table in ((warehouse, "dw.t"), (other, "dw.u")):
        each.alter(changes.CreateTable(table, {"id": BIGINT}))
    with warehouse.transaction(commit):
        warehouse.insert("dw.t", MANY.head(2500))
        other.insert("dw.u", MANY)
        warehouse.insert("dw.t", MANY.tail(2500))
    assert (warehouse.count("dw.t"), warehouse.tables()) == (5000 * commit, ["dw.t", "dw.u"])
    assert mssql.sql(STAGED) == [(0,)]


def test_a_table_is_locked_until_its_holder_leaves(mssql):
    holder, other = mssql.open(), mssql.open(timeout=0.2)
    with holder.locked(["dw.t"], print):
        with other.locked(["dw.u"], print), pytest.raises(Unavailable, match=r"dw\.T"), other.locked(["dw.T"], print):
            pass
        with holder.locked(["dw.t"], print):
            pass
        with pytest.raises(Unavailable), other.locked(["dw.t"], print):
            pass
    with other.locked(["dw.t"], mssql.messages.append):
        assert mssql.messages == []


def test_a_query_gives_exact_types_and_cannot_hide_a_statement(mssql):
    warehouse, guid = mssql.open(), "aaaaaaaa-0000-4000-8000-00000000000a"
    [frame] = warehouse.query(f"select cast('{guid}' as uniqueidentifier) as [drop], cast(7 as tinyint), 'set' as a")
    assert (frame.row(0), frame.dtypes[1]) == ((guid, 7, "set"), pl.Int32)
    nested = "select * from (with a as (select 1 as b) select b from a) as result"
    assert pl.concat(warehouse.query(nested)).item() == 1
    with pytest.raises(UsageError, match="several"):
        list(warehouse.query("select 1 select 2"))
    with pytest.raises(FailedOnValue):
        list(warehouse.query("select cast('x' as int)"))


def test_a_refused_login_shows_no_password(mssql):
    with pytest.raises(Unavailable, match=r"\*\*\*") as failure:
        mssql.open(url=sa.make_url(mssql.url).set(database="none").render_as_string(hide_password=False))
    assert sa.make_url(mssql.url).password not in str(failure.value)
