"""Each type arrives exactly, and a value that does not fit its type arrives as text."""

import math
from contextlib import ExitStack
from datetime import UTC, date, datetime, time
from decimal import Decimal as D
from functools import cache

import polars as pl
import pytest

from metaflow_dagster.datasets.databases.alchemy import flavour
from metaflow_dagster.datasets.databases.casting import comparable
from metaflow_dagster.frames.reading import SourceColumn
from metaflow_dagster.metadata.column_types import parse_type
from tests.source_databases import KINDS, scratch_database

UUID = "0e9b2a8c-5f1d-4c3a-9b7e-1a2b3c4d5e6f"
LONG = "1234567890123456789012345678.0123456789"
NOON = datetime(2026, 3, 1, 12)
ZONED = NOON.replace(tzinfo=UTC)
SQL_STANDARD = [
    ("decimal(38,10)", [LONG], "decimal(38,10)", [D(LONG)]),
    ("smallint", ["-32768"], "int", [-32768]),
    ("date", ["'0001-01-01'", "'9999-12-31'"], "date", [date.min, date.max]),
    ("time(6)", ["'23:59:59.999999'"], "time", [time.max]),
    ("float4", ["1.1", "16777215"], "double", [1.1, 16777215.0]),
    ("uuid", [f"'{UUID.upper()}'"], "uuid", [UUID]),
    ("time", ["'24:00:00'"], "time", ["24:00:00"]),
]
POSTGRES_LIKE = [
    ("timestamptz", ["'2026-03-01 13:00:00+01'"], "timestamp", [ZONED]),
    ("timestamp", ["'9999-12-31 23:59:59.999999'"], "timestamp", [datetime.max]),
    ("timestamp", ["'infinity'", "'-infinity'"], "timestamp", ["infinity", "-infinity"]),
    ("timestamptz", ["'infinity'", f"'{ZONED}'"], "timestamp", ["infinity", "2026-03-01 12:00:00.000000+00:00"]),
    ("date", ["'infinity'", "'-infinity'", "'2026-03-01'"], "date", ["infinity", "-infinity", "2026-03-01"]),
    ("date", ["'12026-03-01'"], "date", ["+12026-03-01"]),
    ("timestamp", ["'12026-03-01'"], "timestamp", ["+12026-03-01 00:00:00.000000"]),
    ("date", ["'5000000-03-01'"], "date", ["outside the years 1 to 9999"]),
    ("float8", ["'NaN'", "'-Infinity'"], "double", [math.nan, -math.inf]),
    ("bytea", [r"'\x00'", "''"], "binary", [b"\0", b""]),
    ("boolean", ["true"], "boolean", [True]),
    ("integer[]", ["array[1, null]"], "text", ["[1,null]"]),
    ("json", ["'{\"a\": 1.10}'"], "text", ['{"a": 1.10}']),
    ("timetz", ["'12:00:00+02'"], "text", ["12:00:00+02"]),
]
CASES = {
    "sqlite": [
        ("NUMERIC(10,2)", ["1.1", "2", "'3.50'"], "decimal(10,2)", [D("1.10"), D("2.00"), D("3.50")]),
        ("NUMERIC(10,2)", ["1.239", "1e12"], "decimal(10,2)", ["1.239", "1000000000000"]),
        ("INTEGER", ["9223372036854775807"], "bigint", [2**63 - 1]),
        ("INTEGER", ["1", "1.5", "'n/a'"], "bigint", ["1", "1.5", "n/a"]),
        ("VARCHAR(2)", ["'long'", "x'ff'"], "text", ["long", "\\xff"]),
        ("BOOLEAN", ["0", "1"], "boolean", [False, True]),
        ("BOOLEAN", ["2"], "boolean", ["2"]),
        ("DATETIME", [f"'{NOON}'", "'2026-03-01'"], "timestamp", [NOON, datetime(2026, 3, 1)]),
        ("DATETIME", ["'2026-03-01T12:00:00Z'", "'2026-03-01 13:00:00+01:00'"], "timestamp", [ZONED, ZONED]),
        ("DATETIME", [f"'{NOON}.1234567'"], "timestamp", [f"{NOON}.1234567"]),
        ("DATE", ["'2026-02-30'"], "date", ["2026-02-30"]),
        ("BLOB", ["x'00ff'", "'ab'"], "binary", [b"\0\xff", b"ab"]),
        ("REAL", ["9e999", "0.1"], "double", [math.inf, 0.1]),
        ("UUID", [f"'{UUID}'"], "text", [UUID]),
        ("", ["1", "2.5"], "double", [1.0, 2.5]),
        ("", ["9007199254740993", "2.5"], "text", ["9007199254740993", "2.5"]),
    ],
    "duckdb": [
        *SQL_STANDARD[:3],
        *SQL_STANDARD[4:],
        *POSTGRES_LIKE,
        ("ubigint", [str(2**64 - 1)], "decimal(20,0)", [D(2**64 - 1)]),
        ("uinteger", [str(2**32 - 1)], "bigint", [2**32 - 1]),
        ("hugeint", [str(2**127 - 1)], "decimal(38,0)", [str(2**127 - 1)]),
        ("timestamp_s", [f"'{NOON}'"], "timestamp", [NOON]),
        ("enum('a', 'b')", ["'b'"], "text", ["b"]),
        ("struct(a int)", ["{'a': 1}"], "text", ['{"a":1}']),
        ("interval", ["'1 month'"], "text", ["1 month"]),
    ],
    "postgres": [
        *SQL_STANDARD,
        *POSTGRES_LIKE,
        ("numeric", ["1.5", "100", "0.001"], "decimal(21,3)", [D("1.500"), D("100.000"), D("0.001")]),
        ("numeric", ["1e40"], "text", [str(10**40)]),
        ("numeric(5,2)", ["'NaN'", "1"], "decimal(5,2)", ["NaN", "1.00"]),
        ("numeric(3,-2)", ["12300"], "decimal(5,0)", [D(12300)]),
        ("money", ["1234.5"], "decimal(20,2)", [D("1234.50")]),
        ("varchar(3)", ["'é😀 '"], "text(3)", ["é😀 "]),
        ("inet", ["'192.0.2.0/24'"], "text", ["192.0.2.0/24"]),
    ],
    "mariadb": [
        *SQL_STANDARD,
        ("bigint unsigned", [str(2**64 - 1), "1"], "decimal(20,0)", [D(2**64 - 1), D(1)]),
        ("int unsigned", [str(2**32 - 1)], "bigint", [2**32 - 1]),
        ("tinyint(1)", ["1", "0"], "boolean", [True, False]),
        ("tinyint(1)", ["1", "2"], "boolean", ["1", "2"]),
        ("tinyint", ["-2"], "int", [-2]),
        ("bit(1)", ["1"], "boolean", [True]),
        ("bit(16)", ["258"], "decimal(20,0)", [D(258)]),
        ("double", ["0.30000000000000004e0"], "double", [0.1 + 0.2]),
        ("decimal(65,2)", [f"{10**50}.5"], "text", [f"{10**50}.50"]),
        ("datetime(6)", ["'9999-12-31 23:59:59.999999'"], "timestamp", [datetime.max]),
        ("datetime", ["'0000-00-00'"], "timestamp", ["0000-00-00 00:00:00"]),
        ("date", ["'2026-00-00'", "'2026-03-01'"], "date", ["2026-00-00", "2026-03-01"]),
        ("timestamp", [f"from_unixtime({ZONED.timestamp()})"], "timestamp", [ZONED]),
        ("time", ["'-838:59:59'"], "time", ["-838:59:59"]),
        ("year", ["2026"], "int", [2026]),
        ("varbinary(4)", ["x'00ff'"], "binary", [b"\0\xff"]),
        ("longblob", ["x'00ff'"], "binary", [b"\0\xff"]),
        ("set('a','b')", ["'b,a'"], "text", ["a,b"]),
        ("varchar(3) character set utf8mb4", ["'é😀 '"], "text(3)", ["é😀 "]),
    ],
    "mssql": [
        *SQL_STANDARD[:4],
        ("real", ["1.1", "16777215"], "double", [1.1, 16777215.0]),
        ("uniqueidentifier", [f"'{UUID.upper()}'"], "uuid", [UUID]),
        ("tinyint", ["255"], "int", [255]),
        ("bit", ["1", "0"], "boolean", [True, False]),
        ("money", ["-0.0001"], "decimal(19,4)", [D("-0.0001")]),
        ("datetime2(6)", ["'2026-03-01 12:00:00.000001'"], "timestamp", [NOON.replace(microsecond=1)]),
        ("datetimeoffset(6)", ["'2026-03-01 13:00:00 +01:00'"], "timestamp", [ZONED]),
        ("nvarchar(4)", ["N'é😀 '"], "text(4)", ["é😀 "]),
        ("varbinary(max)", ["0x00ff"], "binary", [b"\0\xff"]),
    ],
}


