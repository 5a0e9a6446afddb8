"""The SQL and the types for databases of which no server runs here, against their real SQLAlchemy dialects."""

import re
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal

import oracledb
import pytest
import sqlalchemy as sa
from sqlalchemy.dialects import mssql, oracle
from sqlalchemy_hana import types as hana
from teradatasqlalchemy import types as teradata

from metaflow_dagster.datasets.databases.alchemy.others import flavour_of
from metaflow_dagster.datasets.databases.alchemy.statements import Statements
from metaflow_dagster.datasets.databases.alchemy.values import as_series
from metaflow_dagster.datasets.databases.base import Request, TableName
from metaflow_dagster.datasets.databases.fitting import fit
from metaflow_dagster.errors import Held

LINES = TableName("sales", "Order Lines")
NOON = datetime(2026, 3, 1, 12, tzinfo=UTC)


def dialect(backend):
    """Making an engine connects to nothing."""
    return flavour_of(backend).engine(sa.make_url(f"{backend}://user:word@127.0.0.1/erp"), {}).dialect


def compiled(backend, source, columns, where=None, since=None, **parameters):
    statements = Statements(dialect(backend), flavour_of(backend), Request(source, parameters, where, since))
    statement = (statements.of_query if isinstance(source, str) else statements.of_table)(source, columns)
    result = statement.compile(dialect=dialect(backend))
    return re.sub(r"%\(\w+\)s|:\w+_\d", "?", " ".join(str(result).split())), list(result.params.values())


@pytest.mark.parametrize(
    ("backend", "driver", "quotes"),
    [
        ("mssql", "mssqlpython", "[]"),
        ("oracle", "oracledb", '""'),
        ("teradatasql", "teradatasql", '""'),
        ("hana", "hdbcli", '""'),
    ],
)
def test_a_filtered_table(backend, driver, quotes):
    columns = [("id", sa.Integer()), ("Seq No", sa.Integer())]
    sql = (
        "SELECT id AS c0, [Seq No] AS c1 FROM sales.[Order Lines] "
        "WHERE (a = ? or b = ':c' ) AND ([Seq No] >= ? OR [Seq No] IS NULL)"
    ).translate(str.maketrans("[]", quotes))
    assert dialect(backend).driver == driver
    assert compiled(backend, LINES, columns, "a = '{a}' or b = ':c'", ("seq no", 7), a="'") == (sql, ["'", 7])


@pytest.mark.parametrize("backend", ["mssql", "oracle", "teradatasql", "hana"])
def test_a_query_is_wrapped_only_to_be_filtered(backend):
    assert compiled(backend, "select a from t;", [])[0] == "select a from t"
    assert (
        compiled(backend, "select a from t;", [], "a > 1")[0] == "SELECT * FROM (select a from t ) src WHERE (a > 1 )"
    )


def test_sql_server_takes_no_with_and_no_bare_order_in_a_subquery():
    query = "with c as (select top 5 [a(] from t where b = {b} order by 1) select * from c where d = {d} order by 1"
    assert compiled("mssql", query, [], "e = {e}", b="1", d="2", e="3") == (
        "with c as (select top 5 [a(] from t where b = ? order by 1) "
        "SELECT * FROM (select * from c where d = ? order by 1 OFFSET 0 ROWS ) src WHERE (e = ? )",
        [1, 2, 3],
    )


@pytest.mark.parametrize(
    ("backend", "sql_type", "selection", "condition"),
    [
        ("mssql", mssql.DATETIME(), "v", "v >= CAST(? AS DATETIME)"),
        ("mssql", mssql.DATETIME2(), "convert(VARCHAR(40), v, 121)", "v >= ?"),
        (
            "mssql",
            mssql.DATETIMEOFFSET(),
            "replace(replace(convert(VARCHAR(40), v, 121), ' +', '+'), ' -', '-')",
            "v >= ?",
        ),
        ("mssql", mssql.ROWVERSION(), "CAST(v AS BIGINT)", "CAST(v AS BIGINT) >= ?"),
        ("oracle", oracle.TIMESTAMP(), "to_char(v, 'YYYY-MM-DD HH24:MI:SS.FF9')", "v >= to_timestamp(?, ?)"),
        (
            "oracle",
            oracle.TIMESTAMP(timezone=True),
            """to_char(sys_extract_utc(v), 'YYYY-MM-DD HH24:MI:SS.FF9"Z"')""",
            "sys_extract_utc(v) >= to_timestamp(?, ?)",
        ),
        ("hana", hana.TIMESTAMP(), "to_varchar(v, 'YYYY-MM-DD HH24:MI:SS.FF7')", "v >= ?"),
    ],
)
def test_what_a_driver_would_cut_is_read_and_compared_whole(backend, sql_type, selection, condition):
    sql, _ = compiled(backend, TableName("s", "t"), [("v", sql_type)], since=("v", NOON))
    assert sql.startswith(f"SELECT {selection} AS c0 FROM s.t WHERE {condition} OR ")


