"""Builds the workloads that load facts with references."""

from benchmarks.rows import day, draw
from benchmarks.specs import Check, Files, Job, Seeds, Step, Workload

_DAYS_PER_VERSION = 100
_SALE = {"id": "bigint", "sold_on": "date", "amount": "decimal(12,2)"}


def facts(name: str, title: str, count: int, references: int, versions: int = 1) -> Workload:
    """Dimensions with one member per 50 facts are set up. With several `versions`, references are as of the sale."""
    tables, members = tuple(f"d{number}" for number in range(references)), max(1, count // 50)
    dimensions = Step(tuple(Files(f"{table}/all.csv", _dimension(members, versions)) for table in tables))
    sales = _sales(count, tables, members, versions)
    steps = dimensions, Step((Files("sale/all.csv", sales),))
    job = Job("facts", tables, _SALE | dict.fromkeys(tables, "text"))
    return Workload(name, title, steps, _seeds(tables, versions > 1), (_check(sales, tables),), job=job)


def _dimension(members: int, versions: int) -> str:
    since = f"date '{day(0)}' + (v * {_DAYS_PER_VERSION})::int"
    return (
        f"select 'M' || i as code, v::int as tier, {since} as since from range({members}) t(i), range({versions}) u(v)"
    )


def _sales(count: int, tables: tuple[str, ...], members: int, versions: int) -> str:
    sold_on = f"date '{day(0)}' + {draw('sold', versions * _DAYS_PER_VERSION)}::int"
    amount = f"({draw('amount', 10**5)}::decimal(12,0) * 0.01)::decimal(12,2)"
    codes = ", ".join(f"'M' || {draw(table, members)} as {table}" for table in tables)
    return f"select i as id, {sold_on} as sold_on, {amount} as amount, {codes} from range({count}) t(i)"


def _check(sales: str, tables: tuple[str, ...]) -> Check:
    """A version's tier is its number, so the right one follows from the sale's date by division."""
    found = ", ".join(f"{table}.code, {table}.tier" for table in tables)
    joins = " ".join(f"left join dw.{table} on {table}.sk = sale.{table}_key" for table in tables)
    expected = ", ".join(f"{table}, (sold_on - date '{day(0)}') // {_DAYS_PER_VERSION}" for table in tables)
    return Check(
        f"select id, sold_on, amount, {found} from dw.sale {joins}",
        f"select id, sold_on, amount, {expected} from ({sales})",
    )


def _seeds(tables: tuple[str, ...], versioned: bool) -> Seeds:
    changed_at, as_of, scd = ("since", "sold_on", "2") if versioned else ("", "", "1")
    return {
        "datasets": [{"dataset": "feed", "connection": "input", "path": "{table}/*.csv"}],
        "tables": [
            *({"table": f"dw.{table}", "source": "feed", "changed_at": changed_at} for table in tables),
            {"table": "dw.sale", "source": "feed", "load": "append"},
        ],
        "columns": [
            {"table": "dw.d*", "column": "sk", "type": "bigint", "key": "surrogate"},
            {"table": "dw.d*", "column": "code", "type": "text", "key": "business"},
            {"table": "dw.d*", "column": "tier", "type": "int", "scd": scd},
            *({"table": "dw.sale", "column": name, "type": kind} for name, kind in _SALE.items()),
            *(
                {
                    "table": "dw.sale",
                    "column": f"{table}_key",
                    "source": table,
                    "references": f"dw.{table}",
                    "as_of": as_of,
                }
                for table in tables
            ),
        ],
    }
