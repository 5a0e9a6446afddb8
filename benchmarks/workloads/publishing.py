"""Workloads that end in a Delta table. We load the warehouse and then publish; dlt writes only the Delta table."""

from dataclasses import replace

from benchmarks.rows import CUSTOMER, customers
from benchmarks.specs import Job, Workload
from benchmarks.workloads.customers import customer_seeds, delivery, first_load, holds, snapshot


def publishing(million: int) -> list[Workload]:
    workloads = [
        first_load("publish-1m", "To Delta: 1M rows, first load", million),
        snapshot("publish-type1-1m", "To Delta: 1M snapshot, type 1", million),
        _added("publish-onto-1m", "To Delta: 10,000 rows onto 1M", million, million // 100),
        _added("publish-onto-10m", "To Delta: 10,000 rows onto 10M", 10 * million, million // 100),
    ]
    return list(map(_to_delta, workloads))


def _added(name: str, title: str, count: int, added: int) -> Workload:
    steps = delivery(customers(count)), delivery(customers(count + added, where=f"i >= {count}"), 1)
    seeds, job = customer_seeds(keys=(), load="append"), Job("append", ("customer",), CUSTOMER)
    return Workload(name, title, steps, seeds, holds(customers(count + added)), job=job)


def _to_delta(workload: Workload) -> Workload:
    assert workload.job
    lake = {"dataset": "lake", "path": "lake/{schema}/{table}", "format": "delta"}
    seeds = {
        **workload.seeds,
        "datasets": [*workload.seeds["datasets"], lake],
        "tables": [{**table, "publish": "lake"} for table in workload.seeds["tables"]],
    }
    return replace(workload, seeds=seeds, job=replace(workload.job, to_delta=True), tools=("mfd", "dlt"))
