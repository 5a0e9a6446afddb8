import datetime as dt
from decimal import Decimal

import polars as pl
import pytest

from metaflow_dagster.errors import Held


def test_columns_are_joined_by_name(folder):
    folder.put("1.csv", "id,town\n1,a\n")
    folder.put("2.csv", "Sum;ID\n5;2\n")
    folder.put("3.json", "[]")
    read = folder.read()
    assert [(column.name, column.missing_in) for column in read.columns] == [
        ("id", None),
        ("town", "2.csv"),
        ("Sum", "1.csv"),
    ]
    assert read.rows == [("1", "a", None), ("2", None, "5")]


def test_names_that_differ_only_in_case_stay_apart(folder):
    folder.put("1.csv", "a,A\n1,2\n")
    folder.put("2.csv", "A,a\n4,3\n")
    assert folder.read().rows == [("1", "2"), ("3", "4")]


def test_many_small_files_make_one_chunk_and_keep_their_places(folder):
    for number in range(60):
        folder.put(f"r{number}/a.csv", f'id,v\n{number},"x\ny"\n\n{number},z\nEnd')
    read = folder.read("{region}/*.csv", skip_footer=1)
    assert read.rows == [(str(n), v, f"r{n}") for n in range(60) for v in ("x\ny", "z")]
    assert read.places == [f"r{n}/a.csv:{line}" for n in range(60) for line in (2, 5)]
    with folder.open() as reading:
        assert len(list(reading.chunks())) == 1


def test_an_open_quote_does_not_run_into_the_next_file(folder):
    folder.put("1.csv", 'a,b\n1,"x\n')
    folder.put("2.csv", 'a,b\n2,5"\n')
    read = folder.read()
    assert (read.rows[1], list(read.problems)) == (("2", '5"'), ["1.csv:2"])


def test_each_file_has_its_own_encoding(folder):
    for number, encoding in enumerate(["cp1252", "utf-8", "utf-16"]):
        folder.put(f"{number}.csv", "a\nMüller\n".encode(encoding))
    assert folder.read().rows == [("Müller",)] * 3


@pytest.mark.parametrize(
    "first, second, kind, values",
    [
        (pl.Series([1], dtype=pl.Int32), pl.Series([2**40]), "bigint", [1, 2**40]),
        (pl.Series([1]), pl.Series([Decimal("0.25")], dtype=pl.Decimal(4, 2)), "decimal(21,2)", [1, Decimal("0.25")]),
        (pl.Series([2**60 + 1]), pl.Series([0.5]), "None", [str(2**60 + 1), "0.5"]),
    ],
)
def test_types_that_differ_lose_nothing(folder, first, second, kind, values):
    first.to_frame("v").write_parquet(folder.root / "1.parquet")
    second.to_frame("v").write_parquet(folder.root / "2.parquet")
    read = folder.read()
    assert (str(read.columns[0].type), [value for (value,) in read.rows]) == (kind, values)


def test_typed_numbers_beside_text_take_its_decimal_mark(folder):
    folder.put("1.csv", "v\n1,5\n")
    pl.DataFrame({"v": [1.234]}).write_parquet(folder.root / "2.parquet")
    folder.put("3.jsonl", '{"v": 2.345}')
    read = folder.read(decimal=",")
    assert (read.rows, read.columns[0].canonical) == ([("1,5",), ("1,234",), ("2,345",)], False)


def test_a_path_never_replaces_a_data_column(folder):
    folder.put("north/2026-03-01.csv", "Region,date\nsouth,today\n")
    read = folder.read("{region}/{date}.csv")
    assert read.names == ["Region", "date", "Region", "date"]
    assert [column.origin for column in read.columns] == ["data", "data", "parameter", "date"]
    assert read.rows == [("south", "today", "north", dt.date(2026, 3, 1))]


def test_a_date_with_a_time(folder):
    folder.put("20260301T0930.csv", "a\n1\n")
    read = folder.read("{date:%Y%m%dT%H%M}.csv")
    assert (str(read.columns[1].type), read.rows) == ("timestamp", [("1", dt.datetime(2026, 3, 1, 9, 30))])


@pytest.mark.parametrize("clock", ["%-H", "%-H.%-M", "%-I.%p"])
def test_a_time_without_leading_zeros_is_kept_too(folder, clock):
    written = {"%-H": "9", "%-H.%-M": "9.0", "%-I.%p": "9.AM"}[clock]
    folder.put(f"2026-03-01_{written}.csv", "a\n1\n")
    assert folder.read(f"{{date:%Y-%m-%d_{clock}}}.csv").rows == [("1", dt.datetime(2026, 3, 1, 9))]


def test_locating_before_reading_and_reading_twice(folder):
    folder.put("1.jsonl", '\n{"a": 1}')
    folder.put("2.jsonl", '{"a": 2}')
    with folder.open() as reading:
        assert reading.locate([1, 0]) == ["2.jsonl:1", "1.jsonl:2"]
        assert pl.concat(reading.chunks()).rows() == [(0, "1"), (1, "2")]


def test_a_name_that_tells_no_format(folder):
    with pytest.raises(Held, match="Set format for 'feed'"):
        folder.one("a\n1\n", "a.dat")
    assert folder.read(format="csv").rows == [("1",)]
