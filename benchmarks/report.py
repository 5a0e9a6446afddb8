"""Writes saved results into the performance page, between its markers, and draws its chart."""

from pathlib import Path

from benchmarks.chart import render_chart
from benchmarks.results import Results
from benchmarks.tables import LABELS, render_tables
from benchmarks.workloads import Groups

START, END = "<!-- benchmarks:start -->", "<!-- benchmarks:end -->"


def write_report(groups: Groups, results: Results, docs: Path) -> None:
    if not results:
        raise SystemExit("There are no results to report. Run `python -m benchmarks` first.")
    page = docs / "performance.md"
    before, after = _around_markers(page)
    machine = "; ".join(sorted({result.machine for tools in results.values() for result in tools.values()}))
    picture = "![Seconds for each workload and tool](images/performance.svg)"
    parts = [START, picture, render_tables(groups, results), "### Measured on", machine, _versions(results), END]
    page.write_text(before + "\n\n".join(parts) + after, encoding="utf-8")
    chart = render_chart([each for workloads in groups.values() for each in workloads], results, machine)
    (docs / "images").mkdir(exist_ok=True)
    (docs / "images" / "performance.svg").write_text(chart, encoding="utf-8")


def _around_markers(page: Path) -> tuple[str, str]:
    text = page.read_text(encoding="utf-8") if page.exists() else f"# Performance\n\n{START}\n{END}\n"
    before, _, rest = text.partition(START)
    _, end, after = rest.partition(END)
    if not end:
        raise SystemExit(f"{page} needs the lines {START} and {END}, where the tables go.")
    return before, after


def _versions(results: Results) -> str:
    used = {(tool, result.versions) for tools in results.values() for tool, result in tools.items() if result.versions}
    return "\n".join(f"- {LABELS[tool]}: {versions}" for tool, versions in sorted(used))
