"""Changes that are read from PostgreSQL's log. The server needs wal_level=logical and wal2json."""

from benchmarks.rows import CUSTOMER, customers
from benchmarks.specs import Check, Job, Workload
from benchmarks.workloads.customers import COLUMNS, customer_seeds, delivery

_PER_TRANSACTION = 1000


def logged(million: int) -> list[Workload]:
    return [logged_changes("log-1m", "1M changes from PostgreSQL's log, type 1", million)]


def logged_changes(name: str, title: str, count: int) -> Workload:
    """A table of half as many rows gets 20% inserts, 70% updates and 10% deletes."""
    rows, fifth, others = count // 2, count // 5, ", ".join(list(CUSTOMER)[1:])
    changes = (
        _in_transactions(f"insert into customer select 'N' || code, {others} from customer", 0, fifth),
        _in_transactions("update customer set visits = visits + 1", 0, rows),
        _in_transactions("update customer set city = 'New ' || city", 0, fifth),
        _in_transactions("delete from customer", 2 * fifth, rows),
    )
    expected = (
        f"select * replace ('N' || code as code) from ({customers(fifth)}) union all "
        f"select * replace (if(substr(code, 2)::int < {fifth}, 'New ' || city, city) as city, visits + 1 as visits) "
        f"from ({customers(2 * fifth)})"
    )
    check = Check(f"select {COLUMNS} from dw.customer where {{current}}", expected)
    step, seeds = delivery(customers(rows)), customer_seeds("public.{table}", changes="log")
    job, tools = Job("log", ("customer",), CUSTOMER), ("mfd", "singer")
    return Workload(
        name, title, (step, step), seeds, (check,), job=job, tools=tools, postgres_source=True, logged=changes
    )


def _in_transactions(statement: str, first: int, end: int) -> str:
    low, high = (f"'C' || lpad({n}::text, 9, '0')" for n in ("n", f"least(n + {_PER_TRANSACTION}, {end})"))
    body = f"{statement} where code >= {low} and code < {high}; commit;"
    return f"do $$ begin for n in {first}..{end - 1} by {_PER_TRANSACTION} loop {body} end loop; end $$"
