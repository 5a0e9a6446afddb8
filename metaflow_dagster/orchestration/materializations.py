"""What a table's step shows in the UI: counts to plot, columns, and some of the rows that changed."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

import dagster as dg

from metaflow_dagster.ledger.records import Counts
from metaflow_dagster.loading.results import LoadResult, TableResult
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.orchestration import markdown
from metaflow_dagster.orchestration.asset_specs import column_schema
from metaflow_dagster.tables.writing import Example

_COUNTS = [field.name for field in fields(Counts)]
_MOST_DELIVERIES = 20
_MOST_EXAMPLES = 10
_MOST_COLUMNS = 30


def totals(result: TableResult) -> dict[str, int]:
    return {name: sum(getattr(load.counts, name) for load in result.loads) for name in _COUNTS}


def summary(result: TableResult) -> str:
    """One line for the run's log."""
    if result.hold:
        return f"{result.table} is held at {result.hold.delivery}"
    if not result.ok:
        return f"{result.table} failed" if result.failure else f"{result.table} waits for {result.waits_for}"
    counts = ", ".join(f"{count:,} {name}" for name, count in totals(result).items() if count)
    pending = f"; {result.pending:,} still pending" if result.pending else ""
    return f"{result.table}: {counts or ('no rows' if result.loads else 'nothing to load')}{pending}"


def load_metadata(table: TableSpec, result: TableResult) -> dict[str, Any]:
    examples = [example for load in result.loads for example in load.examples][-_MOST_EXAMPLES:]
    metadata = {
        "dagster/row_count": result.rows,
        "dagster/column_schema": column_schema(table, result.columns.items()) if result.columns else None,
        "changed rows": dg.MetadataValue.md(_preview(examples)) if examples else None,
        "deliveries": dg.MetadataValue.md(_deliveries(result.loads)) if result.loads else None,
        **{f"rows {name}": count for name, count in totals(result).items()},
        "deliveries pending": result.pending,
    }
    return {label: value for label, value in metadata.items() if value is not None}


def _deliveries(loads: Sequence[LoadResult]) -> str:
    rows = [
        [markdown.cell(load.delivery), f"{load.effective_at:%Y-%m-%d %H:%M}", f"{load.counts.read:,}", _notes(load)]
        for load in loads[-_MOST_DELIVERIES:]
    ]
    earlier = f"\n\nAnd {len(loads) - len(rows):,} before these." if len(loads) > len(rows) else ""
    return markdown.table(["Delivery", "Effective (UTC)", "Rows", "Notes"], rows) + earlier


def _notes(load: LoadResult) -> str:
    return " ".join(map(markdown.cell, load.notes))


def _preview(examples: Sequence[Example]) -> str:
    columns = list(dict.fromkeys(name for example in examples for name in example.after or example.before or ()))
    columns = columns[:_MOST_COLUMNS]
    rows = [
        [_change(example), *(_value(example.before, example.after, name) for name in columns)] for example in examples
    ]
    return markdown.table(["Change", *map(markdown.cell, columns)], rows)


def _change(example: Example) -> str:
    return "inserted" if example.before is None else "deleted" if example.after is None else "updated"


def _value(before: Mapping[str, object] | None, after: Mapping[str, object] | None, column: str) -> str:
    shown = [markdown.cell(row[column]) for row in (before, after) if row and column in row]
    return " → ".join(dict.fromkeys(shown))
