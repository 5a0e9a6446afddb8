"""Prints a run or a plan: a line for each table, however many loads it had, and then what needs attention."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import fields
from itertools import islice
from typing import TYPE_CHECKING

from metaflow_dagster.cli.reports.checks import check_remarks
from metaflow_dagster.cli.reports.wording import cell, counted, counts_text, first_few, hold_remedies, number
from metaflow_dagster.cli.terminal import one_line, say, table
from metaflow_dagster.errors import command

if TYPE_CHECKING:
    from metaflow_dagster.ledger.records import Hold
    from metaflow_dagster.loading.results import LoadResult, RunResult, TableResult
    from metaflow_dagster.tables.writing import Example

MAX_TABLES = 30
_ALWAYS_SHOWN = ("read", "inserted", "updated")

MAX_LOADS = 5
_KEY_VALUES = 3  # how many leading columns name an updated row


def show_run(run: "RunResult") -> None:
    if loaded := [result for result in run.tables if result.loads]:
        show_counts(loaded)
        say()
    _show_remarks(loaded)
    show_problems(run.tables)
    loads = sum(len(result.loads) for result in loaded)
    done = f"{counted(loads, 'load')} into {counted(len(loaded), 'table')} in {run.seconds:.1f} s."
    idle = "Nothing to load." if run.ok and not any(result.pending for result in run.tables) else "Nothing was loaded."
    say(f"{done if loads else idle}{problem_summary(run.tables)}", "green" if run.ok else "red")


def show_counts(loaded: Sequence["TableResult"]) -> None:
    """Prints the table of row counts. A count that is zero everywhere gets no column, except the usual three."""
    every = [field.name for field in fields(loaded[0].loads[0].counts)]
    names = [name for name in every if name in _ALWAYS_SHOWN or _total(loaded, name)]
    groups = [(result.table, [result]) for result in loaded]
    if len(groups) > MAX_TABLES + 1:
        groups[MAX_TABLES:] = [(f"{len(loaded) - MAX_TABLES:,} more tables", list(loaded[MAX_TABLES:]))]
    rows = [
        [label, number(sum(len(result.loads) for result in group)), *(number(_total(group, name)) for name in names)]
        for label, group in groups
    ]
    table(["table", "loads", *names], rows, right=range(1, len(names) + 2))


def _total(results: Sequence["TableResult"], name: str) -> int:
    return sum(getattr(load.counts, name) for result in results for load in result.loads)


def _show_remarks(loaded: Sequence["TableResult"]) -> None:
    """Prints each table's drift, notes, failed checks and number of quarantined rows."""
    for result in loaded:
        drift = [f"drift in {load.delivery}: {change}" for load in result.loads for change in load.drift]
        notes = list(dict.fromkeys(note for load in result.loads for note in load.notes))
        remarks = first_few(drift) + first_few(notes)
        remarks += check_remarks([check for load in result.loads for check in load.checks])
        if rejected := _total([result], "rejected"):
            remarks.append(f"{counted(rejected, 'row')} went to quarantine: `{command('rejects', result.table)}`")
        if remarks:
            say(result.table, "yellow")
            say("\n".join(remarks), indent=2)
            say()


def show_problems(results: Sequence["TableResult"]) -> None:
    """Prints the tables that are held, failed, waiting, still pending or stale."""
    failed: dict[str, list[str]] = defaultdict(list)
    waiting: dict[str, list[str]] = defaultdict(list)
    for result in results:
        if result.hold:
            show_hold(result.hold)
        elif result.failure:
            failed[result.failure].append(result.table)
        elif result.waits_for:
            waiting[result.waits_for].append(result.table)
    for failure, names in failed.items():
        say(f"{', '.join(first_few(names))} failed", "red")
        say(failure, indent=2)
        say()
    for obstacle, names in waiting.items():
        say(f"Waiting for {obstacle}: {', '.join(first_few(names))}", "yellow")
    _show_pending([result for result in results if result.pending and result.ok])
    if stale := [result.table for result in results if result.stale]:
        say(f"Stale, with no delivery within max_age: {', '.join(first_few(stale))}", "yellow")


