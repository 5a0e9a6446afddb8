"""The workloads that the peers run too. `million` is a million at full scale."""

from dataclasses import replace

from benchmarks.rows import CUSTOMER
from benchmarks.specs import Job, Workload
from benchmarks.workloads.customers import (
    customer_seeds,
    delta,
    first_load,
    many_files,
    many_tables,
    snapshot,
    versioned_snapshot,
)

_EVERY_TOOL = ("mfd", "sql", "dlt", "dbt", "sqlmesh")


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


def sources(million: int) -> list[Workload]:
    files = many_files("consolidate", "2,000 small files consolidated", million // 500, 100, "consolidate")
    return [
        _from_postgres(first_load("source-1m", "1M rows from PostgreSQL", million)),
        _from_postgres(many_tables("source-tables", "200 small tables from PostgreSQL", max(2, million // 5000))),
        replace(files, tools=("mfd", "sql", "dlt")),
    ]


def postgres(million: int) -> list[Workload]:
    workloads = [
        first_load("pg-first-1m", "Into PostgreSQL: 1M rows, first load", million),
        snapshot("pg-type1-1m", "Into PostgreSQL: 1M snapshot, type 1", million),
        delta("pg-delta-10m", "Into PostgreSQL: 1% delta into 10M", 10 * million),
    ]
    return [replace(each, tools=("mfd", "dlt", "dbt"), postgres_warehouse=True) for each in workloads]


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
