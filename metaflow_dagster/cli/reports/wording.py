"""Phrases that several reports use."""

from collections.abc import Sequence
from dataclasses import asdict
from datetime import datetime
from typing import TYPE_CHECKING

from metaflow_dagster.cli.json_text import to_json, to_json_value
from metaflow_dagster.errors import command

if TYPE_CHECKING:
    from metaflow_dagster.ledger.records import Counts, Hold


def counted(count: int, noun: str, plural: str = "") -> str:
    """Writes `1 table` or `1,200 tables`."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def number(count: int | None) -> str:
    return "" if count is None else f"{count:,}"


def minute_text(time: datetime | None) -> str:
    return "" if time is None else f"{time:%Y-%m-%d %H:%M}"


def first_few(items: Sequence[str], limit: int = 5) -> list[str]:
    """Cuts a long list short, ending it with "and N more"."""
    return list(items) if len(items) <= limit + 1 else [*items[:limit], f"and {len(items) - limit:,} more"]


def counts_text(counts: "Counts") -> str:
    """Writes a load's counts as `3 read, 1 inserted`, without those that are zero."""
    return ", ".join(f"{count:,} {name}" for name, count in asdict(counts).items() if count) or "no rows"


def cell(value: object) -> str:
    """Writes a value for a table's cell."""
    if value is None:
        return "NULL"
    if isinstance(value, datetime):
        return str(value)
    simple = to_json_value(value)
    return simple if isinstance(simple, str) else to_json(simple, indent=None)


def hold_remedies(hold: "Hold") -> str:
    """Says what happens next to a hold, and names `accept` and `skip` where its reason does not."""
    if hold.is_of_table:
        return "Every run tries it again."
    may_accept = hold.guard and "mfd accept" not in hold.reason
    accept = f"`{command('accept', hold.table)}` loads it anyway; " if may_accept else ""
    skip = f"`{command('skip', hold.table)}` passes it over; " if "mfd skip" not in hold.reason else ""
    return f"Every run tries it again; {accept}{skip}".removesuffix("; ") + "."