def _show_pending(results: Sequence["TableResult"]) -> None:
    for line in first_few([_still_pending(result) for result in results]):
        say(line, "yellow")


def _still_pending(result: "TableResult") -> str:
    until = f", until {result.pending_until} has moved on" if result.pending_until else ""
    return f"Still pending for {result.table}: {result.pending:,}{until}. See `mfd status`."


def show_hold(hold: "Hold") -> None:
    say(f"{hold.table} is held" + ("" if hold.is_of_table else f" at {hold.delivery}"), "red")
    say(
        "\n".join([hold.reason, *first_few([f"drift: {change}" for change in hold.drift]), hold_remedies(hold)]),
        indent=2,
    )
    say()


def problem_summary(results: Sequence["TableResult"]) -> str:
    """Returns a sentence such as " Tables: 1 held, 2 waiting.", or "" if all is well."""
    states = ["held" if r.hold else "failed" if r.failure else "waiting" for r in results if not r.ok]
    parts = [f"{states.count(state):,} {state}" for state in ("held", "failed", "waiting") if state in states]
    return f" Tables: {', '.join(parts)}." if parts else ""


def show_plan(plan: "RunResult") -> None:
    loaded = [result for result in plan.tables if result.loads]
    for result in plan.tables:
        if result.loads or result.changes:
            _show_planned_table(result)
    if loaded:
        show_counts(loaded)
        say()
    show_problems(plan.tables)
    loads = sum(len(result.loads) for result in loaded)
    outlook = f"`mfd run` would make {counted(loads, 'load')}." if loads else "`mfd run` would load nothing."
    say(f"{outlook}{problem_summary(plan.tables)} Nothing was changed.", "green" if plan.ok else "red")


def _show_planned_table(result: "TableResult") -> None:
    """Prints a table's first few loads, and any later one that changes the schema or has drift."""
    say(result.table, "cyan")
    for change in result.changes:
        say(one_line(str(change)), indent=2)
    shown = [load for n, load in enumerate(result.loads) if n < MAX_LOADS or load.ddl or load.drift]
    for load in shown:
        _show_planned_load(load)
    if rest := len(result.loads) - len(shown):
        say(f"and {counted(rest, 'more delivery', 'more deliveries')}", indent=2)
    for remark in check_remarks([check for load in result.loads for check in load.checks]):
        say(remark, indent=2)
    say()


def _show_planned_load(load: "LoadResult") -> None:
    say(f"{one_line(load.delivery)}: {counts_text(load.counts)}", indent=2)
    statements = [statement for statement in load.ddl if not statement.startswith("comment on ")]
    if comments := len(load.ddl) - len(statements):
        statements.append(f"set {counted(comments, 'comment')}")
    for line in (*statements, *first_few([f"drift: {change}" for change in load.drift], 20), *load.notes):
        say(line, indent=4)
    for example in load.examples:
        say(one_line(_describe_example(example)), indent=4)


def _describe_example(example: "Example") -> str:
    """Writes an example row as in a diff: `+` inserted, `-` deleted, `~` updated."""
    before, after = example.before, example.after
    if before is None or after is None:
        return f"+ {_values(after)}" if after is not None else f"- {_values(before or {})}"
    changed = [name for name in after if cell(before.get(name)) != cell(after[name])]
    same = dict(islice(((name, value) for name, value in after.items() if name not in changed), _KEY_VALUES))
    steps = ", ".join(f"{name} {cell(before.get(name))} -> {cell(after[name])}" for name in changed)
    return f"~ {_values(same)}: {steps or 'a masked value changes'}"


def _values(row: Mapping[str, object]) -> str:
    return ", ".join(first_few([f"{name}={cell(value)}" for name, value in row.items()], 10))
