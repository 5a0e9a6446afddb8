import math
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import polars as pl
import pytest

from metaflow_dagster.conform.conversion import Conversion
from metaflow_dagster.conform.converter import convert
from metaflow_dagster.conform.scalar import convert_value
from metaflow_dagster.metadata.column_types import parse_type
from tests.conform.deliveries import column, dataset, load, text, typed

UUID = "123e4567-e89b-12d3-a456-426614174000"
COMMA, POINT, BERLIN = {"decimal": ","}, {"decimal": "."}, {"timezone": "Europe/Berlin"}


def one(kind, value, format="", canonical=False, **options):
    delivery = text("thing", value, thing={"canonical": canonical}) if isinstance(value, str) else typed(thing=value)
    formats = tuple(filter(None, format.split("|")))
    return load(delivery, column("thing", kind, formats=formats), dataset=dataset(**options))


def ticks(number, dtype):
    return pl.Series([number]).cast(dtype)


EXACT = [
    ("int", "1e3", {}, 1000),
    ("int", "+5", {}, 5),
    ("int", "5.0", {}, 5),
    ("int", "007", {}, 7),
    ("int", "-2147483648", {}, -(2**31)),
    ("int", "2.9999999999999996", {}, 3),
    ("int", "\u22125", {}, -5),
    ("bigint", "9007199254740993.000", {}, 2**53 + 1),
    ("int", "1.234", COMMA, 1234),
    ("int", "1,23,456", POINT, 123456),
    ("decimal(9,2)", ".50", {}, Decimal("0.5")),
    ("decimal(9,2)", "1.2300000", {}, Decimal("1.23")),
    ("decimal(9,2)", "0.30000000000000004", {}, Decimal("0.3")),
    ("decimal(9,2)", "12.499999999999998", {}, Decimal("12.5")),
    ("decimal(9,2)", "0.29999999999999998890", {}, Decimal("0.3")),
    ("decimal(9,2)", "125E-2", {}, Decimal("1.25")),
    ("decimal(9,2)", "1.428,50", COMMA, Decimal("1428.5")),
    ("decimal(9,2)", "1\u202f428,5", COMMA, Decimal("1428.5")),
    ("decimal(9,3)", "1.428", COMMA | {"canonical": True}, Decimal("1.428")),
    ("decimal(9,3)", "1,428", COMMA | {"canonical": True}, Decimal("1.428")),
    ("decimal(38,0)", "9" * 38, {}, Decimal("9" * 38)),
    ("double", "-Infinity", {}, -math.inf),
    ("double", "inf", COMMA, math.inf),
    ("double", "0,1", COMMA, 0.1),
    ("double", "9007199254740992", {}, 2.0**53),
    ("double", "3.3999999999999999", {}, 3.4),
    ("double", "5e-324", {}, 5e-324),
    ("boolean", "Yes", {}, True),
    ("boolean", "F", {}, False),
    ("boolean", "0", {}, False),
    ("boolean", "TRUE", {}, True),
    ("date", "9999-12-31", {}, date.max),
    ("date", "0001-01-01", {}, date.min),
    ("date", "31/12/2026", {}, date(2026, 12, 31)),
    ("date", "12/31/2026", {}, date(2026, 12, 31)),
    ("date", "3/3/2026", {}, date(2026, 3, 3)),
    *(
        ("date", spelling, {}, date(2026, 3, 1))
        for spelling in (
            "1 March 2026",
            "Mar 1, 2026",
            "2026/03/01",
            "20260301",
            "01-MAR-2026",
            "01Mar2026",
            "Sunday, March 1st, 2026",
            "2026-03-01 00:00:00.000",
            "2026-03-01T00:00:00Z",
            "2026-03-01T00:00:00+02:00",
        )
    ),
    ("date", "2026-02-28T23:00:00Z", BERLIN, date(2026, 3, 1)),
    ("date", "03/04/2026", {"format": "%d/%m/%Y|%m/%d/%Y"}, date(2026, 4, 3)),
    ("date", "03/14/2026", {"format": "%d/%m/%Y|%m/%d/%Y"}, date(2026, 3, 14)),
    ("date", "1/2/69", {"format": "%m/%d/%Y|%m/%d/%y"}, date(1969, 1, 2)),
    ("date", "2026-03-04", {"format": "%Y-%d-%m", "canonical": True}, date(2026, 3, 4)),
    ("date", "2026-03", {"format": "%Y-%m"}, date(2026, 3, 1)),
    ("timestamp", "2026-03-01T10:00:00+0530", BERLIN, datetime(2026, 3, 1, 4, 30)),
    ("timestamp", "2026-03-01 10:00:00.1234560", {}, datetime(2026, 3, 1, 10, 0, 0, 123456)),
    ("timestamp", "2026-03-01 10:00:00.5000000", {"format": "%F %T.%f"}, datetime(2026, 3, 1, 10, 0, 0, 500000)),
    ("timestamp", "12/31/2026 12:05 AM", {}, datetime(2026, 12, 31, 0, 5)),
    ("timestamp", "20260301T101500Z", {}, datetime(2026, 3, 1, 10, 15)),
    ("timestamp", "2150-07-01 12:00:00", BERLIN, datetime(2150, 7, 1, 10)),
    ("timestamp", "9999-12-31 23:59:59.999999", {"timezone": "America/Lima"}, datetime.max),
    ("timestamp", "0001-01-01", BERLIN, datetime.min),
    ("time", "7:05 pm", {}, time(19, 5)),
    ("time", "23:59:59.999999", {}, time.max),
    ("time", "0705", {"format": "%H%M"}, time(7, 5)),
    ("varchar(3)", "äöü", {}, "äöü"),
    ("binary", "0x00fF", {}, b"\0\xff"),
    ("uuid", "{" + UUID.upper() + "}", {}, UUID),
    ("int", [5.0], {}, 5),
    ("int", [True], {}, 1),
    ("int", [Decimal("5.00")], COMMA, 5),
    ("int", [" 5 "], {}, 5),
    ("int", [""], {}, None),
    ("text", [""], {}, ""),
    ("text", [" a "], {}, " a "),
    ("text", [Decimal("1.50")], {}, "1.50"),
    ("text", [b"\x01"], {}, "01"),
    ("text", [datetime(2026, 3, 1, 10)], BERLIN, "2026-03-01 10:00:00"),
    ("text", [[1, 2]], {}, "[1,2]"),
    ("text", [datetime(2026, 3, 1, 0, 0, 0, 500000, UTC)], {}, "2026-03-01 00:00:00.5+00:00"),
    ("text", [timedelta(hours=1)], {}, "PT1H"),
    ("decimal(9,2)", [0.1 + 0.2], COMMA, Decimal("0.3")),
    ("decimal(9,2)", pl.Series([0.1], dtype=pl.Float32), {}, Decimal("0.1")),
    ("double", [Decimal("0.1")], {}, 0.1),
    ("double", [2**53], {}, 2.0**53),
    ("boolean", [1], {}, True),
    ("date", [20260301], {}, date(2026, 3, 1)),
    ("date", [20260103], {"format": "%Y%d%m"}, date(2026, 3, 1)),
    ("date", [datetime(9999, 12, 31)], BERLIN, date.max),
    ("timestamp", [date.max], BERLIN, datetime(9999, 12, 31)),
    ("timestamp", [datetime(2026, 7, 1, 12)], BERLIN, datetime(2026, 7, 1, 10)),
    ("timestamp", [datetime(2026, 7, 1, 12, tzinfo=UTC)], BERLIN, datetime(2026, 7, 1, 12)),
    ("timestamp", ticks(1000, pl.Datetime("ns")), {}, datetime(1970, 1, 1, 0, 0, 0, 1)),
    ("uuid", [bytes.fromhex(UUID.replace("-", ""))], {}, UUID),
    ("int", pl.Series(["7"], dtype=pl.Categorical), {}, 7),
    ("date", pl.Series([None]), {}, None),
    ("time", pl.Series([None]), {"format": "%H%M"}, None),
]
UNFIT = [
    ("int", "1.7", {}, "more decimals"),
    ("int", "2147483648", {}, "too large"),
    ("int", "1e999999", {}, "too large"),
    ("int", "1,234", {}, "Set `decimal`"),
    ("int", "1_000", {}, "not a number"),
    ("int", "NaN", {}, "cannot hold"),
    ("bigint", "1234567890123456.7", {}, "more decimals"),
    ("decimal(38,2)", "1.00000000000000000001", {}, "more decimals"),
    ("decimal(9,2)", "0.0375", {}, "more decimals"),
    ("decimal(9,2)", "1.0000000001", {}, "more decimals"),
    ("decimal(9,2)", "1e-400", {}, "more decimals"),
    ("decimal(9,2)", "10000000", {}, "too large"),
    ("decimal(9,2)", ".", {}, "not a number"),
    ("decimal(9,2)", "1.5", COMMA, "decimal mark"),
    ("decimal(9,3)", "0.123", COMMA, "decimal mark"),
    ("decimal(9,2)", "1,5", POINT, "decimal mark"),
    ("double", "9007199254740993", {}, "more digits"),
    ("double", "1234567890123456.78", {}, "more digits"),
    ("double", "1e400", {}, "range"),
    ("double", "1e-400", {}, "range"),
    ("boolean", "maybe", {}, "true or false"),
    ("boolean", "2", {}, "true or false"),
    ("varchar(3)", "abcd", {}, "longer"),
    ("date", "03/04/2026", {}, "could be March or April"),
    ("date", "2026-02-30", {}, "calendar"),
    ("date", "0000-00-00", {}, "calendar"),
    ("date", "0000-01-01", {}, "calendar"),
    ("date", "26-03-01", {}, "four digits"),
    ("date", "1-Mar-26", {}, "four digits"),
    ("date", "2026-03-01 00:00:01", {}, "time of day"),
    ("date", "1/2/20", {"format": "%m/%d/%Y"}, "%m/%d/%Y"),
    ("date", "1 Jun 2026", {"format": "%d %B %Y"}, "format"),
    ("timestamp", "2026-03-01 10:0", {}, "spelling"),
    ("date", "2026111", {"format": "%Y%m%d"}, "format"),
    ("date", "2026-03-01", {"format": "%d/%m/%Y"}, "format"),
    ("timestamp", "2026-03-29 02:30:00", BERLIN, "skipped"),
    ("timestamp", "2026-10-25 02:30:00", BERLIN, "repeated"),
    ("timestamp", "2016-12-31 23:59:60", {}, "clock"),
    ("timestamp", "9999-12-31 23:00:00-05:00", {}, "9999"),
    ("timestamp", "2026-03-01 10:00 EST", {}, "spelling"),
    ("time", "24:00:00", {}, "clock"),
    ("time", "10:00+02:00", {}, "offset"),
    ("binary", "abc", {}, "hexadecimal"),
    ("uuid", UUID[1:], {}, "UUID"),
    ("int", [1.7], {}, "more decimals"),
    ("int", [2**40], {}, "too large"),
    ("double", [2**53 + 1], {}, "more digits"),
    ("decimal(9,2)", [Decimal("1.239")], {}, "more decimals"),
    ("decimal(4,2)", [Decimal("100.0")], {}, "too large"),
    ("decimal(9,2)", [math.nan], {}, "cannot hold"),
    ("varchar(2)", [123], {}, "longer"),
    ("date", [datetime(2026, 3, 1, 1)], {}, "time of day"),
    ("timestamp", ticks(2**63 - 1, pl.Datetime("us")), {}, "infinity"),
    ("timestamp", ticks(2**63 - 1, pl.Datetime("ms", "UTC")), {}, "infinity"),
    ("date", ticks(1 - 2**31, pl.Date), {}, "-infinity"),
    ("timestamp", [datetime(2026, 3, 29, 2, 30)], BERLIN, "skipped"),
]


