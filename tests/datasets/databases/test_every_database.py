"""One behaviour for SQLite, DuckDB, PostgreSQL, MariaDB and SQL Server."""

from concurrent.futures import ThreadPoolExecutor
from datetime import date, datetime
from decimal import Decimal

import polars as pl
import pytest

from metaflow_dagster.datasets.databases import Databases, ForeignKey
from metaflow_dagster.datasets.databases.alchemy.mysql import MySql
from metaflow_dagster.datasets.databases.alchemy.sqlite import Sqlite
from metaflow_dagster.datasets.databases.base import TableName
from metaflow_dagster.errors import Held, Unavailable
from metaflow_dagster.metadata.wildcards import FoundTable

PARTS = """create table part (id integer primary key, code varchar(40), price decimal(10,2));
    insert into part values (1, 'a', 1.5), (2, '', 2), (3, null, null), (4, ' 50% o''k: ', 0.07)"""
STAR = """create table t_kind (b integer, a integer, primary key (a, b));
    create table "t_Order.Lines" (id integer primary key, x integer, y integer,
        foreign key (x, y) references t_kind (a, b));
    create view t_view as select a from t_kind; create table other (n integer)"""


def test_a_table_comes_with_its_key_and_the_same_rows_each_time(erp):
    erp.run(PARTS)
    with Databases() as databases, databases.read(erp.dataset(f"{erp.schema}.{{table}}"), {"table": "PART"}) as reading:
        if erp.kind != "duckdb":  # whose file is held
            erp.run("delete from part")
        assert (reading.primary_key, str(reading.columns[2].type)) == (("id",), "decimal(10,2)")
        assert reading.locate([1]) == [f"erp:{erp.schema}.PART, row 2"]
        for _ in range(2):
            assert next(reading.chunks()).rows() == [
                (0, 1, "a", Decimal("1.50")),
                (1, 2, "", Decimal("2.00")),
                (2, 3, None, None),
                (3, 4, " 50% o'k: ", Decimal("0.07")),
            ]


def test_no_rows_still_give_the_columns(erp):
    erp.run(PARTS)
    columns, rows = erp.read("part", where="id < 0")
    assert (columns, rows) == (erp.read("part")[0], [])
    assert [column.name for column in erp.read("select id, price from part where id < 0")[0]] == ["id", "price"]


def test_where_runs_at_the_source_and_stays_apart_from_the_watermark(erp):
    erp.run(PARTS)
    where = "id = 1 or code like '%0% o''k:%' -- the odd one"
    for source in ("part", "with p as (select * from part) select * from p order by id; -- all"):
        assert erp.first_column(source, where=where) == [1, 4]
        assert erp.first_column(source, where=where, since=("ID", 2)) == [4]


@pytest.mark.parametrize("value", ["' or '1'='1", "\\' or 1=1 -- ", "a'; drop table part; --", ":x %s $1 ?", "{id}"])
def test_a_parameter_is_a_value(erp, value):
    erp.run(PARTS)
    assert erp.first_column("select id from part where code = '{code}' or code = {code}", code=value) == []
    assert erp.first_column("select '<{code}>' as a -- {unknown}", code=value) == [f"<{value}>"]


def test_parameters_as_numbers_names_and_braces(erp):
    erp.run(PARTS + '; create view "a ""%b:c`" as select * from part')
    query = "select id, '{{n}}' as b from {table} where id * 2 > {n} and price < {most} order by id "
    query += "offset 0 rows fetch next {n} rows only" if erp.kind == "mssql" else "limit {n}"
    assert erp.read(query, table='a "%b:c`', n="2", most="2.5")[1] == [(2, "{n}"), (4, "{n}")]
    with pytest.raises(Held, match=r"feed\.sql.*\{n\}"):
        erp.read(query, table="part", most="1")


def test_odd_names_stay_names(erp):
    erp.run('create table "a.b ""%c:d" ("x ""%y:z" integer, "select" integer, "^.*$" integer)')
    erp.run('insert into "a.b ""%c:d" values (1, 2, 3), (0, 0, 0)')
    columns, rows = erp.read(f"{erp.schema}.{{table}}", since=('x "%y:z', 1), table='a.b "%c:d')
    assert ([column.name for column in columns], rows) == (['x "%y:z', "select", "^.*$"], [(1, 2, 3)])


