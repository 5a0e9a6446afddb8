"""Variations of the main workloads, each to be compared with a base case."""

from dataclasses import replace

from benchmarks.rows import customers, draw, versions
from benchmarks.specs import Check, Files, Step, Workload
from benchmarks.workloads.customers import (
    COLUMNS,
    customer_seeds,
    delivery,
    first_load,
    holds,
    snapshot,
    versioned_snapshot,
)
from benchmarks.workloads.facts import facts

_DATED = "{table}/{date}.csv"


def saved_as(name: str, title: str, count: int, extension: str, options: str = "", encoding: str = "utf-8") -> Workload:
    files = Files(f"customer/all.{extension}", customers(count), options, encoding)
    seeds = customer_seeds(f"{{table}}/*.{extension}")
    return Workload(name, title, (Step((files,)),), seeds, holds(customers(count)), base="first-1m")


def formats(million: int) -> list[Workload]:
    return [
        saved_as("format-gzip", "1M rows, gzipped CSV", million, "csv.gz"),
        saved_as("format-utf16", "1M rows, UTF-16 with tabs", million, "tsv", "(format csv, delimiter '\t')", "utf-16"),
        saved_as("format-parquet", "1M rows, Parquet", million, "parquet"),
        saved_as("format-jsonl", "1M rows, JSON Lines", million, "jsonl", "(format json)"),
        saved_as("format-json", "1M rows, JSON", million, "json", "(format json, array true)"),
        first_load("first-100k", "100k rows, CSV", million // 10),
        replace(saved_as("format-xlsx", "100k rows, xlsx", million // 10, "xlsx"), base="first-100k"),
        _bad_rows("bad-values", "1M rows, 1% with a bad number", million, "'many'"),
        _bad_rows("bad-fields", "1M rows, 1% with a field too many", million, "'1,2'"),
    ]


def _bad_rows(name: str, title: str, count: int, visits: str) -> Workload:
    bad = f"{draw('bad', 100)} = 0"
    query = customers(count, values={"visits": f"case when {bad} then {visits} else '3' end"})
    step = Step((Files("customer/all.csv", query, "(quote '')"),))
    good = customers(count, where=f"not {bad}", values={"visits": "3"})
    return Workload(name, title, (step,), customer_seeds(max_rejects="5%"), holds(good), base="first-1m")


def history(million: int) -> list[Workload]:
    first, dated = first_load("", "", million), customer_seeds(_DATED)
    in_time = facts("facts-5m", "5M facts, three point-in-time references", 5 * million, references=3, versions=3)
    return [
        replace(
            first, name="versioned-first", title="1M first load, type 2", seeds=customer_seeds(scd="2"), base="first-1m"
        ),
        replace(versioned_snapshot("versioned-snapshot", "1M snapshot, type 2", million), base="type1-1m"),
        replace(first, name="dated-first", title="1M first load, dated file", seeds=dated, base="first-1m"),
        replace(snapshot("dated-snapshot", "1M snapshot, dated files", million), seeds=dated, base="type1-1m"),
        _arrivals("in-order", "Third 1M snapshot, dated, type 2", million, (0, 1, 2)),
        replace(_arrivals("late", "The second of three comes last", million, (0, 2, 1)), base="in-order"),
        replace(in_time, tools=("mfd", "sql")),
    ]


def _arrivals(name: str, title: str, count: int, order: tuple[int, ...]) -> Workload:
    steps = tuple(delivery(customers(count, number), number) for number in order)
    check = Check(f"select {COLUMNS}, _valid_from, _valid_to from dw.customer", versions(count, len(order)))
    return Workload(name, title, steps, customer_seeds(_DATED, scd="2"), (check,))


def memory(million: int) -> list[Workload]:
    return [
        replace(first_load("first-50m", "50M rows, first load", 50 * million), base="first-10m"),
        replace(versioned_snapshot("type2-50m", "50M snapshot, type 2", 50 * million), base="type2-10m"),
    ]
