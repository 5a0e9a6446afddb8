"""The workloads that the peers run too. `million` is a million at full scale."""

from dataclasses import replace

from benchmarks.rows import CUSTOMER, QUOTED_STREET, customers, day, draw
from benchmarks.specs import Files, Job, Step, Workload
from benchmarks.tools import PROGRAMS
from benchmarks.workloads.customers import (
    customer_seeds,
    daily_snapshots,
    delta,
    first_load,
    holds,
    many_files,
    many_tables,
    snapshot,
    versioned_snapshot,
)

_EVERY_TOOL = ("mfd", "sql", "dlt", "dbt", "sqlmesh")
_DISTINCT = {
    name: f"left(md5(i || '{name}'), 8 + {draw(name, 12)})" for name in ("first_name", "last_name", "street", "segment")
}


def core(million: int) -> list[Workload]:
    tables = max(2, million // 10_000)
    workloads = [
        first_load("first-1m", "1M rows, first load", million),
        snapshot("type1-1m", "1M snapshot, type 1", million),
        versioned_snapshot("type2-1m", "1M snapshot, type 2", million),
        many_tables("tables-first", "100 small tables, first load", tables),
        many_tables("tables-second", "100 small tables, second load", tables, loads=2),
    ]
    return [replace(each, tools=_EVERY_TOOL) for each in workloads]


def large(million: int) -> list[Workload]:
    workloads = [
        first_load("first-10m", "10M rows, first load", 10 * million),
        versioned_snapshot("type2-10m", "10M snapshot, type 2", 10 * million),
        delta("delta-10m", "1% delta into 10M, type 1", 10 * million),
    ]
    return [replace(each, tools=_EVERY_TOOL) for each in workloads]


def snapshots(million: int) -> list[Workload]:
    """The type 2 snapshot of `core`, with other files and other rows."""
    workloads = [
        _with_export_time(versioned_snapshot("type2-unmapped", "1M snapshot, with an export time", million)),
        versioned_snapshot("type2-quoted", "1M snapshot, with quoted fields", million, QUOTED_STREET),
        _as_parquet(versioned_snapshot("type2-parquet", "1M snapshot, as Parquet", million)),
        versioned_snapshot("type2-distinct", "1M snapshot, every text distinct", million, _DISTINCT),
    ]
    return [replace(each, tools=_EVERY_TOOL) for each in workloads]


def size(million: int) -> list[Workload]:
    thirty = daily_snapshots("thirty-days", "The last of 30 daily 1M snapshots, type 2", million, 30)
    return [replace(thirty, tools=_EVERY_TOOL)]


def _with_export_time(workload: Workload) -> Workload:
    """Adds a column that changes in every row, and that no tool loads."""
    assert workload.job
    stamped = "select *, timestamp '{} 03:00' as exported from ({})"
    files = (step.files[0] for step in workload.steps)
    steps = (Step((replace(each, query=stamped.format(day(n), each.query)),)) for n, each in enumerate(files))
    return replace(workload, steps=tuple(steps), job=replace(workload.job, unmapped={"exported": "text"}))


def _as_parquet(workload: Workload) -> Workload:
    assert workload.job
    files = (step.files[0] for step in workload.steps)
    steps = tuple(Step((Files(each.name.replace(".csv", ".parquet"), each.query),)) for each in files)
    seeds = customer_seeds("{table}/*.parquet", scd="2")
    return replace(workload, steps=steps, seeds=seeds, job=replace(workload.job, extension="parquet"))


def sources(million: int) -> list[Workload]:
    files = many_files("consolidate", "2,000 small files consolidated", million // 500, 100, "consolidate")
    return [
        _from_postgres(first_load("source-1m", "1M rows from PostgreSQL", million)),
        _from_postgres(many_tables("source-tables", "200 small tables from PostgreSQL", max(2, million // 5000))),
        replace(files, tools=("mfd", "sql", "dlt")),
        _from_python("python-1m", "1M rows of Arrow data from Python", million),
    ]


def postgres(million: int) -> list[Workload]:
    workloads = [
        first_load("pg-first-1m", "Into PostgreSQL: 1M rows, first load", million),
        snapshot("pg-type1-1m", "Into PostgreSQL: 1M snapshot, type 1", million),
        delta("pg-delta-10m", "Into PostgreSQL: 1% delta into 10M", 10 * million),
    ]
    return [replace(each, tools=("mfd", "dlt", "dbt"), postgres_warehouse=True) for each in workloads]


def _from_python(name: str, title: str, count: int) -> Workload:
    """Both tools copy what one function yields, and learn the columns from it."""
    seeds = {
        "datasets": [{"dataset": "feed", "path": f"{PROGRAMS / 'arrow_source.py'}:for_mfd"}],
        "tables": [{"table": "dw.customer", "source": "feed", "load": "replace"}],
    }
    steps, job = (Step((Files("customer/all.parquet", customers(count)),)),), Job("arrow", ("customer",), CUSTOMER)
    return Workload(name, title, steps, seeds, holds(customers(count)), job=job, tools=("mfd", "dlt"))


def _from_postgres(workload: Workload) -> Workload:
    """Both tools copy the tables whole, and learn the columns from the source."""
    assert workload.job
    seeds = customer_seeds("public.{table}", tables=workload.job.tables, load="replace")
    return replace(
        workload,
        seeds={name: seeds[name] for name in ("datasets", "tables")},
        job=Job("copy", workload.job.tables, CUSTOMER),
        tools=("mfd", "dlt"),
        postgres_source=True,
    )