def test_a_name_that_repeats_in_a_query_keeps_both_columns(erp):
    columns, rows = erp.read("select 1 as a, 2 as a")
    assert ([column.name for column in columns], rows) == (["a", "a"], [(1, 2)])


@pytest.mark.parametrize(
    ("type_name", "before", "tie"),
    [
        ("bigint", "9007199254740992", "9007199254740993"),
        ("decimal(10,2)", "0.06", "0.07"),
        ("float4", "0.6", "0.7"),
        ("double precision", "0.1", "0.30000000000000004"),
        ("date", "'2026-02-28'", "'2026-03-01'"),
        ("timestamp(6)", "'2026-03-01 10:00:00.000001'", "'2026-03-01T10:00:00.000002'"),
        ("varchar(5)", "'a'", "'b''c'"),
    ],
)
def test_a_watermark_keeps_ties_and_nulls(erp, type_name, before, tie):
    if erp.kind == "mssql":
        type_name = {"float4": "real", "timestamp(6)": "datetime2(6)"}.get(type_name, type_name)
    erp.run(f"create table t (n integer, mark {type_name} null)")
    erp.run(f"insert into t values (1, {before}), (2, {tie}), (3, null)")
    for source in ("t", "select * from t"):
        assert erp.first_column(source, since=("mark", erp.read(source)[1][1][1])) == [2, 3]


@pytest.mark.parametrize("erp", ["mariadb"], indirect=True)
@pytest.mark.parametrize("type_name", ["date", "datetime", "timestamp"])
def test_a_watermark_does_not_hide_a_zero_date(erp, type_name):
    erp.run(f"create table t (n integer, d {type_name}); insert into t values (1, '0000-00-00'), (2, '2026-01-01')")
    for source in ("t", "select * from t"):
        assert erp.first_column(source, since=("d", date(2026, 3, 1))) == [1]


def test_a_lookback_may_be_finer_than_its_column(erp):
    erp.run("create table t (n integer, d date); insert into t values (1, '2026-03-01'), (2, '2026-03-02')")
    assert erp.first_column("t", since=("n", Decimal("1.5"))) == [2]
    assert erp.first_column("t", since=("d", datetime(2026, 3, 1, 22))) == [2]
    assert erp.first_column("t", since=("d", date(2026, 3, 1))) == [1, 2]


def test_a_first_read_already_checks_its_watermark(erp):
    erp.run(PARTS)
    query = ";with p as (select * from part) select * from p order by id; -- all"
    assert erp.read(query, since=("id", None)) == erp.read(query)
    with pytest.raises(Held, match="Did you mean 'price'"):
        erp.read(query, since=("prize", None))


def test_a_text_watermark_that_counts_goes_on_past_nine(erp):
    erp.run("create table t (mark varchar(9)); insert into t values ('A8'), ('A9'), ('A10'), ('-')")
    assert sorted(erp.first_column("t", since=("mark", "A9"))) == ["A10", "A9"]
    assert set(erp.first_column("t", since=("mark", "A9"), null_values=("-",))) == {"A10", "A9", None}


def test_some_columns_are_read_with_the_same_filters(erp):
    erp.run(PARTS)
    for source in ("part", "select * from part where id <> {n} order by id"):
        columns, rows = erp.read(source, "price > {n}", ("id", 2), columns=["CODE", "id"], n="1")
        assert (columns, rows) == (erp.read(source, n="1")[0][1::-1], [("", 2)])
        with pytest.raises(Held, match="Did you mean 'code'"):
            erp.read(source, columns=["cod"], n="1")


def test_null_values_are_texts(erp):
    erp.run(PARTS + "; insert into part values (5, 'n/a', 2), (6, 'N/A', 2), (7, '1', 2)")
    for source in ("part", "select * from part"):
        rows = erp.read(source, "id in (1, 5, 6, 7)", null_values=("n/a", "1", "2.00"))[1]
        assert rows == [(1, "a", Decimal("1.5")), (5, None, 2), (6, "N/A", 2), (7, None, 2)]