def test_an_oracle_query_may_not_lose_a_time_zone():
    with pytest.raises(Held, match=r"'SEEN'.*SYS_EXTRACT_UTC"):
        flavour_of("oracle").result_type(("SEEN", oracledb.DB_TYPE_TIMESTAMP_TZ))


TYPES = {
    "mssql": {
        "int": [mssql.TINYINT(), mssql.INTEGER()],
        "bigint": [mssql.BIGINT(), mssql.ROWVERSION(), mssql.TIMESTAMP()],
        "boolean": [mssql.BIT()],
        "decimal(19,4)": [mssql.MONEY(), mssql.DECIMAL(19, 4)],
        "double": [mssql.REAL(), mssql.FLOAT()],
        "timestamp": [mssql.DATETIME2(), mssql.SMALLDATETIME(), mssql.DATETIMEOFFSET()],
        "uuid": [mssql.UNIQUEIDENTIFIER()],
        "binary": [mssql.VARBINARY(), mssql.IMAGE()],
        "text": [mssql.NVARCHAR(), mssql.NTEXT(), mssql.XML()],
        "text(50)": [mssql.NVARCHAR(50)],
    },
    "oracle": {
        "decimal(38,0)": [sa.INTEGER()],
        "decimal(10,2)": [oracle.NUMBER(10, 2)],
        "decimal(38,2)": [oracle.NUMBER(None, 2)],
        "decimal(7,0)": [oracle.NUMBER(5, -2)],
        "None": [oracle.NUMBER(), oracle.FLOAT(), oracle.DOUBLE_PRECISION()],
        "double": [oracle.BINARY_DOUBLE(), oracle.BINARY_FLOAT()],
        "timestamp": [oracle.DATE(), oracle.TIMESTAMP(local_timezone=True)],
        "binary": [oracle.RAW(16), oracle.BLOB()],
        "text": [oracle.CLOB(), oracle.NCLOB()],
    },
    "teradatasql": {
        "int": [teradata.BYTEINT(), teradata.INTEGER()],
        "bigint": [teradata.BIGINT()],
        "decimal(18,2)": [teradata.DECIMAL(18, 2), teradata.NUMBER(18, 2)],
        "None": [teradata.NUMBER(), teradata.NUMBER(-128, -128), teradata.PERIOD_DATE()],
        "date": [teradata.DATE()],
        "timestamp": [teradata.TIMESTAMP(timezone=True)],
        "text": [teradata.TIME(timezone=True), teradata.CLOB()],
        "binary": [teradata.BYTE(4), teradata.VARBYTE(4), teradata.BLOB()],
    },
    "hana": {
        "int": [hana.TINYINT(), hana.SMALLINT()],
        "decimal(15,2)": [hana.DECIMAL(15, 2)],
        "None": [hana.SMALLDECIMAL(), hana.DECIMAL()],
        "timestamp": [hana.SECONDDATE(), hana.TIMESTAMP()],
        "text(10)": [hana.NVARCHAR(10), hana.ALPHANUM(10)],
        "binary": [hana.VARBINARY(), hana.BLOB()],
    },
}


@pytest.mark.parametrize(
    ("backend", "type_name", "sql_type"),
    [(backend, name, each) for backend, names in TYPES.items() for name, types in names.items() for each in types],
)
def test_type_mapping(backend, type_name, sql_type):
    assert str(flavour_of(backend).field("v", sql_type).type) == type_name


@pytest.mark.parametrize(
    ("backend", "sql_type", "sent", "read"),
    [
        ("mssql", mssql.DATETIMEOFFSET(), "2026-03-01 13:00:00.0000000+01:00", NOON),
        ("mssql", mssql.DATETIME2(), "2026-03-01 12:00:00.0000001", "2026-03-01 12:00:00.0000001"),
        ("oracle", oracle.TIMESTAMP(timezone=True), "2026-03-01 12:00:00.000000000Z", NOON),
        ("oracle", oracle.NUMBER(), Decimal("1E-7"), Decimal("0.0000001")),
        ("teradatasql", teradata.TIMESTAMP(timezone=True), NOON.astimezone(timezone(timedelta(hours=-5))), NOON),
    ],
)
def test_values(backend, sql_type, sent, read):
    field = flavour_of(backend).field("v", sql_type)
    assert fit(as_series([sent, None], field), field).to_list() == [read, None]
