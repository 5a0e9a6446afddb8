"""Invented rows as DuckDB queries. Every value follows from the row's number, so any state can be worked out anew."""

from collections.abc import Mapping
from datetime import date, timedelta

SEED = 7
CUSTOMER = {
    "code": "text",
    **dict.fromkeys(["first_name", "last_name", "email", "phone", "street", "city", "segment"], "text"),
    "balance": "decimal(12,2)",
    "joined": "date",
    "visits": "int",
    "active": "boolean",
}


def draw(salt: int | str, limit: int) -> str:
    """A number below `limit` that is fixed for the row `i`."""
    return f"(hash(hash(i + {SEED}) // 1024 + hash('{salt}') // 1024) % {limit})::bigint"


def _pick(salt: str, words: str) -> str:
    return f"{words.split()}[1 + {draw(salt, len(words.split()))}]"


_VALUES = {
    "code": "'C' || lpad(i::text, 9, '0')",
    "first_name": _pick("first", "Ada Bruno Chloé Dev Elif Femi Greta Hiro Inès Jon Kavya Lars Mei Noor Omar Pia"),
    "last_name": _pick("last", "Ash Birch Cole Dun Elm Fair Gold Hart") + " || " + _pick("end", "by ford ley man son"),
    "email": f"'user' || {draw('email', 10**9)} || '@' || " + _pick("host", "example.com example.org example.net"),
    "phone": f"'+1-555-' || lpad({draw('phone', 10**7)}::text, 7, '0')",
    "street": f"(1 + {draw('house', 9999)}) || ' ' || " + _pick("road", "Mill Park High Lake Quay") + " || ' Road'",
    "city": f"'Town ' || (({draw('city', 5000)} + revision) % 5000)",
    "segment": _pick("segment", "retail trade public online"),
    "balance": f"(({draw('balance', 10**7)} + revision)::decimal(12,0) * 0.01)::decimal(12,2)",
    "joined": f"date '2005-01-01' + {draw('joined', 7000)}::int",
    "visits": f"{draw('visits', 1000)}::int",
    "active": f"{draw('active', 10)} > 0",
}


QUOTED_STREET = {"street": f"""{draw("house", 9999)} || ', "Old" Mill' || if(i % 10 = 0, chr(10), ' ') || 'Road'"""}


def day(number: int) -> date:
    return date(2025, 1, 1) + timedelta(number)


def changes_on(number: int, percent: int = 5) -> str:
    """The condition that the row `i` changes on that day."""
    return f"{draw(number, 100)} < {percent}"


def customers(
    count: int, number: int = 0, *, changed: int = 5, where: str = "true", values: Mapping[str, str] | None = None
) -> str:
    """The snapshot of day `number`. Each day changes `changed` percent of the members, adds 1% and shuffles them.

    `where` and `values`, which replaces or adds columns, may use the row's number `i` and its `revision`.
    """
    revision = " + ".join(["0", *(f"({changes_on(past, changed)})::int" for past in range(1, number + 1))])
    columns = ", ".join(f"{value} as {name}" for name, value in {**_VALUES, **(values or {})}.items())
    members = f"select i, {revision} as revision from range({count + number * (count // 100)}) t(i)"
    order = f"order by {draw(f'order {number}', 2**50)}, i" if number else ""
    return f"select {columns} from ({members} {order}) where {where}"


def versions(count: int, days: int) -> str:
    """Every version that the first `days` snapshots hold, with the days that it began and ended."""
    seen = " union all ".join(f"select *, date '{day(n)}' as seen from ({customers(count, n)})" for n in range(days))
    began = f"select * exclude (seen), min(seen)::timestamp as began from ({seen}) group by all"
    return f"select *, lead(began) over (partition by code order by began) as ended from ({began})"