@pytest.mark.parametrize(("kind", "value", "options", "expected"), EXACT)
def test_a_value_loads_exactly(kind, value, options, expected):
    assert one(kind, value, **options) == ([(expected,)], [])


@pytest.mark.parametrize(("kind", "value", "options", "why"), UNFIT)
def test_a_value_that_would_change_is_a_bad_row(kind, value, options, why):
    rows, [reason] = one(kind, value, **options)
    assert rows == []
    assert why in reason
    assert reason.startswith(f"'thing' is '{value}', which" if isinstance(value, str) else "'thing' is '")


@pytest.mark.parametrize("value", ["NaN", "nan", [math.nan]])
def test_nan_survives(value):
    [(loaded,)], _ = one("double", value)
    assert math.isnan(loaded)


def test_a_reason_gives_column_value_and_remedy():
    _, reasons = load(text("dob", "03/04/1990"), column("born", "date", "dob"))
    assert reasons == [
        "'born' (from 'dob') is '03/04/1990', which could be March or April. Set its format in columns.csv."
    ]


def test_a_long_or_unprintable_value_is_shown_tamely():
    _, [reason] = one("int", "\x1b[2J" + "x" * 5000)
    assert "\x1b" not in reason and len(reason) < 300


@pytest.mark.parametrize(
    ("mark", "written", "expected"),
    [
        (".", "(1,234.00)", "-1234"),
        (".", "12.50-", "-12.5"),
        (".", "\u22123.00", "-3"),
        (".", "-$1,000", "-1000"),
        (".", "$ (5.25)", "-5.25"),
        (".", "(£5)", "-5"),
        (",", "1.234,50\u00a0€", "1234.5"),
        (",", "R$ -1.250", "-1250"),
        (",", "7 €-", "-7"),
        *((".", odd, None) for odd in ["(-5)", "-5-", "(5", "$5€", "5$0", "$-", "50¢", "()", "(1,23)"]),
        (None, "(5)", None),
    ],
)
def test_accounting_numbers(mark, written, expected):
    conversion = Conversion(parse_type("decimal(9,2)"), decimal=mark)
    converted = convert(pl.Series([written]), conversion)
    assert converted.values.item() == (expected and Decimal(expected))
    if expected:
        assert convert_value(written, conversion) == Decimal(expected)
    elif mark is None:
        assert "Set `decimal`" in converted.failures["why"].item()


def test_a_backslash_null_names_the_option_that_reads_it():
    assert "Set `escape`" in load(text("n", "\\N"), column("n", "int"))[1][0]
