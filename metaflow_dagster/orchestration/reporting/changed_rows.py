"""A load's sample of changed rows, as a Markdown table in which each changed value is marked."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.orchestration import markdown
from metaflow_dagster.tables.writing import Example

_MOST_COLUMNS = 30

Row = Mapping[str, object]


class _Change(NamedTuple):
    name: str
    before: Row
    after: Row


def changed_rows(table: TableSpec, examples: Sequence[Example], audit: Mapping[str, str]) -> str:
    """`audit` has the names of the audit columns, by role."""
    changes = list(_changes(table, examples, audit))
    columns = list(dict.fromkeys(name for change in changes for name in change.after or change.before))[:_MOST_COLUMNS]
    rows = [[change.name, *(_cell(change, column) for column in columns)] for change in changes]
    heading = "A sample, with up to three rows for each kind of change. The counts cover the whole load."
    return f"{heading}\n\n{markdown.table(['Change', *map(markdown.cell, columns)], rows)}"


def _changes(table: TableSpec, examples: Sequence[Example], audit: Mapping[str, str]) -> Iterator[_Change]:
    """A version that was closed and the one that follows it are shown as one change."""
    changes = [_named(example.before or {}, example.after or {}, audit) for example in examples]
    closed = {_member(table, change.after): change for change in changes if change.name == "version closed"}
    inserted = {_member(table, change.after) for change in changes if not change.before}
    for change in changes:
        member = _member(table, change.after)
        if not change.before and member in closed:
            yield _Change("new version", closed[member].before, change.after)
        elif not (change.name == "version closed" and member in inserted):
            yield change


def _named(before: Row, after: Row, audit: Mapping[str, str]) -> _Change:
    deleted, end = audit["is_deleted"], audit["valid_to"]
    if not after or (after.get(deleted) and not before.get(deleted)):
        return _Change("deleted", before, after)
    if not before:
        return _Change("inserted", before, after)
    if before.get(deleted) and not after.get(deleted):
        return _Change("restored", before, after)
    return _Change("version closed" if after.get(end) and not before.get(end) else "updated", before, after)


def _member(table: TableSpec, row: Row) -> object:
    """Masked keys all look alike, so such a row is matched with no other."""
    if any(column.sensitive for column in table.business_key):
        return id(row)
    return tuple(row.get(column.name) for column in table.business_key)


def _cell(change: _Change, column: str) -> str:
    values = list(dict.fromkeys(markdown.cell(row[column]) for row in (change.before, change.after) if column in row))
    return f"~~{values[0]}~~ → **{values[1]}**" if len(values) == 2 else "".join(values)
