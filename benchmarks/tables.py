"""Results as Markdown tables."""

from collections.abc import Callable, Mapping, Sequence
from statistics import median

from tabulate import tabulate

from benchmarks.results import Results
from benchmarks.specs import Result, Workload
from benchmarks.tools import PEERS
from benchmarks.workloads import Groups

LABELS = {"mfd": "mfd", "sql": "Hand SQL", "dlt": "dlt", "dbt": "dbt", "sqlmesh": "SQLMesh", "singer": "Singer"}
_Row = dict[str, str]


def seconds(result: Result | None) -> float | None:
    return median(result.seconds) if result and not result.error else None


def render_tables(groups: Groups, results: Results) -> str:
    measured = [(group, each) for group, workloads in groups.items() for each in workloads if each.name in results]
    compared = [each for _, each in measured if len(each.tools) > 1]
    alone = [(group, each) for group, each in measured if each.tools == ("mfd",)]
    sections = {
        "Seconds": [_times(each, results[each.name]) for each in compared],
        "Peak memory, MB": [_across(each, results[each.name], lambda r: f"{r.peak_mb:,.0f}") for each in compared],
        "Stored size, MB": [_sizes(each, results[each.name]) for each in compared],
        "Against a base case": [_against(each, results) for group, each in alone if group != "shapes"],
        "Other shapes, at two sizes": [
            _growth(each, results) for group, each in alone if group == "shapes" and each.base
        ],
    }
    return "\n\n".join(f"### {title}\n\n{_table(rows)}" for title, rows in sections.items() if rows)


def _table(rows: Sequence[_Row]) -> str:
    align = ["left" if name in ("Workload", "Base") else "right" for name in rows[0]]
    return tabulate(rows, headers="keys", tablefmt="pipe", disable_numparse=True, colalign=align)


def _cell(result: Result | None, show: Callable[[Result], str] = lambda result: f"{seconds(result):.2f}") -> str:
    return "" if result is None else "failed" if result.error else show(result)


def _ratio(time: float | None, base: float | None) -> str:
    return f"{time / base:.2f}x" if time and base else ""


def _name(workload: Workload) -> _Row:
    return {"Workload": f"{workload.title} (`{workload.name}`)"}


def _across(workload: Workload, results: Mapping[str, Result], show: Callable[[Result], str]) -> _Row:
    return {"Workload": workload.title} | {label: _cell(results.get(tool), show) for tool, label in LABELS.items()}


def _times(workload: Workload, results: Mapping[str, Result]) -> _Row:
    fastest = min(filter(None, (seconds(results.get(peer)) for peer in PEERS)), default=None)
    times = {label: _cell(results.get(tool)) for tool, label in LABELS.items()}
    return _name(workload) | times | {"Fastest peer / mfd": _ratio(fastest, seconds(results.get("mfd")))}


def _sizes(workload: Workload, results: Mapping[str, Result]) -> _Row:
    """The size is set against that of the peer that was fastest, and that of the smallest."""
    peers = [result for peer in PEERS if (result := results.get(peer)) and not result.error]
    ours, fastest = results.get("mfd"), min(peers, key=lambda result: median(result.seconds), default=None)
    smallest = min((result.stored_mb for result in peers), default=None)
    return _across(workload, results, lambda result: f"{result.stored_mb:,.0f}") | {
        "mfd / fastest peer": _ratio(ours and ours.stored_mb, fastest and fastest.stored_mb),
        "mfd / smallest peer": _ratio(ours and ours.stored_mb, smallest),
    }


def _against(workload: Workload, results: Results) -> _Row:
    result = results[workload.name]["mfd"]
    time, base = seconds(result), seconds(results.get(workload.base or "", {}).get("mfd"))
    return _name(workload) | {
        "Seconds": _cell(result),
        "Peak MB": _cell(result, lambda r: f"{r.peak_mb:,.0f}"),
        "Base": f"`{workload.base}`" if workload.base else "",
        "Ratio": _ratio(time, base),
        "Seconds more": f"{time - base:+.2f}" if time and base else "",
    }


def _growth(workload: Workload, results: Results) -> _Row:
    large, small = results[workload.name]["mfd"], results.get(workload.base or "", {}).get("mfd")
    return _name(workload) | {
        "Input MB": _cell(large, lambda r: f"{r.input_mb:,.1f}"),
        "Seconds": _cell(large),
        "Seconds per MB": _cell(large, lambda r: f"{median(r.seconds) / r.input_mb:.3f}"),
        "Peak MB": _cell(large, lambda r: f"{r.peak_mb:,.0f}"),
        "Seconds at a tenth": _cell(small),
        "Growth": _ratio(seconds(large), seconds(small)),
    }
