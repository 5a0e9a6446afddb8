"""A few days in the life of a home, with every kind of load and repair. Each step may be done twice."""

import random

import polars as pl

from metaflow_dagster import Home
from tests.homes import dimension, reference

_TIMING = ["_inserted", "_last_updated", "_load_id", "_fingerprint", "_row_hash"]
DATASETS = [
    {"dataset": "customers", "path": "in/customer/{date}.csv"},
    {"dataset": "sales", "path": "in/sale/{date}.csv"},
    {"dataset": "products", "path": "in/product/*.csv"},
    {"dataset": "daily", "path": "out/sale/{date}.parquet"},
    {"dataset": "whole", "path": "out/sales.csv"},
]
TABLES = [
    {"table": "stg.customer", "source": "customers", "load": "replace"},
    {"table": "dw.customer", "source": "stg.customer", "deletes": "missing"},
    {"table": "dw.product", "source": "products", "on_drift": "add"},
    {"table": "dw.sale", "source": "sales", "load": "append", "max_rejects": "5"},
    {"table": "lake.daily", "source": "sales", "load": "append", "target": "daily"},
    {"table": "lake.whole", "source": "sales", "load": "consolidate", "target": "whole"},
    {"table": "stg.whole", "source": "lake.whole", "load": "replace"},
]


def write_seeds(home, city="city", product=None):
    customer = dimension("dw.customer", city={"scd": "2", "source": city}, email={"sensitive": "true"})
    sale = dimension(
        "dw.sale",
        key="",
        sold={"type": "date"},
        qty={"type": "int"},
        customer=reference("dw.customer", "customer", as_of="sold"),
        product=reference("dw.product", "product", on_missing="infer"),
    )
    products = dimension("dw.product", **(product or {"price": {"type": "decimal(6,2)"}}))
    ordered = dimension("stg.customer", key="", **{"*": {"type": ""}})  # PostgreSQL keeps no order without a key
    home.seeds(datasets=DATASETS, tables=TABLES, columns=ordered + customer + products + sale)


def deliver(home, day, edition=0):
    pick, date = random.Random(day + 100 * edition).randrange, f"2026-03-{day:02}"
    customers = (
        f"C{n},city{pick(3)},town{pick(3)},c{n}.{pick(2)}@example.org" for n in range(300) if n < 99 or pick(9)
    )
    sales = (f"{date},{pick(9) if n else 'many'},C{pick(99)},P{pick(60)}" for n in range(500))
    products = (f"P{n},{pick(4)}.50" + f",{pick(5)}" * (day > 2) for n in range(40 + day))
    home.deliver(f"in/customer/{date}.csv", " ".join(["code,city,town,email", *customers]))
    home.deliver(f"in/sale/{date}.csv", " ".join(["sold,qty,customer,product", *sales]))
    home.deliver(f"in/product/{day}.csv", " ".join(["code,price" + ",weight" * (day > 2), *products]))


_RENAMED = {"cost": {"type": "decimal(12,4)", "source": "price", "renamed_from": "price"}}


def first_days(home):
    write_seeds(home)
    deliver(home, 1)
    deliver(home, 2)


def new_columns(home):
    write_seeds(home, product=_RENAMED)
    deliver(home, 3)


def new_mapping(home):
    write_seeds(home, city="town", product=_RENAMED)


def correction(home):
    deliver(home, 3, edition=1)
    deliver(home, 4)


def run(path):
    result = Home(path).run()
    assert result.ok, [table for table in result.tables if not table.ok]


def undo(path):
    if Home(path).status("dw.sale").tables[0].last_delivery.endswith("03.csv"):
        Home(path).undo("dw.sale")


def reload(path):
    Home(path).reload(["dw.customer", "lake.daily"])


def erase(path):
    Home(path).erase("dw.customer", "C7")


STEPS = [(first_days, run), (new_columns, run), (None, undo), (new_mapping, reload), (None, erase), (correction, run)]


def content(home):
    """All that a user can see, but for hashes, and the times and numbers of loads. Hidden files count too."""
    with home.loader() as loader:
        warehouse = loader.ledger.warehouse
        names = [name for name in warehouse.tables() if not name.startswith("_mfd.")]
        tables = {
            name: pl.concat(warehouse.query(f"select * from {name}")).drop(_TIMING, strict=False) for name in names
        }
    files = {path.relative_to(home.path).as_posix(): path for path in home.path.glob("out/**/*.*")}
    return {
        **{name: (rows.schema, rows.sort(rows.columns).rows()) for name, rows in tables.items()},
        **{name: path.read_bytes() for name, path in files.items()},
        "rejects": sorted((reject.table, reject.place) for reject in home.rejects()),
        "status": [(table.table, table.state, table.rows) for table in home.status().tables],
    }


def differences(one, other):
    return sorted(name for name in one.keys() | other.keys() if one.get(name) != other.get(name))
