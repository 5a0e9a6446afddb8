"""A source database's tables as the staging for a star or a vault, and guesses at what each records.

A table records events (a future fact), pairs of things (a bridge) or things (a dimension).
"""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from metaflow_dagster.home.discovery.draft import (
    Draft,
    DraftColumn,
    DraftTable,
    Row,
    SeedRows,
    column_cells,
    source_cells,
    table_cells,
)
from metaflow_dagster.home.discovery.naming import (
    UniqueNames,
    is_change_time,
    is_creation_time,
    is_identifier,
    is_own_name,
    is_secret,
    snake_case,
)
from metaflow_dagster.metadata.graph import reach
from metaflow_dagster.metadata.name_checks import VIEW_SUFFIX
from metaflow_dagster.metadata.settings import Settings

_KEY_ENDING = re.compile(r"(^|_)(id|key|code|no)$")
_NUMBERS = (None, "int", "bigint", "decimal", "double")  # a database's decimal of no size has no type yet


@dataclass(frozen=True)
class StagedColumn:
    """A source column, with its name in staging."""

    name: str
    draft: DraftColumn

    @property
    def kind(self) -> str | None:
        return self.draft.type.kind if self.draft.type else None

    @property
    def type(self) -> str:
        """The `type` cell for the tables that staging feeds. Only staging limits a text's length."""
        return str(replace(self.draft.type, length=None)) if self.draft.type else ""

    @property
    def is_time(self) -> bool:
        return self.kind in ("date", "timestamp")

    @property
    def is_reportable(self) -> bool:
        """Whether it belongs in a model. Passwords, binary data and the source's own change times stay in staging."""
        is_audit_time = self.is_time and is_change_time(self.name)
        return not (self.kind == "binary" or is_secret(self.name) or is_audit_time)


@dataclass(frozen=True)
class Relationship:
    """A foreign key."""

    role: str  # what the parent is to the child, such as `support_rep`
    columns: tuple[StagedColumn, ...]  # in the order of the parent's key
    parent: "StagedTable"


@dataclass(eq=False)
class StagedTable:
    """A source table, with its name in staging and its foreign keys."""

    name: str  # in snake case, with no schema
    schema: str
    draft: DraftTable
    columns: tuple[StagedColumn, ...]
    relationships: list[Relationship] = field(default_factory=list)

    @property
    def table(self) -> str:
        return f"{self.schema}.{self.name}"

    @property
    def current(self) -> str:
        """The table or view with its live rows."""
        return self.table + VIEW_SUFFIX * bool(self.key)

    @cached_property
    def key(self) -> tuple[StagedColumn, ...]:
        return tuple(self.columns[n] for n in self.draft.key)

    @cached_property
    def foreign_keys(self) -> list[StagedColumn]:
        return [column for column in self.columns if any(column in each.columns for each in self.relationships)]

    @cached_property
    def attributes(self) -> list[StagedColumn]:
        """The reportable columns that are in no key."""
        return [c for c in self.columns if c.is_reportable and c not in self.key and c not in self.foreign_keys]

    def leaves_staging(self, column: StagedColumn) -> bool:
        """Whether a column leaves staging. A binary one does if it is a foreign key, as a UUID often is."""
        return column.is_reportable or (column.kind == "binary" and column in self.foreign_keys)

    @property
    def measures(self) -> list[StagedColumn]:
        """The attributes that are numbers to add up."""
        return [c for c in self.attributes if c.kind in _NUMBERS and not is_identifier(c.name)]

    @property
    def key_relationships(self) -> list[Relationship]:
        """The foreign keys that make up its whole primary key. Empty if the key has any other column."""
        inside = [each for each in self.relationships if set(each.columns) <= set(self.key)]
        return inside if {column for each in inside for column in each.columns} == set(self.key) else []


def staged_tables(draft: Draft, schema: str, settings: Settings) -> list[StagedTable]:
    """Makes the staging tables. Their names are in snake case, which needs no quotes in any warehouse."""
    names, tables = UniqueNames(), {}
    for table in draft.tables:
        own = UniqueNames(settings.audit_columns.values())
        columns = tuple(StagedColumn(own.take(snake_case(c.header, "column")), c) for c in table.columns)
        name = snake_case(table.name, "data").removesuffix(VIEW_SUFFIX)
        tables[table.place] = StagedTable(names.take(name), schema, table, columns)
    for staged in tables.values():
        roles, parents = UniqueNames(), [reference.parent for reference in staged.draft.references]
        for reference in sorted(set(staged.draft.references), key=lambda each: (each.columns, each.parent)):
            columns, parent = tuple(staged.columns[n] for n in reference.columns), tables[reference.parent]
            plain = parent is not staged and parents.count(reference.parent) == 1
            staged.relationships.append(Relationship(roles.take(_role(columns, parent, plain)), columns, parent))
    return list(tables.values())


