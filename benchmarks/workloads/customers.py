"""Builds the workloads that load customer rows. Most others are variations of these."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from benchmarks.rows import CUSTOMER, changes_on, customers, day, draw
from benchmarks.specs import Check, Files, Job, Seeds, Step, Workload

COLUMNS = ", ".join(CUSTOMER)


def customer_seeds(
    path: str = "{table}/*.csv",
    columns: Mapping[str, str] = CUSTOMER,
    keys: Sequence[str] = ("code",),
    scd: str = "1",
    tables: Sequence[str] = ("customer",),
    **options: str,
) -> Seeds:
    """With no `keys` the tables are plain copies. `options` are cells of tables.csv."""
    rows = [{"column": "sk", "type": "bigint", "key": "surrogate"}] if keys else []
    for name, kind in columns.items():
        rows.append({"column": name, "type": kind} | ({"key": "business"} if name in keys else {"scd": scd}))
    return {
        "datasets": [{"dataset": "feed", "connection": "input", "path": path}],
        "tables": [{"table": f"dw.{table}", "source": "feed", **options} for table in tables],
        "columns": [{"table": "dw.*", **row} for row in rows],
    }


def delivery(query: str, number: int = 0) -> Step:
    return Step((Files(f"customer/{day(number)}.csv", query),))


def holds(query: str, columns: Mapping[str, str] = CUSTOMER) -> tuple[Check, ...]:
    return (Check(f"select {', '.join(columns)} from dw.customer", query),)


def first_load(name: str, title: str, count: int) -> Workload:
    job = Job("type1", ("customer",), CUSTOMER)
    return Workload(name, title, (delivery(customers(count)),), customer_seeds(), holds(customers(count)), job=job)


def snapshot(name: str, title: str, count: int, changed: int = 5) -> Workload:
    first, second = first_load(name, title, count), customers(count, 1, changed=changed)
    return replace(first, steps=(*first.steps, delivery(second, 1)), checks=holds(second))


def versioned_snapshot(name: str, title: str, count: int, values: Mapping[str, str] | None = None) -> Workload:
    """`values` replace those of some columns."""
    first, second = (customers(count, number, values=values) for number in (0, 1))
    closed = customers(count, where=changes_on(1), values=values)
    expected = f"select *, true from ({second}) union all select *, false from ({closed})"
    check = Check(f"select {COLUMNS}, {{current}} from dw.customer", expected)
    steps, job = (delivery(first), delivery(second, 1)), Job("type2", ("customer",), CUSTOMER)
    return Workload(name, title, steps, customer_seeds(scd="2"), (check,), job=job)


def daily_snapshots(name: str, title: str, count: int, days: int) -> Workload:
    """Dated snapshots into a type 2 table, one run for each. It is here for the size that they leave."""
    steps = tuple(delivery(customers(count, number), number) for number in range(days))
    changes = f"select i from range({count} + {{past}} * {count // 100}) t(i) where {{changes}}"
    closed = " union all ".join(changes.format(past=n - 1, changes=changes_on(n)) for n in range(1, days))
    checks = (
        Check(f"select {COLUMNS} from dw.customer where {{current}}", customers(count, days - 1)),
        Check("select substr(code, 2)::bigint from dw.customer where not ({current})", closed),
    )
    seeds = customer_seeds("{table}/{date}.csv", scd="2", deletes="missing")
    return Workload(name, title, steps, seeds, checks, job=Job("type2", ("customer",), CUSTOMER))


def delta(name: str, title: str, count: int) -> Workload:
    """Only the changed rows arrive: 1% of the members, from all over the table."""
    first = first_load(name, title, count)
    changes = customers(count, 1, changed=1, where=f"revision > 0 and i < {count}")
    result = customers(count, 1, changed=1, where=f"i < {count}")
    job = Job("delta", ("customer",), CUSTOMER)
    return replace(first, steps=(*first.steps, delivery(changes, 1)), checks=holds(result), job=job)


def many_tables(name: str, title: str, count: int, loads: int = 1) -> Workload:
    """`count` tables of about 1,000 rows."""
    tables = tuple(f"t{number}" for number in range(count))
    part = {"part": f"'t' || (case when i < {count * 1000} then i % {count} else {draw('table', count)} end)"}
    queries = [customers(count * 1000, number, values=part) for number in range(loads)]
    steps = tuple(Step((Files(f"{{}}/{day(number)}.csv", query),)) for number, query in enumerate(queries))
    check = Check(" union all ".join(f"select {COLUMNS}, '{table}' from dw.{table}" for table in tables), queries[-1])
    return Workload(name, title, steps, customer_seeds(tables=tables), (check,), job=Job("type1", tables, CUSTOMER))


def many_files(name: str, title: str, count: int, rows: int, load: str) -> Workload:
    files = Files("customer/{}.csv", customers(count * rows, values={"part": f"i // {rows}"}))
    seeds, job = customer_seeds(keys=(), load=load), Job("copy", ("customer",), CUSTOMER)
    return Workload(name, title, (Step((files,)),), seeds, holds(customers(count * rows)), job=job)
