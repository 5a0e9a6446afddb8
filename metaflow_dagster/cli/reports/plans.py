"""What a run would do."""

from collections.abc import Mapping
from itertools import islice
from typing import TYPE_CHECKING

from metaflow_dagster.cli.reports import runs
from metaflow_dagster.cli.reports.checks import check_remarks
from metaflow_dagster.cli.reports.wording import cell, changes, counted, first_few
from metaflow_dagster.cli.terminal import one_line, say

if TYPE_CHECKING:
    from metaflow_dagster.loading.results import LoadResult, RunResult, TableResult
    from metaflow_dagster.tables.writing import Example

MOST_LOADS = 5
_KEY_VALUES = 3  # how many leading columns name an updated row


def show_plan(plan: "RunResult") -> None:
    loaded = [result for result in plan.tables if result.loads]
    for result in plan.tables:
        if result.loads or result.changes:
            _show_table(result)
    if loaded:
        runs.show_counts(loaded)
        say()
    runs.show_problems(plan.tables)
    loads = sum(len(result.loads) for result in loaded)
    outlook = f"`mfd run` would make {counted(loads, 'load')}." if loads else "`mfd run` would load nothing."
    say(f"{outlook}{runs.problem_summary(plan.tables)} Nothing was changed.", "green" if plan.ok else "red")


def _show_table(result: "TableResult") -> None:
    """The first few loads, and any later one that changes the schema or has something to say."""
    say(result.table, "cyan")
    for change in result.changes:
        say(one_line(str(change)), indent=2)
    shown = [load for n, load in enumerate(result.loads) if n < MOST_LOADS or load.ddl or load.drift]
    for load in shown:
        _show_load(load)
    if rest := len(result.loads) - len(shown):
        say(f"and {counted(rest, 'more delivery', 'more deliveries')}", indent=2)
    for remark in check_remarks([check for load in result.loads for check in load.checks]):
        say(remark, indent=2)
    say()


def _show_load(load: "LoadResult") -> None:
    say(f"{one_line(load.delivery)}: {changes(load.counts)}", indent=2)
    statements = [statement for statement in load.ddl if not statement.startswith("comment on ")]
    if comments := len(load.ddl) - len(statements):
        statements.append(f"set {counted(comments, 'comment')}")
    for line in (*statements, *first_few([f"drift: {change}" for change in load.drift], 20), *load.notes):
        say(line, indent=4)
    for example in load.examples:
        say(one_line(_describe(example)), indent=4)


def _describe(example: "Example") -> str:
    before, after = example.before, example.after
    if before is None or after is None:
        return f"+ {_values(after)}" if after is not None else f"- {_values(before or {})}"
    changed = [name for name in after if cell(before.get(name)) != cell(after[name])]
    same = dict(islice(((name, value) for name, value in after.items() if name not in changed), _KEY_VALUES))
    steps = ", ".join(f"{name} {cell(before.get(name))} -> {cell(after[name])}" for name in changed)
    return f"~ {_values(same)}: {steps or 'a masked value changes'}"


def _values(row: Mapping[str, object]) -> str:
    return ", ".join(first_few([f"{name}={cell(value)}" for name, value in row.items()], 10))