def _role(columns: Sequence[StagedColumn], parent: StagedTable, parent_name_is_enough: bool) -> str:
    """Names a foreign key: `support_rep_id` gives `support_rep`. One such as `l_partkey` takes its parent's name."""
    name = columns[0].name
    if len(columns) > 1 or (parent_name_is_enough and not _KEY_ENDING.search(name)):
        return parent.name
    return _KEY_ENDING.sub("", name) or parent.name


def add_staging(rows: SeedRows, tables: Sequence[StagedTable], datasets: dict[str, str]) -> None:
    """Adds a copy of each table. `datasets` are by place."""
    for table in tables:
        description = f"{table.draft.place}, as the source has it."
        cells = table_cells(table.draft, table.table, datasets[table.draft.place])
        rows.tables.append({**cells, "description": description})
        rows.columns.extend({"table": table.table, **row} for row in _columns(table))


def _columns(table: StagedTable) -> Iterator[Row]:
    """Yields a table's rows of columns.csv. A foreign key is normalized like its parent's key, so that the two join."""
    steps = {
        column: part.draft.normalize
        for relationship in table.relationships
        for column, part in zip(relationship.columns, relationship.parent.key, strict=True)
        if part.draft.normalize and column.kind == "text"
    }
    for column, source in zip(table.columns, source_cells(table.draft), strict=True):
        draft = replace(column.draft, normalize=steps[column], required=False) if column in steps else column.draft
        yield column_cells(draft, column.name, source, column in table.key)


def event_times(table: StagedTable) -> list[StagedColumn]:
    """Lists the table's dates and times, with the likeliest time of the event first."""
    times = [c for c in table.columns if c.is_time and c.is_reportable and not c.draft.sensitive]
    return sorted(times, key=lambda c: (not (c.draft.required or c in table.key), is_creation_time(c.name)))


def event_tables(tables: Sequence[StagedTable]) -> dict[StagedTable, str]:
    """Finds the tables that record events, each with the reason for thinking so.

    An event has a time, refers to something, and has no name of its own. The lines of an event are events too.
    """
    tables = [table for table in tables if not any(_is_partition_of(table, whole) for whole in tables)]
    named = [table for table in tables if any(is_own_name(c.name, table.name) for c in table.attributes)]
    describing = {each.parent for table in named for each in table.relationships}
    events = {}
    for table in tables:
        times = event_times(table)
        if all(is_creation_time(time.name) for time in times) and (table in describing or _is_many_to_many(table)):
            continue  # any row has a time of creation, an address too
        if times and table not in named and any(each.parent is not table for each in table.relationships):
            events[table] = f"it has a time, {times[0].name}, and refers to other tables"
    for table in tables:
        for each in table.relationships:
            is_owned = table not in named or all(c.draft.required or c in table.key for c in each.columns)
            if table not in events and each.parent in events and table.measures and is_owned:
                events[table] = f"it has amounts, and its rows are lines of {each.parent.name}"
    return {table: events[table] for table in tables if table in events}


def _is_partition_of(table: StagedTable, whole: StagedTable) -> bool:
    """Whether it looks like some of another table's rows, as `payment_2026_01` does beside `payment`."""
    is_named_so = table.name.startswith(f"{whole.name}_") and any(map(str.isdigit, table.name[len(whole.name) :]))
    return is_named_so and [c.name for c in table.columns] == [c.name for c in whole.columns]


def _is_many_to_many(table: StagedTable) -> bool:
    """Whether it is a many-to-many table: its key is made of foreign keys, or it holds little but those."""
    holds_more = [column for column in table.attributes if not is_creation_time(column.name)]
    return len(table.key_relationships) > 1 or (len(table.relationships) > 1 and not holds_more)


def bridge_tables(tables: Sequence[StagedTable], events: Collection[StagedTable]) -> list[StagedTable]:
    """Finds the many-to-many tables. One that others refer to, as a rental does to an item in stock, is a thing."""
    parents = {each.parent for table in tables for each in table.relationships}
    return [table for table in tables if _is_many_to_many(table) and table not in events and table not in parents]


def ancestors(table: StagedTable) -> list[StagedTable]:
    """Lists the table, and all that it refers to, directly or not."""
    return reach([table], lambda child: [each.parent for each in child.relationships])
