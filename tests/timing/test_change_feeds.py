from datetime import datetime, time

import polars as pl
import pytest

from metaflow_dagster.conform.conversion import Conversion
from metaflow_dagster.conform.converter import convert
from metaflow_dagster.conform.scalar import convert_value
from metaflow_dagster.errors import MetadataError
from metaflow_dagster.metadata.column_types import TIME, TIMESTAMP
from tests.homes import dimension

TEN = datetime(2026, 3, 1, 10)
BERLIN = {"timezone": "Europe/Berlin"}


def feed(home, name, rows):
    home.put(name, "seq,op,code,town,at\n" + "".join(f"{row},2026-03-01 10:00:00\n" for row in rows.split()))


def with_sequence(home, sequence="seq"):
    home.one_table(dimension(town={"scd": "2"}), changed_at="at", sequence=sequence, deletes="op = 'D'")


def test_a_sequence_orders_one_moment_within_a_file_and_across_files(any_home):
    with_sequence(any_home)
    feed(any_home, "in/a.csv", "10,U,A,Rye 9,I,A,Ely 1,I,B,Ayr 2,D,B, 7,I,C,Ayr 7,I,C,Ayr")
    any_home.load()
    assert any_home.rows("code, town", "dw.part_current") == [("A", "Rye"), ("C", "Ayr")]
    feed(any_home, "in/b.csv", "9,I,A,Ely 3,I,B,Ely 6,D,C,")
    any_home.load()
    assert any_home.rows("code, town") == [("A", "Rye"), ("B", "Ely"), ("C", "Ayr")]
    any_home.undo("dw.part")
    any_home.reload("dw.part")
    assert any_home.rows("code, town", "dw.part_current") == [("A", "Rye"), ("C", "Ayr")]


def test_the_hold_on_tied_rows_names_sequence_and_that_mends_it(any_home):
    with_sequence(any_home, "")
    feed(any_home, "in/a.csv", "0x01,I,A,Ayr")
    any_home.load()
    feed(any_home, "in/b.csv", "0x1A,U,A,Rye 0x0F,U,A,Ely")
    assert "no `sequence`" in any_home.held()
    with_sequence(any_home)
    any_home.load()
    assert any_home.rows("town") == [("Rye",)]


@pytest.mark.parametrize("rows", [",I,A,Ayr", "-1,I,A,Ayr", "1.5,I,A,Ayr", "1,I,A,Ayr 01,U,A,Ely"])
def test_a_sequence_that_gives_no_order_makes_a_bad_row(home, rows):
    with_sequence(home)
    feed(home, "in/a.csv", rows)
    assert "sequence" in home.held()


def test_a_sequence_needs_changed_at(home):
    home.one_table(dimension(), sequence="seq")
    with pytest.raises(MetadataError, match="Set 'changed_at'"):
        home.validate()


@pytest.mark.parametrize(
    ("value", "cells"),
    [
        ("1772359200", {"source": "ts", "format": "epoch_s"}),
        ("2026-03-01T11:00:00.0000009", {"source": "ts"}),
        ("1772359200000", {"expression": "epoch_ms(cast(ts as bigint))"}),
        ("1772359200000", {"expression": "epoch_ms(cast(ts as bigint)) at time zone 'UTC'"}),
        ("1772359140000", {"expression": "cast(epoch_ms(cast(ts as bigint)) + interval 1 minute as timestamp)"}),
        ("1772359200000000", {"expression": "make_timestamp(cast(ts as bigint))"}),
        ("1772359200000", {"expression": "coalesce(epoch_ms(try_cast(ts as bigint)), try_cast(ts as timestamp))"}),
        (
            "2026-03-01T11:00:00",
            {"expression": "coalesce(epoch_ms(try_cast(ts as bigint)), try_cast(ts as timestamp))"},
        ),
    ],
)
def test_changed_at_names_a_mapped_column_and_an_epoch_is_not_shifted(home, value, cells):
    columns = dimension(town={"scd": "2"}, stamp={"type": "timestamp", **cells})
    home.one_table(columns, dataset=BERLIN, changed_at="stamp")
    home.load("in/1.csv", f"code,town,ts A,Ayr,{value}")
    assert home.rows("_valid_from, stamp") == [(TEN, TEN)]


@pytest.mark.parametrize(
    ("text", "kind", "formats", "expected"),
    [
        ("1772359200.25", TIMESTAMP, ("epoch_s",), TEN.replace(microsecond=250_000)),
        ("1772359200.0000019", TIMESTAMP, ("epoch_s",), TEN.replace(microsecond=1)),
        ("1772359200001.5", TIMESTAMP, ("%d.%m.%Y", "epoch_ms"), TEN.replace(microsecond=1500)),
        ("1772359200000001", TIMESTAMP, ("epoch_us",), TEN.replace(microsecond=1)),
        ("-1000", TIMESTAMP, ("epoch_ms",), datetime(1969, 12, 31, 23, 59, 59)),
        ("1960-03-01 10:00:00.9999999Z", TIMESTAMP, (), datetime(1960, 3, 1, 10, 0, 0, 999_999)),
        ("1.3.2026 11:00:00.1234567", TIMESTAMP, ("epoch_s", "%d.%m.%Y %H:%M:%S.%f"), TEN.replace(microsecond=123456)),
        ("10:00:00.1234567", TIME, (), time(10, 0, 0, 123_456)),
    ],
)
def test_a_column_and_a_single_value_are_read_alike(text, kind, formats, expected):
    conversion = Conversion(kind, formats, **BERLIN)
    assert convert(pl.Series([text]), conversion).values.to_list() == [expected]
    assert convert_value(text, conversion) == expected


@pytest.mark.parametrize(("dtype", "kind"), [(pl.Datetime("ns"), TIMESTAMP), (pl.Time, TIME)])
def test_typed_nanoseconds_are_cut_except_in_a_key(dtype, kind):
    values = pl.Series([1999]).cast(dtype)
    assert convert(values, Conversion(kind)).values[0].microsecond == 1
    assert convert(values, Conversion(kind, keeps_digits=True)).failures.height == 1


def test_a_count_in_the_wrong_unit_is_bad():
    assert convert(pl.Series([1772359200000]), Conversion(TIMESTAMP, ("epoch_s",))).failures.height == 1


def test_a_key_is_never_cut(home):
    columns = dimension()
    columns[1]["type"] = "timestamp"
    home.one_table(columns)
    assert "past the microsecond" in home.held("in/1.csv", "code 2026-03-01T10:00:00.1234567")
