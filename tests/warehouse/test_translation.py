"""A query that is translated gives on each server what it gives on DuckDB. Any other is refused."""

from datetime import date
from decimal import Decimal

import polars as pl
import pytest

from metaflow_dagster.errors import UsageError
from metaflow_dagster.frames.dtypes import dtype_of
from metaflow_dagster.metadata.column_types import BOOLEAN, DATE, INT, TEXT, ColumnType
from metaflow_dagster.metadata.engines import DUCKDB, POSTGRESQL, SQL_SERVER
from metaflow_dagster.metadata.sql import parse
from metaflow_dagster.warehouse.schema_changes import CreateTable
from metaflow_dagster.warehouse.translation import translate

COLUMNS = {"Id": INT, "code": TEXT, "price": ColumnType("decimal", precision=5, scale=2), "born": DATE, "live": BOOLEAN}
ROWS = [
    (1, "a", Decimal("1.55"), date(2026, 3, 9), True),
    (2, "A", None, date(2025, 12, 31), False),
    (3, "é", Decimal("-2.50"), None, None),
    (4, None, Decimal("0.10"), date(2026, 3, 1), True),
    (6, "a", Decimal("1.55"), date(2026, 3, 9), True),
]
TRANSLATED = [
    "from DW.part where live",
    "select * exclude (born) from dw.part where not live or code = 'é'",
    "select code, avg(id) as mean, count(distinct price) as n, sum(price) as total from dw.part group by all",
    "select code, count(*) as n from dw.part group by 1 having n > 1",
    "select id / 4 as part, price / 2 as half, id % 4 + 1 as rest, round(price, 1) as near from dw.part",
    "select id || '-' || code as label, id || id as twice, upper(trim(code)) as big from dw.part",
    "select code || '東' as wide, cast(id as varchar) as digits from dw.part",
    "select id from dw.part qualify row_number() over (partition by code order by id desc) = 1",
    "select id, rank() over (order by code) as place, lag(id) over (order by id) as before from dw.part",
    "select id, year(born) as y, extract(month from born) as m from dw.part where born > date '2026-01-01'",
    "select cast(date_trunc('month', born) as date) as first from dw.part",
    "with a as (select code from dw.part) select code, id from a join dw.part using (code) where code like 'a%'",
    "select code from dw.part union select 'b'",
    "select id as Number from dw.part order by price desc, number limit 2",
    "select id, case when live then 'yes' else coalesce(code, '?') end as said from dw.part p "
    "where not exists (select 1 from dw.part q where q.id = p.id + 1) and id in (4, 6)",
]
FOR_POSTGRESQL_ALONE = [
    "select id, greatest(id, price, 2) as most, least(code, 'B') as first from dw.part",
    "select distinct on (code) * from dw.part order by code, price, id",
    "select born + id as later, born - 1 as earlier from dw.part",
    "select date '2026-02-27' + cast(n as int) as day from generate_series(0, 3) as days (n)",
]
REFUSED = [
    "select cast(price as int) from dw.part",
    "select length(code) from dw.part",
    "select live || code from dw.part",
    "select born + 1 from dw.part",
    "select id from dw.part where code like '[a]'",
    "select date_trunc('week', born) from dw.part",
    "select distinct on (code) id from dw.part",
    "select id from dw.part asof join dw.part b using (id)",
    "select * from read_csv('a.csv')",
    "select * from dw.none",
    "select none from dw.part",
]


def stocked(site):
    warehouse = site.open()
    warehouse.alter(CreateTable("dw.Part", COLUMNS))
    warehouse.insert("dw.Part", pl.DataFrame(ROWS, {name: dtype_of(t) for name, t in COLUMNS.items()}, orient="row"))
    return warehouse


def answer(warehouse, sql):
    rows = pl.concat(warehouse.query(sql))
    return rows.columns, rows.sort(rows.columns).rows()


@pytest.mark.parametrize(("server", "engine"), [("postgres", POSTGRESQL), ("mssql", SQL_SERVER)])
def test_a_translated_query_gives_the_same_columns_and_rows(request, duck, server, engine):
    there, here = stocked(request.getfixturevalue(server)), stocked(duck)
    for sql in TRANSLATED + FOR_POSTGRESQL_ALONE * (engine == POSTGRESQL):
        assert answer(there, translate(sql, DUCKDB, engine, there)) == answer(here, sql), sql


def test_each_translation_is_t_sql_and_a_doubtful_query_is_refused(duck):
    warehouse = stocked(duck)
    for sql in TRANSLATED:
        assert "COLLATE Latin1_General_100_BIN2" in parse(translate(sql, DUCKDB, SQL_SERVER, warehouse), "tsql").sql()
    for sql in REFUSED + FOR_POSTGRESQL_ALONE:
        with pytest.raises(UsageError, match="cannot be translated from DuckDB for SQL Server"):
            translate(sql, DUCKDB, SQL_SERVER, warehouse)


def test_a_division_is_translated_only_from_duckdb_whose_result_has_one_type(duck):
    warehouse = stocked(duck)
    assert answer(warehouse, translate("select max(code) as m from dw.part", POSTGRESQL, DUCKDB, warehouse))[1] == [
        ("é",)
    ]
    with pytest.raises(UsageError, match="/ 2"):
        translate("select id / 2 from dw.part", POSTGRESQL, DUCKDB, warehouse)
