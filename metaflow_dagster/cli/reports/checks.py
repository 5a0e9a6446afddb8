"""Prints the results of checks.csv."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from metaflow_dagster.cli.reports.wording import counted
from metaflow_dagster.cli.terminal import one_line, say, table

if TYPE_CHECKING:
    from metaflow_dagster.loading.results import Checked, CheckResult


def show_checks(checked: "Checked") -> None:
    if not checked.results:
        say("There are no checks for these tables. Add some to metadata_seeds/checks.csv.")
        return
    table(
        ["table", "check", "result"],
        [[result.table, result.check, _outcome_word(result)] for result in checked.results],
    )
    say()
    for result in checked.results:
        if result.outcome != "passed":
            say(f"{result.table}: {result.check}", "yellow" if result.ok else "red")
            say("\n".join([result.summary, *map(one_line, result.examples)]), indent=2)
            say()
    words = ", ".join(f"{count:,} {word}" for word, count in Counter(map(_outcome_word, checked.results)).items())
    say(f"{counted(len(checked.results), 'check')}: {words}.", "green" if checked.ok else "red")


def _outcome_word(result: "CheckResult") -> str:
    return "warned" if result.outcome == "failed" and result.severity == "warn" else result.outcome


def check_remarks(results: Sequence["CheckResult"]) -> list[str]:
    """Gives a line for each check that did not pass, going by its last result among these."""
    latest = {result.check: result for result in results}.values()
    return [
        f"check '{each.check}' {_outcome_word(each)}: {each.summary}" for each in latest if each.outcome != "passed"
    ]
