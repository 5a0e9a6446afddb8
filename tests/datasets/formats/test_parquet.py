import datetime as dt
from decimal import Decimal

import duckdb
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from metaflow_dagster.datasets.formats.parquet import FRAME_BYTES
from metaflow_dagster.errors import Held


@pytest.mark.parametrize(
    "dtype, written, kind, value",
    [
        (pl.String, "", "text", ""),
        (pl.Categorical, " a", "text", " a"),
        (pl.Int8, 5, "int", 5),
        (pl.UInt64, 2**64 - 1, "decimal(20,0)", Decimal(2**64 - 1)),
        (pl.Float32, 0.1, "double", 0.1),
        (pl.Decimal(9, 2), Decimal("1.50"), "decimal(9,2)", Decimal("1.50")),
        (pl.Datetime("ms"), dt.datetime(9999, 12, 31), "timestamp", dt.datetime(9999, 12, 31)),
        (pl.Duration, dt.timedelta(hours=1), "text", "PT1H"),
        (pl.Null, None, "text", None),
        (pl.List(pl.Float64), [1.5, None, float("nan")], "text", '[1.5,null,"NaN"]'),
        (pl.List(pl.List(pl.String)), [[], ['"']], "text", r'[[],["\""]]'),
        (pl.List(pl.Struct({"b": pl.Binary})), [{"b": b"\xff"}, None], "text", '[{"b":"0xff"},null]'),
        (pl.List(pl.Int64), [], "text", "[]"),
    ],
)
def test_types(folder, dtype, written, kind, value):
    pl.DataFrame({"*": pl.Series([written, None], dtype=dtype)}).write_parquet(folder.root / "a[1].parquet")
    read = folder.read()
    assert (read.names, str(read.columns[0].type), read.rows) == (["*"], kind, [(value,), (None,)])


def test_structs_get_dotted_names(folder):
    pl.DataFrame({"at": [{"x": 1, "y": {"z": "a"}}, None]}).write_parquet(folder.root / "a.parquet")
    read = folder.read()
    assert (read.names, read.rows) == (["at.x", "at.y.z"], [(1, "a"), (None, None)])
    assert read.places == ["a.parquet:1", "a.parquet:2"]


@pytest.mark.parametrize("content", [b"", b"PAR1 cut short"])
def test_a_damaged_file(folder, content):
    with pytest.raises(Held, match=r"a\.parquet: this cannot be read as Parquet"):
        folder.one(content, "a.parquet")


def test_spark_times_keep_any_year(folder):
    times = [dt.datetime(9999, 12, 31, 1, 2, 3, 4), dt.datetime(1, 1, 1)]
    table = pa.table({"at": times, "AT": [{"x": time} for time in times], "f": pa.array([0.1, None], pa.float32())})
    pq.write_table(table, folder.root / "a[1].parquet", use_deprecated_int96_timestamps=True)
    read = folder.read()
    assert (read.names, read.rows) == (["at", "AT.x", "f"], [(times[0], times[0], 0.1), (times[1], times[1], None)])


def test_each_of_several_files_is_read_by_its_own_types_and_a_damaged_one_is_named(folder):
    times = [dt.datetime(2026, 1, 1), dt.datetime(9999, 12, 31)]
    pq.write_table(pa.table({"at": times[:1]}), folder.root / "a[1].parquet")
    pq.write_table(pa.table({"at": times[1:]}), folder.root / "b*.parquet", use_deprecated_int96_timestamps=True)
    pq.write_table(pa.table({"at": times[:1]}).slice(0, 0), folder.root / "c.parquet")
    assert folder.read().rows == [(time,) for time in times]
    (folder.root / "c.parquet").write_bytes(b"PAR1 cut short")
    with pytest.raises(Held, match=r"c\.parquet: this cannot be read as Parquet"):
        folder.read()


ID = "225a77c0-a213-462e-b3e5-6643b0278624"


@pytest.mark.parametrize(
    "sql, kind, value",
    [
        (f"'{ID}'::uuid", "uuid", ID),
        (f"['{ID}'::uuid]", "text", f'["{ID}"]'),
        ("""'{"a": 1.50}'::json""", "text", '{"a": 1.50}'),
        ("map {1: ['x'], 2: null}", "text", '{"1":["x"],"2":null}'),
        ("interval '1 month 2 days 3 seconds'", "text", "1 month 2 days 00:00:03"),
        ("{'a': 1}::variant", "text", '{"a":1}'),
    ],
)
def test_logical_types(folder, sql, kind, value):
    duckdb.sql(f"select {sql} as v").write_parquet(str(folder.root / "a.parquet"))
    read = folder.read()
    assert (str(read.columns[0].type), read.rows) == (kind, [(value,)])


def test_a_wide_decimal_keeps_every_digit(folder):
    digits = "1234567890" * 4 + "1.25"
    table = pa.table({"n": [1, 2], "wide": pa.array([Decimal(digits), None], pa.decimal256(50, 2))})
    pq.write_table(table, folder.root / "a.parquet")
    assert folder.read().rows == [(1, digits), (2, None)]


def repeated(folder, rows, **others):
    text = pa.DictionaryArray.from_arrays(pa.array([0] * rows, pa.int32()), pa.array(["x" * 100_000]))
    table = pa.table({"text": text, **{name: [value] * rows for name, value in others.items()}})
    options = {"compression": "zstd", "store_schema": False, "use_deprecated_int96_timestamps": True}
    pq.write_table(table, folder.root / "a.parquet", **options)


@pytest.mark.parametrize("others", [{}, {"at": dt.datetime(2026, 1, 1)}])
def test_a_tiny_file_of_long_texts_is_refused(folder, others):
    repeated(folder, 50_000, **others)
    with pytest.raises(Held, match="more than 1 GiB"):
        folder.read()


def test_long_texts_come_in_chunks_of_bounded_size(folder):
    repeated(folder, 5_000)
    with folder.open() as reading:
        heights = [chunk.height for chunk in reading.chunks()]
    assert sum(heights) == 5_000 and max(heights) * 100_000 < 2 * FRAME_BYTES
