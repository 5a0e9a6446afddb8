"""Other shapes of data and other commands, each at two sizes, to show what grows faster than its input."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from benchmarks.rows import CUSTOMER, QUOTED_STREET, customers, day, draw
from benchmarks.specs import Check, Files, Step, Workload
from benchmarks.workloads.customers import COLUMNS, customer_seeds, delivery, first_load, holds, snapshot
from benchmarks.workloads.facts import facts
from benchmarks.workloads.variants import saved_as

_WIDE = {f"x{n}": f"'v' || {draw(f'x{n}', 1000)}" if n % 2 else f"{draw(f'x{n}', 1000)}::int" for n in range(288)}
_WIDE_TYPES = {f"x{n}": "text" if n % 2 else "int" for n in range(288)}
_LONG = {"note": "array_to_string([md5(i || '-' || n) for n in range(300)], ' ')"}
_KEY_PARTS = {"region": "(i % 100)::int", "branch": "'B' || i // 100 % 100", "number": "i // 10000"}


def shapes(million: int) -> list[Workload]:
    workloads = []
    for name, (title, build) in _SHAPES.items():
        workloads.append(replace(build(million // 10), name=f"{name}-tenth", title=f"{title}, a tenth", base=None))
        workloads.append(replace(build(million), name=name, title=title, base=f"{name}-tenth"))
    return workloads


def _with(
    count: int, values: Mapping[str, str], types: Mapping[str, str], keys: Sequence[str] = ("code",), loads: int = 1
) -> Workload:
    """Customers with other or further columns."""
    queries, columns = [customers(count, number, values=values) for number in range(loads)], {**CUSTOMER, **types}
    steps = tuple(delivery(query, number) for number, query in enumerate(queries))
    return Workload("", "", steps, customer_seeds(columns=columns, keys=keys), holds(queries[-1], columns))


def _daily(count: int) -> Workload:
    """Each file changes 100 of 1,000 members, so each member gets a version every ten days."""
    days = max(2, round(365 * count / 1_000_000))
    values = {"code": "'C' || i % 1000", "visits": "i::int", "part": f"date '{day(0)}' + (i // 100)::int"}
    query = customers(days * 100, values=values)
    check = Check(f"select {COLUMNS}, _valid_from::date from dw.customer", query)
    seeds = customer_seeds("{table}/{date}.csv", scd="2")
    return Workload("", "", (Step((Files("customer/{}.csv", query),)),), seeds, (check,))


def _deep(count: int) -> Workload:
    """The history deepens with the size. The timed delivery puts a version between every two stored ones."""
    members = min(5000, count // 2)
    values = {"code": f"'C' || i % {members}", "visits": "i::int", "since": f"date '{day(0)}' + (i // {members})::int"}
    steps = tuple(delivery(customers(count, values=values, where=f"i // {members} % 2 = {n}"), n) for n in (0, 1))
    expected = f"select *, lead(since) over (partition by code order by since) from ({customers(count, values=values)})"
    check = Check(f"select {COLUMNS}, _valid_from::date, _valid_to::date from dw.customer", expected)
    return Workload("", "", steps, customer_seeds(scd="2", changed_at="since"), (check,))


def _plan(count: int) -> Workload:
    loaded = snapshot("", "", count)
    steps = loaded.steps[0], replace(loaded.steps[1], command=("mfd", "plan", "--json"))
    return replace(loaded, steps=steps, checks=holds(customers(count)), says=(rf'"inserted": ?{count // 100}\b',))


def _then(loaded: Workload, *arguments: str) -> Workload:
    return replace(loaded, steps=(*loaded.steps, replace(loaded.steps[-1], command=("mfd", *arguments))))


def _undo(count: int) -> Workload:
    return replace(_then(snapshot("", "", count), "undo", "dw.customer"), checks=holds(customers(count)))


def _reload(count: int) -> Workload:
    """The mapping stays the same, so the table must too."""
    return replace(_then(first_load("", "", count), "reload", "dw.customer"), says=(r"dw\.customer",))


def _profile(count: int) -> Workload:
    return replace(_then(first_load("", "", count), "profile", "dw.customer", "--json"), says=(f"C{count - 1:09}",))


_SHAPES: dict[str, tuple[str, Callable[[int], Workload]]] = {
    "plain": ("The main case: 1M first load", lambda n: first_load("", "", n)),
    "wide": ("300 columns, 100k rows", lambda n: _with(n // 10, _WIDE, _WIDE_TYPES)),
    "long-texts": ("Texts of 10 kB, 20k rows", lambda n: _with(n // 50, _LONG, {"note": "text"})),
    "composite-key": (
        "Key of three parts, 1M snapshot",
        lambda n: _with(n, _KEY_PARTS, {"region": "int", "branch": "text", "number": "bigint"}, list(_KEY_PARTS), 2),
    ),
    "integer-key": ("Integer key, 1M snapshot", lambda n: _with(n, {"code": "i"}, {"code": "bigint"}, loads=2)),
    "all-changed": ("Every row changed, 1M snapshot", lambda n: snapshot("", "", n, changed=100)),
    "daily-files": ("365 small dated files, type 2", _daily),
    "ten-references": ("Ten references, 1M facts", lambda n: facts("", "", n, references=10)),
    "deep-history": ("100 versions each, and 100 more between them", _deep),
    "windows-1252": ("Windows-1252, 1M rows", lambda n: saved_as("", "", n, "csv", encoding="cp1252")),
    "quoted": ("Quoted commas, quotes and line ends, 1M rows", lambda n: _with(n, QUOTED_STREET, {})),
    "gzip": ("gzip, 1M rows", lambda n: saved_as("", "", n, "csv.gz")),
    "parquet": ("Parquet, 1M rows", lambda n: saved_as("", "", n, "parquet")),
    "plan": ("`plan` of a 1M snapshot", _plan),
    "undo": ("`undo` of a 1M snapshot", _undo),
    "reload": ("`reload` of 1M rows", _reload),
    "profile": ("`profile` of 1M rows", _profile),
}