@pytest.mark.parametrize("erp", ["sqlite", "duckdb", "postgres", "mariadb"], indirect=True)
def test_null_values_may_name_what_does_not_fit_a_type(erp):
    odd = {"sqlite": "unknown", "mariadb": "0000-00-00"}.get(erp.kind, "infinity")
    erp.run(f"create table t (d date); insert into t values ('2026-03-01'), ('{odd}')")
    assert erp.first_column("t", null_values=(odd,)) == [date(2026, 3, 1), None]


@pytest.mark.parametrize("erp", ["duckdb", "postgres", "mariadb"], indirect=True)
def test_a_parameter_may_fill_a_date_literal(erp):
    assert erp.first_column("select date '{day}' as d", day="2026-03-01") == [date(2026, 3, 1)]


@pytest.mark.parametrize("erp", ["mariadb"], indirect=True)
def test_a_query_keeps_all_the_digits_of_a_float(erp):
    erp.run("create table t (f float); insert into t values (1234.567)")
    assert erp.first_column("select f from t") == erp.first_column("t") == [1234.567]
    with pytest.raises(Held, match=r"'f' exactly.*its own name"):
        erp.read("select f, f from t")


@pytest.mark.parametrize("erp", ["mariadb"], indirect=True)
def test_a_synonym_is_read_by_the_types_of_its_result(erp, monkeypatch):
    """MariaDB has no synonyms, so a name that it does not list is made to stand for a table."""
    erp.run(PARTS)
    monkeypatch.setattr(MySql, "synonym", lambda *_: TableName("", "part"))
    assert erp.read("alias", "id < 4", ("id", 2))[1] == [(2, "", 2), (3, None, None)]


@pytest.mark.parametrize("erp", ["sqlite"], indirect=True)
def test_a_flavour_that_fetches_from_the_drivers_cursor_gets_every_row(erp, monkeypatch):
    """As SQL Server's does, for Arrow."""
    erp.run(PARTS)
    monkeypatch.setattr(Sqlite, "batches", lambda _, result, __: [[pl.Series([n for (n,) in result.cursor])]])
    assert erp.first_column("part", columns=["id"]) == erp.first_column("select id from part") == [1, 2, 3, 4]


def test_a_wildcard_finds_tables_and_views_with_their_keys(erp):
    erp.run(STAR)
    with Databases() as databases:
        found = databases.tables(erp.dataset(f"{erp.schema}.t_{{table}}"), {"schema": "staging"})
    assert found == [FoundTable("Order.Lines", ("id",)), FoundTable("kind", ("a", "b")), FoundTable("view")]


def test_describing_gives_columns_keys_and_references(erp):
    erp.run(STAR)
    with Databases() as databases:
        other, lines, kind, view = databases.describe(erp.connection)
    assert (other.schema, other.name, other.primary_key, other.is_view) == (erp.schema, "other", (), False)
    assert lines.foreign_keys == (ForeignKey(("x", "y"), erp.schema, "t_kind", ("a", "b")),)
    assert (kind.columns, kind.primary_key, view.is_view) == (erp.read("t_kind")[0], ("a", "b"), True)


def test_a_failure_names_its_cause_and_spares_other_tables(erp):
    erp.run(PARTS)
    with Databases() as databases:
        for source, where, says in [
            ("parts", None, "mean 'part'"),
            ("part", "colour = 1", "colour"),
            ("x.y", "", "'x'"),
        ]:
            with pytest.raises(Unavailable, match=f"'erp'.*{says}"):
                databases.read(erp.dataset(source), {}, where)
        with pytest.raises(Held, match="Did you mean 'price'"):
            databases.read(erp.dataset("part"), {}, None, ("prize", 1))
        with pytest.raises(Held, match="more than one statement"):
            databases.read(erp.dataset("select 1; delete from part"), {})
        with databases.read(erp.dataset("part"), {}) as reading:
            assert next(reading.chunks()).height == 4


def test_threads_share_a_database(erp):
    erp.run(";".join(f"create table t{n} (n integer); insert into t{n} values ({n})" for n in range(16)))

    def read(number):
        with databases.read(erp.dataset(f"t{number}"), {}) as reading:
            return next(reading.chunks())["s0"].item()

    with Databases() as databases, ThreadPoolExecutor(4) as threads:
        assert list(threads.map(read, range(16))) == list(range(16))
