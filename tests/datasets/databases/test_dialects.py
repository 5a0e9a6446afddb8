"""The SQL and the types for databases of which no server runs here, against their real SQLAlchemy dialects."""

import re
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from types import SimpleNamespace
from uuid import UUID

import oracledb
import pyarrow as pa
import pytest
import sqlalchemy as sa
from sqlalchemy.dialects import mssql, oracle
from sqlalchemy_hana import types as hana
from teradatasqlalchemy import types as teradata

from metaflow_dagster.datasets.databases.alchemy import mssql as sql_server
from metaflow_dagster.datasets.databases.alchemy.oracle import text_as_char
from metaflow_dagster.datasets.databases.alchemy.others import flavour_of
from metaflow_dagster.datasets.databases.alchemy.statements import Statements
from metaflow_dagster.datasets.databases.alchemy.values import as_series
from metaflow_dagster.datasets.databases.base import ReadRequest, TableName
from metaflow_dagster.datasets.databases.casting import cast_or_text
from metaflow_dagster.errors import Held
from metaflow_dagster.metadata.column_types import TIMESTAMP

LINES = TableName("sales", "Order Lines")
NOON = datetime(2026, 3, 1, 12, tzinfo=UTC)


def dialect(backend):
    """Making an engine connects to nothing."""
    return flavour_of(backend).engine(sa.make_url(f"{backend}://user:word@127.0.0.1/erp"), {}).dialect


def compiled(backend, source, columns, where=None, since=None, only=None, **parameters):
    statements = Statements(dialect(backend), flavour_of(backend), ReadRequest(source, parameters, where, since, only))
    result = statements.rows(columns).compile(dialect=dialect(backend))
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


@pytest.mark.parametrize("backend", ["mssql", "oracle", "teradatasql", "hana"])
def test_a_watermarks_first_read_is_wrapped_like_the_later_ones(backend):
    sql, _ = compiled(backend, "select a from t", [("a", sa.Integer())], since=("a", None))
    assert sql == "SELECT * FROM (select a from t ) src"


def test_parameters_keep_their_order_around_a_subquery():
    query = "with c as (select top 5 [a(] from t where b = {b} order by 1) select * from c where d = {d} order by 1"
    assert compiled("mssql", query + " option (fast {f})", [], "e = {e}", b="1", d="2", e="3", f="4") == (
        "with c as (select top 5 [a(] from t where b = ? order by 1) "
        "SELECT * FROM (select * from c where d = ? ) src WHERE (e = ? ) option (fast ? )",
        [1, 2, 3, 4],
    )


@pytest.mark.parametrize(
    ("backend", "query", "head", "body", "tail"),
    [
        ("mssql", "select a from t order by a; -- sorted", "", "select a from t", ""),
        ("mssql", "select a from t order by a /* order by */ ;;", "", "select a from t", ""),
        (
            "mssql",
            "-- c\n;WITH c (a) AS (select 1), d AS (select 2) select a from c",
            "WITH c (a) AS (select 1), d AS (select 2)",
            "select a from c",
            "",
        ),
        (
            "mssql",
            "with c as (select 1 a) (select a from c) union select 2",
            "with c as (select 1 a)",
            "(select a from c) union select 2",
            "",
        ),
        (
            "mssql",
            "select a from t with (nolock) order by a option (maxdop 1);",
            "",
            "select a from t with (nolock)",
            "option (maxdop 1)",
        ),
        (
            "mssql",
            "select top 5 a from t order by a -- first\noption (recompile)",
            "",
            "select top 5 a from t order by a",
            "option (recompile)",
        ),
        ("mssql", "select a from t order by a offset 5 rows", "", "select a from t order by a offset 5 rows", ""),
        ("mssql", "select t.top, offset from t order by offset", "", "select t.top, offset from t", ""),
        ("mssql", "select top 1 a from t union select 2 order by 1", "", "select top 1 a from t union select 2", ""),
        (
            "mssql",
            "select rank() over (order by a) r, 'order by' o from t",
            "",
            "select rank() over (order by a) r, 'order by' o from t",
            "",
        ),
        (
            "teradatasql",
            "with recursive c (a) as (sel 1) sel a from c order by a",
            "with recursive c (a) as (sel 1)",
            "sel a from c",
            "",
        ),
        ("teradatasql", "locking row for access select a from t", "locking row for access", "select a from t", ""),
        (
            "hana",
            "with c as (select a from t) select a from c order by a limit 5",
            "with c as (select a from t)",
            "select a from c order by a limit 5",
            "",
        ),
    ],
)
def test_a_subquery_holds_only_the_clauses_that_it_may(backend, query, head, body, tail):
    wrapped = f"{head} SELECT * FROM ({body} ) src WHERE (a > 1 ) {tail}"
    assert compiled(backend, query, [], "a > 1")[0] == wrapped.strip()


