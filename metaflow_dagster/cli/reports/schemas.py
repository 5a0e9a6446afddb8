"""Prints the results of `harvest`, `history` and `profile`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from metaflow_dagster.cli.reports.wording import cell, counted, first_few, minute_text, number
from metaflow_dagster.cli.terminal import say, table

if TYPE_CHECKING:
    from metaflow_dagster.home.harvest import Harvested
    from metaflow_dagster.home.history import SchemaEvent
    from metaflow_dagster.home.profile import ColumnProfile

_LONGEST_VALUE = 30


def show_harvested(harvested: "Harvested") -> None:
    rows = [
        [found.connection, "failed" if found.failures else "harvested", number(found.sources), number(found.changed)]
        for found in harvested.connections
    ]
    table(["connection", "state", "sources", "new or changed"], rows, right=(2, 3))
    for found in harvested.connections:
        for failure in first_few(found.failures):
            say(failure, "red")
    for wildcard, names in harvested.found.items():
        say(f"{wildcard} stands for {counted(len(names), 'table')}: {', '.join(first_few(names))}".rstrip(": "))


def show_history(events: Sequence["SchemaEvent"]) -> None:
    if not events:
        say("No schema has been seen yet. `mfd run` and `mfd harvest` record them.")
        return
    rows = [
        [minute_text(event.at), event.table, event.delivery + (" (held)" if event.held else ""), change]
        for event in events
        for change in [*map(str, event.drift)] or [_seen(event)]
    ]
    table(["seen (UTC)", "table", "delivery", "change"], rows)


def _seen(event: "SchemaEvent") -> str:
    names = [column.name for column in event.columns if column.origin == "data"]
    return f"{counted(len(names), 'column')}: {', '.join(first_few(names))}" if names else "not there"


def show_profile(columns: Sequence["ColumnProfile"]) -> None:
    rows = [
        [
            column.column,
            column.type,
            _null_share(column),
            number(column.distinct),
            *map(_short, (column.low, column.high)),
        ]
        for column in columns
    ]
    table(["column", "type", "null", "distinct", "lowest", "highest"], rows, right=(2, 3))
    say(f"{counted(columns[0].rows if columns else 0, 'row')}.")


def _null_share(column: "ColumnProfile") -> str:
    """Formats the share of NULLs. 0% and 100% mean none and all, so neither is reached by rounding."""
    if column.nulls in (0, column.rows):
        return "100%" if column.nulls else "0%"
    return (
        "<0.1%" if column.null_share < 0.001 else ">99.9%" if column.null_share > 0.999 else f"{column.null_share:.1%}"
    )


def _short(value: object) -> str:
    text = "" if value is None else cell(value)
    return text[: _LONGEST_VALUE - 3] + "..." if isinstance(value, str | bytes) and len(text) > _LONGEST_VALUE else text