@pytest.fixture(scope="module")
def databases(tmp_path_factory):
    with ExitStack() as stack:
        yield cache(lambda kind: stack.enter_context(scratch_database(kind, tmp_path_factory.mktemp(kind))))


@pytest.mark.parametrize("batch_cells", [1, 1000])
@pytest.mark.parametrize(
    ("kind", "declared", "literals", "type_name", "values"), [(kind, *case) for kind in KINDS for case in CASES[kind]]
)
def test_types(databases, monkeypatch, batch_cells, kind, declared, literals, type_name, values):
    monkeypatch.setattr(flavour, "BATCH_CELLS", batch_cells)
    erp, rows = databases(kind), ", ".join(f"({literal})" for literal in [*literals, "null"])
    erp.run(f"drop table if exists t; create table t (v {declared} null); insert into t values {rows}")
    (column,), found = erp.read("t")
    assert (str(column.type), [shown(value) for (value,) in found]) == (type_name, [*map(shown, values), shown(None)])


def shown(value):
    return type(value), str(value)


def test_a_sqlite_query_keeps_declared_types_and_finds_the_others(databases):
    erp = databases("sqlite")
    erp.run("create table q (price numeric(10,2), loose); insert into q values (1.5, 'a')")
    columns, _ = erp.read("select price, loose, count(*), null as nothing_yet from q")
    assert [column.type and str(column.type) for column in columns] == ["decimal(10,2)", "text", "bigint", None]


