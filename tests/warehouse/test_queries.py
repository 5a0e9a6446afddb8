"""The queries that users write, on every back end."""

from decimal import Decimal

import polars as pl
import pytest

from metaflow_dagster.errors import Unavailable, UsageError
from metaflow_dagster.metadata.column_types import INT
from metaflow_dagster.warehouse.schema_changes import CreateTable


def result(warehouse, sql):
    return pl.concat(warehouse.query(sql))


def test_ordinary_ways_to_write_a_select(warehouse):
    for sql in [
        "select '5%; :x --'",
        "select '5%; :x --'; -- done\n",
        "with a as (select '5%; :x --' as b) select * from a --",
    ]:
        assert result(warehouse, sql).item() == "5%; :x --"
    assert result(warehouse, "select * from (values (1), (3), (2)) t (a) order by a desc")["a"].to_list() == [3, 2, 1]
    assert result(warehouse, "select 1 as a where 1 = 0").schema == {"a": pl.Int32}


def test_repeated_names_are_made_distinct(warehouse):
    [frame] = warehouse.query('select 1 as a, 2 as a, 3 as a_1, 4 as "*"')
    assert (frame.columns, frame.row(0)) == (["a", "a_2", "a_1", "*"], (1, 2, 3, 4))


def test_huge_numbers_and_odd_types_are_exact(ansi_site):
    huge = "170141183460469231731687303715884105727"
    sql = f"""select sum(a), {huge}, interval '1 day', array[1, 2], null
              from (values (9223372036854775807), (9223372036854775807)) t (a)"""
    total, number, *others = result(ansi_site.open(), sql).row(0)
    assert (total, str(number)) == (Decimal(2**64 - 2), huge)
    assert others == ["1 day", "[1, 2]" if ansi_site.is_duckdb else "{1,2}", None]


@pytest.mark.parametrize("kind", ["time", "time_ns"])
def test_duckdb_gives_times_as_text_if_one_is_the_end_of_the_day(duck, kind):
    sql = f"select a::{kind}, '10:00'::{kind} from (values ('10:00'), ('24:00'), (null)) t (a)"
    with_the_end, without = result(duck.open(), sql)
    assert (with_the_end.to_list(), without.dtype) == (["10:00:00", "24:00:00", None], pl.Time)


@pytest.mark.parametrize("value", ["'24:00'::time", "'infinity'::date", "'NaN'::numeric(5,2)"])
def test_postgres_says_how_to_read_a_value_that_its_type_cannot_hold(postgres, value):
    with pytest.raises(Unavailable, match="cast the column to text"):
        result(postgres.open(), f"select {value}")


def test_a_query_cannot_write(warehouse):
    warehouse.alter(CreateTable("dw.t", {"id": INT}))
    warehouse.insert("dw.t", pl.DataFrame({"id": [1]}))
    hidden = "with gone as (delete from dw.t returning id) select * from gone"
    for sql in ["", "delete from dw.t", "select 1; drop table dw.t", "create table dw.u as select 1", hidden]:
        with pytest.raises(UsageError):
            result(warehouse, sql)
        with pytest.raises(UsageError), warehouse.transaction():
            result(warehouse, sql)
    assert (warehouse.count("dw.t"), warehouse.tables()) == (1, ["dw.t"])


def test_a_mistake_is_the_users(warehouse):
    with pytest.raises(UsageError, match="nowhere"):
        result(warehouse, "select * from nowhere")


def test_a_query_sees_its_own_transaction_which_may_then_go_on_writing(warehouse):
    with warehouse.transaction():
        warehouse.alter(CreateTable("dw.t", {"id": INT}))
        for count in (1, 2):
            warehouse.insert("dw.t", pl.DataFrame({"id": [1]}))
            assert result(warehouse, "select count(*) from dw.t").item() == count
    assert warehouse.count("dw.t") == 2


def test_duckdbs_own_ways_to_ask(duck):
    warehouse = duck.open()
    warehouse.alter(CreateTable("dw.t", {"id": INT}))
    assert result(warehouse, "describe dw.t")["column_name"].to_list() == ["id"]
    assert result(warehouse, "show all tables")["name"].to_list() == ["t"]
