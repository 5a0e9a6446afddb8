import datetime as dt
from decimal import Decimal

import polars as pl
import pytest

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