@pytest.mark.parametrize("backend", ["oracle", "teradatasql", "hana"])
def test_a_parameter_may_fill_a_typed_literal(backend):
    query = "select a from t where d = DATE '{day}' and s < timestamp /* utc */ '{day} 10:00:00' - interval '{n}' day"
    assert compiled(backend, query, [], day="2026-03-01", n="2") == (query.format(day="2026-03-01", n="2"), [])
    with pytest.raises(Held, match="is no date"):
        compiled(backend, query, [], day="2026-03-01' or '1'='1", n="2")


def test_a_query_is_wrapped_to_read_what_a_driver_would_cut():
    columns = [("a", sa.Integer()), ("seen", mssql.DATETIME2())]
    assert compiled("mssql", "select * from t", columns)[0] == (
        "SELECT a AS c0, convert(VARCHAR(40), seen, 121) AS c1 FROM (select * from t ) src"
    )
    assert compiled("mssql", "select * from t", columns, only=["A"])[0] == "SELECT a AS c0 FROM (select * from t ) src"


def test_a_rowversion_is_compared_as_eight_bytes():
    for mark, sent in [(2018, "00000000000007e2"), (-5, "0000000000000000")]:
        assert compiled("mssql", LINES, [("v", mssql.ROWVERSION())], since=("v", mark))[1] == [bytes.fromhex(sent)]


def test_sql_server_is_asked_for_a_querys_types_without_the_values_of_its_parameters():
    sent = []
    answer = SimpleNamespace(mappings=lambda: SimpleNamespace(all=list))
    connection = SimpleNamespace(exec_driver_sql=lambda sql, **_: sent.append(sql) or answer)
    request = ReadRequest("", {"a": "x'y", "b": "1.50"})
    query = Statements(dialect("mssql"), flavour_of("mssql"), request).text("select '5%:' where a='{a}' and b={b};")
    flavour_of("mssql").query_types(connection, query)
    assert sent == [
        "EXEC sp_describe_first_result_set N'select ''5%:'' where a= @mfd_1  and b= @mfd_2 \n', "
        "N'@mfd_1 nvarchar(4000), @mfd_2 decimal(3,2)', 0"
    ]


@pytest.mark.parametrize(
    ("described", "type_name", "condition"),
    [
        ("datetime", "timestamp", "v >= CAST(? AS DATETIME)"),
        ("datetime2(7)", "timestamp", "v >= ?"),
        ("timestamp", "bigint", "v >= CAST(? AS BINARY(8))"),
        ("decimal(10,2)", "decimal(10,2)", "v >= ?"),
        ("nvarchar(50)", "text", "v >= ?"),
        ("int", "bigint", "v >= ?"),
    ],
)
def test_a_sql_server_query_has_the_types_and_the_watermark_of_a_table(described, type_name, condition):
    sql_type = sql_server._described_type({"system_type_name": described, "precision": 10, "scale": 2})
    assert str(flavour_of("mssql").result_column("v", sql_type).type) == type_name
    mark = NOON if type_name == "timestamp" else 7
    assert f"WHERE {condition} OR" in compiled("mssql", "select v from t", [("v", sql_type)], since=("v", mark))[0]


def test_sql_servers_arrow_types_fit_their_columns():
    """The Arrow types are those of the driver's own tests."""
    cases = [
        (mssql.REAL(), pa.float32(), 1.1, 1.1),
        (mssql.TINYINT(), pa.uint8(), 255, 255),
        (mssql.BIT(), pa.bool_(), True, True),
        (mssql.MONEY(), pa.decimal128(19, 4), Decimal("-0.0001"), Decimal("-0.0001")),
        (mssql.NVARCHAR(5), pa.large_string(), "é", "é"),
        (mssql.UNIQUEIDENTIFIER(), pa.large_string(), str(UUID(int=0xABC)).upper(), str(UUID(int=0xABC))),
        (mssql.VARBINARY(), pa.large_binary(), b"\xff", b"\xff"),
        (sa.DateTime(), pa.timestamp("us", "+00:00"), NOON, NOON),
    ]
    batch = pa.record_batch([pa.array([sent, None], arrow) for _, arrow, sent, _ in cases], names=[""] * len(cases))
    batches = iter([batch, batch.slice(0, 0)])
    result = SimpleNamespace(dialect=dialect("mssql"), cursor=SimpleNamespace(arrow_batch=lambda _: next(batches)))
    (read,) = flavour_of("mssql").batches(result, [("v", case[0]) for case in cases])
    for values, (sql_type, _, _, expected) in zip(read, cases, strict=True):
        assert cast_or_text(values, flavour_of("mssql").result_column("v", sql_type)).to_list() == [expected, None]


