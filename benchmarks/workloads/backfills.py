"""Many dated files at once: their first load, and their reload."""

from dataclasses import replace

from benchmarks.rows import customers, day
from benchmarks.specs import Check, Files, Step, Workload
from benchmarks.workloads.customers import customer_seeds


def backfills(million: int) -> list[Workload]:
    workloads = []
    for days in (50, 500):
        first = _snapshots(f"backfill-{days}", f"{days} dated snapshots of 10k rows, type 2", days, million // 100)
        again = (*first.steps, replace(first.steps[0], command=("mfd", "reload", "dw.customer")))
        title, says = f"`reload` of those {days}", (rf"{days} loads",)
        workloads += [
            first,
            replace(first, name=f"reload-{days}", title=title, steps=again, says=says, base=first.name),
        ]
    return workloads


def _snapshots(name: str, title: str, days: int, members: int) -> Workload:
    """Each member's row changes every ten days."""
    values = {"code": f"'C' || i % {members}", "part": f"date '{day(0)}' + (i // {members})::int"}
    values["visits"] = f"((i // {members} + i % 10) // 10)::int"
    query = f"select code, visits, part from ({customers(days * members, values=values)})"
    check = Check(
        "select code, visits, _valid_from::date from dw.customer",
        f"select code, visits, min(part) from ({query}) group by all",
    )
    seeds = customer_seeds("{table}/{date}.csv", {"code": "text", "visits": "int"}, scd="2", deletes="missing")
    return Workload(name, title, (Step((Files("customer/{}.csv", query),)),), seeds, (check,))
