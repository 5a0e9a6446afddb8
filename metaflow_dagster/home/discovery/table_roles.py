"""Tells a database's tables apart by what they record: events, pairs of things, or things."""

from collections.abc import Collection, Sequence

from metaflow_dagster.home.discovery import clues
from metaflow_dagster.home.discovery.staged import StagedColumn, StagedTable
from metaflow_dagster.metadata.relatives import reach


def event_times(table: StagedTable) -> list[StagedColumn]:
    """Its dates and times, with the likeliest time of the event first."""
    times = [c for c in table.columns if c.is_time and c.is_for_readers and not c.draft.sensitive]
    return sorted(times, key=lambda c: (not (c.draft.required or c in table.key), clues.is_creation_time(c.name)))


def event_tables(tables: Sequence[StagedTable]) -> dict[StagedTable, str]:
    """Finds the tables that record events, each with the reason for thinking so.

    An event has a time, refers to something, and has no name of its own. The lines of an event are events too.
    """
    tables = [table for table in tables if not any(_is_slice(table, whole) for whole in tables)]
    named = [table for table in tables if any(clues.is_own_name(c.name, table.name) for c in table.attributes)]
    describing = {each.parent for table in named for each in table.relationships}
    events = {}
    for table in tables:
        times = event_times(table)
        if all(clues.is_creation_time(time.name) for time in times) and (table in describing or is_pairing(table)):
            continue  # any row has a time of creation, an address too
        if times and table not in named and any(each.parent is not table for each in table.relationships):
            events[table] = f"it has a time, {times[0].name}, and refers to other tables"
    for table in tables:
        for each in table.relationships:
            is_owned = table not in named or all(c.draft.required or c in table.key for c in each.columns)
            if table not in events and each.parent in events and table.measures and is_owned:
                events[table] = f"it has amounts, and its rows are lines of {each.parent.name}"
    return {table: events[table] for table in tables if table in events}


def _is_slice(table: StagedTable, whole: StagedTable) -> bool:
    """Whether it looks like some of another table's rows, as `payment_2026_01` does beside `payment`."""
    is_named_so = table.name.startswith(f"{whole.name}_") and any(map(str.isdigit, table.name[len(whole.name) :]))
    return is_named_so and [c.name for c in table.columns] == [c.name for c in whole.columns]


def is_pairing(table: StagedTable) -> bool:
    """Whether it is a many-to-many table: its key is made of foreign keys, or it holds little but those."""
    holds_more = [column for column in table.attributes if not clues.is_creation_time(column.name)]
    return len(table.key_relationships) > 1 or (len(table.relationships) > 1 and not holds_more)


def pairing_tables(tables: Sequence[StagedTable], events: Collection[StagedTable]) -> list[StagedTable]:
    """Finds the many-to-many tables. One that others refer to, as a rental does to an item in stock, is a thing."""
    parents = {each.parent for table in tables for each in table.relationships}
    return [table for table in tables if is_pairing(table) and table not in events and table not in parents]


def ancestors(table: StagedTable) -> list[StagedTable]:
    """The table, and all that it refers to through any number of others."""
    return reach([table], lambda child: [each.parent for each in child.relationships])
