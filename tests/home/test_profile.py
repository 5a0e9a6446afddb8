import uuid
from datetime import date
from decimal import Decimal

import polars as pl
import pytest

from metaflow_dagster.frames.dtypes import dtype_of
from metaflow_dagster.home.profile import profile
from metaflow_dagster.metadata.column_types import parse_type
from metaflow_dagster.metadata.settings import Settings
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.warehouse import open_warehouse
from metaflow_dagster.warehouse.schema_changes import CreateTable
from tests.homes import WAREHOUSES

LOW, HIGH = str(uuid.UUID(int=1)), str(uuid.UUID(int=2))
COLUMNS = {
    'A "b" %s': ("text", ["x", "y", None]),
    "amount": ("decimal(5,2)", [Decimal("1.50"), Decimal("1.50"), Decimal("-2.25")]),
    "flag": ("boolean", [True, False, None]),
    "day": ("date", [date(9999, 12, 31), None, None]),
    "id": ("uuid", [HIGH, LOW, LOW]),
    "blob": ("binary", [b"a", b"b", None]),
    "phone_home": ("text", ["1", "2", "3"]),
    **{f"c{n}": ("int", [n, n + 1, None]) for n in range(30)},
}


@pytest.fixture(params=WAREHOUSES)
def url(request, tmp_path):
    with WAREHOUSES[request.param]() as url:
        yield url or f"duckdb:///{(tmp_path / 'w.duckdb').as_posix()}"


def test_every_type_is_profiled_and_sensitive_columns_are_masked(url, tmp_path):
    settings = Settings(tmp_path, url, "", audit_columns={"load_id": "c0"})
    warehouse = open_warehouse(settings, print)
    types = {name: parse_type(kind) for name, (kind, _) in COLUMNS.items()}
    rows = pl.DataFrame([pl.Series(name, values, dtype_of(types[name])) for name, (_, values) in COLUMNS.items()])
    with warehouse.transaction():
        warehouse.alter(CreateTable("dw.My.Part", types))
        warehouse.insert("dw.My.Part", rows)
    columns = profile(warehouse, settings, TableSpec("dw.my.part"), lambda name: name.startswith("phone"))
    warehouse.close()
    assert [(column.nulls, column.distinct, column.low, column.high) for column in columns] == [
        (1, 2, "x", "y"),
        (0, 2, Decimal("-2.25"), Decimal("1.50")),
        (1, 2, False, True),
        (2, 1, date(9999, 12, 31), date(9999, 12, 31)),
        (0, 2, LOW, HIGH),
        (1, 2, None, None),
        (0, 3, "***", "***"),
        *((1, 2, n, n + 1) for n in range(1, 30)),
    ]
