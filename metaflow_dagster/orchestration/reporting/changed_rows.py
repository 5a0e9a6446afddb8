"""A load's sample of changed rows, as a Markdown table in which each changed value is marked."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from metaflow_dagster.frames.names import value_field
from metaflow_dagster.home import markdown
from metaflow_dagster.loading.results import LoadResult
from metaflow_dagster.metadata.secrets import MASK
from metaflow_dagster.tables.layout import StoredLayout

_MOST_COLUMNS = 30

Row = Mapping[str, object]


class _Change(NamedTuple):
    name: str
    before: Row
    after: Row


def changed_rows(load: LoadResult, layout: StoredLayout) -> str:
    changes = _changes(load, layout)
    columns = list(dict.fromkeys(name for change in changes for name in change.after or change.before))[:_MOST_COLUMNS]
    rows = [[change.name, *(_cell(change, column) for column in columns)] for change in changes]
    heading = "A sample, with up to three rows for each kind of change. The counts cover the whole load."
    return f"{heading}\n\n{markdown.table(['Change', *map(markdown.cell, columns)], rows)}"


def _changes(load: LoadResult, layout: StoredLayout) -> list[_Change]:
    """A new row of a table with history may be a version whose forerunner is not in the sample."""
    changes = [_named(example.before or {}, example.after or {}, layout.audit) for example in load.examples]
    if not layout.versioned:
        return changes
    changes = list(_with_versions_paired(changes, layout.key))
    if load.counts.updated <= sum(change.name in ("new version", "updated", "restored") for change in changes):
        return changes
    unsure = "inserted or new version" if load.counts.inserted else "new version"
    return [change._replace(name=unsure) if change.name == "inserted" else change for change in changes]


def _with_versions_paired(changes: Sequence[_Change], key: Sequence[str]) -> Iterator[_Change]:
    """Shows a version that was closed and the one that follows it as one change."""
    closed = {_member(key, change.after): change for change in changes if change.name == "version closed"}
    inserted = {_member(key, change.after) for change in changes if not change.before}
    for change in changes:
        member = _member(key, change.after)
        if not change.before and member in closed:
            yield _Change("new version", closed[member].before, change.after)
        elif not (change.name == "version closed" and member in inserted):
            yield change


def _named(before: Row, after: Row, audit: Mapping[str, str]) -> _Change:
    deleted, end = audit.get("is_deleted", ""), audit.get("valid_to", "")
    if not after or (after.get(deleted) and not before.get(deleted)):
        return _Change("deleted", before, after)
    if not before:
        return _Change("inserted", before, after)
    if before.get(deleted) and not after.get(deleted):
        return _Change("restored", before, after)
    return _Change("version closed" if after.get(end) and not before.get(end) else "updated", before, after)


def _member(key: Sequence[str], row: Row) -> object:
    """Masked keys all look alike, so such a row is matched with no other."""
    values = tuple(value for name, value in row.items() if value_field(name) in key)
    return id(row) if MASK in values else values


def _cell(change: _Change, column: str) -> str:
    values = list(dict.fromkeys(markdown.cell(row[column]) for row in (change.before, change.after) if column in row))
    return f"~~{values[0]}~~ → **{values[1]}**" if len(values) == 2 else "".join(values)
