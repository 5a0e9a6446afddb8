"""The command line."""

import os
import sys
from argparse import ArgumentParser, Namespace
from fnmatch import fnmatch
from pathlib import Path

from benchmarks import cache
from benchmarks.report import write_report
from benchmarks.results import merge_results, read_results, results_file
from benchmarks.runner import run_trials
from benchmarks.specs import Workload
from benchmarks.tables import render_tables
from benchmarks.tools import TOOLS
from benchmarks.trial import LogTrial, Trial
from benchmarks.workloads import Groups, all_workloads


def _parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="python -m benchmarks",
        description="Times whole processes and checks their results. `report` writes the saved results into docs/.",
        epilog=f"Inputs, peers and set-up states are kept in {cache.root()} (MFD_BENCHMARK_CACHE). Delete it at will.",
    )
    add = parser.add_argument
    add("workloads", nargs="*", metavar="WORKLOAD", help="names, globs or groups (default: all), or `report`")
    add("--tools", default=",".join(TOOLS), help="default: %(default)s; sql is DuckDB SQL written by hand")
    add("--scale", type=float, default=1, help="multiplies the sizes; only results at 1 are saved in the project")
    add("--repeat", type=int, default=3, help="the median counts (default: 3); 0 only fills the cache")
    add("--keep", type=Path, metavar="DIR", help="copy each tool's folder here, before and after the timed step")
    add(
        "--postgres",
        metavar="URL",
        default=os.environ.get("MFD_TEST_POSTGRES", ""),
        help="PostgreSQL 15 or later, to make databases named mfd_bench_* in (default: MFD_TEST_POSTGRES)",
    )
    add("--list", action="store_true", help="list the workloads")
    return parser


def main(arguments: list[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_intermixed_args(arguments)
    groups = all_workloads(options.scale)
    if options.workloads == ["report"]:
        write_report(all_workloads(1), read_results(results_file(1)), Path(__file__).parent.parent / "docs")
        return 0
    if unknown := [name for name in options.workloads if not any(_select(groups, [name]).values())]:
        parser.error(f"no workload matches {unknown[0]!r}; see --list")
    if unknown := [name for name in options.tools.split(",") if name not in TOOLS]:
        parser.error(f"unknown tool {unknown[0]!r}; choose from {', '.join(TOOLS)}")
    chosen = _select(groups, options.workloads or ["*"])
    return _list(chosen) if options.list else _run_all(chosen, options)


def _select(groups: Groups, patterns: list[str]) -> Groups:
    return {
        group: [each for each in workloads if group in patterns or any(fnmatch(each.name, p) for p in patterns)]
        for group, workloads in groups.items()
    }


def _list(groups: Groups) -> int:
    for group, workloads in groups.items():
        for each in workloads:
            print(f"{group:12}{each.name:22}{','.join(each.tools):25}{each.title}")
    return 0


def _run_all(groups: Groups, options: Namespace) -> int:
    passed = [_run(workload, options) for workloads in groups.values() for workload in workloads]
    if options.repeat:
        print(render_tables(groups, read_results(results_file(options.scale))))
    return 0 if all(passed) else 1


def _run(workload: Workload, options: Namespace) -> bool:
    if (workload.postgres_source or workload.postgres_warehouse) and not options.postgres:
        print(f"{workload.name:22} skipped: it needs --postgres URL", file=sys.stderr)
        return True
    tools = [TOOLS[name] for name in workload.tools if name in options.tools.split(",")]
    kind = LogTrial if workload.logged else Trial
    results = run_trials([kind(workload, tool, options.postgres, options.keep) for tool in tools], options.repeat)
    if results:
        merge_results(results_file(options.scale), workload.name, results)
    return not any(result.error for result in results.values())


if __name__ == "__main__":
    sys.exit(main())