def test_a_mariadb_query_tells_booleans_instants_and_large_numbers(databases):
    erp = databases("mariadb")
    erp.run("create table q (a tinyint(1), b timestamp null, c bigint unsigned, d varbinary(2))")
    erp.run(f"insert into q values (1, from_unixtime({ZONED.timestamp()}), {2**64 - 1}, x'ff')")
    assert [*map(shown, erp.read("select * from q")[1][0])] == [*map(shown, (True, ZONED, D(2**64 - 1), b"\xff"))]


@pytest.mark.parametrize("kind", ["postgres", "duckdb"])
def test_a_zoned_watermark_is_an_instant_whatever_the_sessions_zone(databases, monkeypatch, kind):
    monkeypatch.setenv("PGTZ", "Asia/Tokyo")
    erp = databases(kind)
    erp.run(f"create table z (v timestamptz); insert into z values ('{ZONED}'), ('2026-03-01 11:59:59+00')")
    assert erp.first_column("z", since=("v", ZONED)) == erp.first_column("z", since=("v", NOON)) == [ZONED]


@pytest.mark.parametrize(
    ("type_name", "texts", "values"),
    [
        ("bigint", ["9", "10", "n/a"], [9, 10, None]),
        ("decimal(5,2)", ["1.5", "NaN"], [D("1.5"), None]),
        ("timestamp", ["infinity", f"{NOON}.0000001", "2026-03-01 13:00:00+01:00"], [None, NOON, NOON]),
        ("text", ["b"], ["b"]),
    ],
)
def test_a_column_that_became_text_can_still_be_compared(type_name, texts, values):
    assert comparable(pl.Series(texts), SourceColumn("v", parse_type(type_name))).to_list() == values