@pytest.mark.parametrize(
    "failure",
    [
        "SSL Provider: [error:0A000086:SSL routines::certificate verify failed:self-signed certificate]",
        "SSL Provider: The certificate chain was issued by an authority that is not trusted.",
    ],
)
def test_an_untrusted_certificate_names_the_option_which_reaches_the_driver(failure):
    assert "?TrustServerCertificate=yes" in flavour_of("mssql").login_remedy(failure)
    assert flavour_of("mssql").login_remedy("Login failed for user 'loader'.") is None
    url = sa.make_url("mssql://user:word@127.0.0.1/erp?TrustServerCertificate=yes")
    assert dialect("mssql").create_connect_args(url)[0][0].endswith(";TrustServerCertificate=yes")


def test_oracle_binds_text_as_char_so_that_padding_does_not_count():
    cursor = SimpleNamespace(var=lambda *arguments: arguments)
    assert text_as_char(oracledb.DB_TYPE_CHAR, cursor, "né", 1) == (oracledb.DB_TYPE_CHAR, 3, 1)
    assert [text_as_char(oracledb.DB_TYPE_CHAR, cursor, value, 1) for value in (7, "", "a" * 2001)] == [None] * 3


def test_a_teradata_query_loses_the_padding_of_its_char_columns():
    cursor = SimpleNamespace(columntypename=["CHAR", "VARCHAR"], description=[("a", str), ("b", str)])
    flavour = flavour_of("teradatasql")
    assert [flavour.result_column("v", sql_type).padded for sql_type in flavour.result_types(cursor)] == [True, False]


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
        ("mssql", mssql.ROWVERSION(), "CAST(v AS BIGINT)", "v >= CAST(? AS BINARY(8))"),
        ("oracle", oracle.FLOAT(), "CAST(v AS NUMBER)", "v >= ?"),
        ("oracle", oracle.NUMBER(30, -2), "CAST(v AS NUMBER)", "v >= ?"),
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
    mark = NOON if flavour_of(backend).result_column("v", sql_type).type == TIMESTAMP else 7
    sql, _ = compiled(backend, TableName("s", "t"), [("v", sql_type)], since=("v", mark))
    assert sql.startswith(f"SELECT {selection} AS c0 FROM s.t WHERE {condition} OR ")


@pytest.mark.parametrize(
    ("driver_type", "precision", "scale", "selection", "type_name"),
    [
        (oracledb.DB_TYPE_TIMESTAMP_TZ, 0, 6, "to_char(sys_extract_utc(v)", "timestamp"),
        (oracledb.DB_TYPE_NUMBER, 126, -127, "CAST(v AS NUMBER)", "None"),
        (oracledb.DB_TYPE_NUMBER, 30, -2, "CAST(v AS NUMBER)", "decimal(32,0)"),
        (oracledb.DB_TYPE_NUMBER, 0, -127, "v from", "None"),
        (oracledb.DB_TYPE_NUMBER, 10, 0, "v from", "bigint"),
        (oracledb.DB_TYPE_CHAR, None, None, "v from", "text"),
    ],
)
def test_an_oracle_query_loses_no_zone_and_no_digit(driver_type, precision, scale, selection, type_name):
    sql_type = flavour_of("oracle").result_type(("V", driver_type, None, None, precision, scale, True))
    assert str(flavour_of("oracle").result_column("v", sql_type).type) == type_name
    assert compiled("oracle", "select v from t", [("v", sql_type)])[0][7:].startswith(selection)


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
        "None": [hana.SMALLDECIMAL(), hana.DECIMAL(), hana.DECIMAL(34, None)],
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
    assert str(flavour_of(backend).result_column("v", sql_type).type) == type_name


@pytest.mark.parametrize(
    ("backend", "sql_type", "sent", "read"),
    [
        ("mssql", mssql.DATETIMEOFFSET(), "2026-03-01 13:00:00.0000000+01:00", NOON),
        ("mssql", mssql.DATETIME2(), "2026-03-01 12:00:00.0000001", "2026-03-01 12:00:00.0000001"),
        ("oracle", oracle.TIMESTAMP(timezone=True), "2026-03-01 12:00:00.000000000Z", NOON),
        ("hana", hana.DECIMAL(34, None), Decimal("1.25"), Decimal("1.25")),
        ("hana", hana.REAL(), 1.100000023841858, 1.1),
        ("teradatasql", teradata.CHAR(3), " A       ", " A"),
        ("teradatasql", teradata.VARCHAR(3), " A ", " A "),
        ("oracle", oracle.NUMBER(), Decimal("1E-7"), Decimal("0.0000001")),
        ("teradatasql", teradata.TIMESTAMP(timezone=True), NOON.astimezone(timezone(timedelta(hours=-5))), NOON),
    ],
)
def test_values(backend, sql_type, sent, read):
    field = flavour_of(backend).result_column("v", sql_type)
    assert cast_or_text(as_series([sent, None], field), field).to_list() == [read, None]
