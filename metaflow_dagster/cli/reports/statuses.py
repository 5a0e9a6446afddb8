"""Prints `mfd status` so that it fits one screen, with the most urgent tables first if there are many."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from metaflow_dagster.cli.reports.checks import check_remarks
from metaflow_dagster.cli.reports.runs import show_hold
from metaflow_dagster.cli.reports.wording import counted, first_few, minute_text, number
from metaflow_dagster.cli.terminal import say, table, width

if TYPE_CHECKING:
    from metaflow_dagster.home.results import Status, TableStatus

MAX_TABLES = 20
MAX_REASONS = 5
_BY_URGENCY = ("held", "failed", "stale", "needs reload", "waiting", "pending", "empty", "loaded", "inactive")


def show_status(status: "Status", everything: bool) -> None:
    if not status.tables:
        _show_slots(status)
        say("There are no tables yet. `mfd harvest` finds those of a schema.* row, and `mfd discover` drafts others.")
        return
    by_urgency = sorted(status.tables, key=lambda entry: (_BY_URGENCY.index(entry.state), not entry.quarantined))
    shown = status.tables if everything or len(status.tables) <= MAX_TABLES else by_urgency[:MAX_TABLES]
    _show_tables(shown)
    if hidden := len(status.tables) - len(shown):
        say(f"and {hidden:,} more: `mfd status --all`")
    say()
    _show_reasons(by_urgency, everything)
    remarks = [f"{entry.table}: {remark}" for entry in by_urgency for remark in check_remarks(entry.checks)]
    for line in remarks if everything else first_few(remarks):
        say(line, "yellow")
    _show_misfits([entry for entry in status.tables if entry.misfits], everything)
    _show_slots(status)
    states = ", ".join(f"{count:,} {state}" for state, count in Counter(entry.state for entry in by_urgency).items())
    due = any(entry.state == "pending" and not entry.pending_until for entry in status.tables)
    hint = " `mfd run` loads what is pending." if due else ""
    say(f"{counted(len(status.tables), 'table')}: {states}.{hint}", "green" if status.ok else "red")


def _show_slots(status: "Status") -> None:
    """Prints each PostgreSQL replication slot, with how much log it retains."""
    for slot in status.slots:
        size = "" if slot.retained_bytes is None else f" retains {slot.retained_bytes / 1e6:,.1f} MB of log"
        line = f"{slot.connection}: the replication slot {slot.name}{size}, for {', '.join(first_few(slot.tables))}."
        if slot.trouble:
            say(f"{line} {slot.trouble}", "yellow")
        else:
            say(line)


def _show_tables(entries: Sequence["TableStatus"]) -> None:
    columns = {
        "table": [entry.table for entry in entries],
        "state": [str(entry.state) for entry in entries],
        "rows": [number(entry.rows) for entry in entries],
        "pending": [number(entry.pending or None) for entry in entries],
        "quarantined": [number(entry.quarantined or None) for entry in entries],
        "last load (UTC)": [minute_text(entry.last_loaded_at) for entry in entries],
        "last delivery": [entry.last_delivery or "" for entry in entries],
    }
    header = [name for name, cells in columns.items() if any(cells)]
    if (screen := width()) and "last delivery" in header:
        room = screen - sum(max(map(len, [name, *columns[name]])) + 2 for name in header[:-1])
        columns["last delivery"] = [_end_of(text, max(room, 16)) for text in columns["last delivery"]]
    right = [n for n, name in enumerate(header) if name in ("rows", "pending", "quarantined")]
    table(header, list(zip(*(columns[name] for name in header), strict=True)), right)


def _end_of(text: str, room: int) -> str:
    return text if len(text) <= room else "..." + text[3 - room :]


def _show_reasons(entries: Sequence["TableStatus"], everything: bool) -> None:
    """Prints why tables need attention. Those in the same state for the same reason share a paragraph."""
    groups: dict[object, list[TableStatus]] = defaultdict(list)
    for entry in entries:
        plain = entry.state in ("pending", "inactive") and not entry.pending_until
        if not plain and (entry.hold or entry.remedy or entry.reason):
            groups[entry.table if entry.hold else (entry.state, entry.reason, entry.remedy)].append(entry)
    shown = list(groups.values())[: None if everything else MAX_REASONS]
    for group in shown:
        _show_group(group)
    if len(shown) < len(groups):
        say(f"and {counted(len(groups) - len(shown), 'more reason')}: `mfd status --all`")


def _show_misfits(entries: Sequence["TableStatus"], everything: bool) -> None:
    """Prints the files that seem meant for a table, but whose names do not match its path."""
    from metaflow_dagster.sources.misfits import explain

    shown = entries[: None if everything else MAX_REASONS]
    for entry in shown:
        say(explain(entry.table, entry.misfits), "yellow")
    if len(shown) < len(entries):
        say(f"and such files for {counted(len(entries) - len(shown), 'more table')}: `mfd status --all`")


def _show_group(group: Sequence["TableStatus"]) -> None:
    first = group[0]
    if first.hold and first.reason in ("", first.hold.reason):
        show_hold(first.hold)
        return
    heading = f"{first.state.capitalize()}: {', '.join(first_few([entry.table for entry in group]))}"
    if first.state in ("waiting", "pending"):
        say(f"{heading}. {first.reason}", "yellow")
        return
    say(heading, "yellow")
    say("\n".join(line for line in (first.reason, first.remedy and f"Next: {first.remedy}") if line), indent=2)
    say()
