"""A source database as the staging tables that a drafted star or vault is built on."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from metaflow_dagster.home.discovery import clues
from metaflow_dagster.home.discovery.draft import Draft, DraftColumn, DraftTable
from metaflow_dagster.home.discovery.naming import Names, snake_case
from metaflow_dagster.home.discovery.seed_writing import Row, SeedRows, column_cells, source_cells, table_cells
from metaflow_dagster.metadata.name_checks import VIEW_SUFFIX
from metaflow_dagster.metadata.settings import Settings

_KEY_ENDING = re.compile(r"(^|_)(id|key|code|no)$")
_NUMBERS = (None, "int", "bigint", "decimal", "double")  # a database's decimal of no size has no type yet


@dataclass(frozen=True)
class StagedColumn:
    name: str
    draft: DraftColumn

    @property
    def kind(self) -> str | None:
        return self.draft.type.kind if self.draft.type else None

    @property
    def type(self) -> str:
        """Its cell for the tables that staging feeds. Only staging limits a text's length."""
        return str(replace(self.draft.type, length=None)) if self.draft.type else ""

    @property
    def is_time(self) -> bool:
        return self.kind in ("date", "timestamp")

    @property
    def is_for_readers(self) -> bool:
        """Passwords, pictures and the source's own record of when a row changed stay in staging."""
        is_change_time = self.is_time and clues.is_change_time(self.name)
        return not (self.kind == "binary" or clues.is_secret(self.name) or is_change_time)


@dataclass(frozen=True)
class Relationship:
    """A foreign key."""

    role: str  # what the parent is to the child, such as `support_rep`
    columns: tuple[StagedColumn, ...]  # in the order of the parent's key
    parent: "StagedTable"


@dataclass(eq=False)
class StagedTable:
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
        """The columns for readers that are in no key."""
        return [c for c in self.columns if c.is_for_readers and c not in self.key and c not in self.foreign_keys]

    def shows(self, column: StagedColumn) -> bool:
        """Whether a column leaves staging. A binary one does if it is a foreign key, as a UUID often is."""
        return column.is_for_readers or (column.kind == "binary" and column in self.foreign_keys)

    @property
    def measures(self) -> list[StagedColumn]:
        return [c for c in self.attributes if c.kind in _NUMBERS and not clues.is_identifier(c.name)]

    @property
    def key_relationships(self) -> list[Relationship]:
        """The foreign keys that make up its whole primary key. Empty if the key has any other column."""
        inside = [each for each in self.relationships if set(each.columns) <= set(self.key)]
        return inside if {column for each in inside for column in each.columns} == set(self.key) else []


def staged_tables(draft: Draft, schema: str, settings: Settings) -> list[StagedTable]:
    """Names the source's tables and columns in snake case, which needs no quotes in any warehouse."""
    names, tables = Names(), {}
    for table in draft.tables:
        own = Names(settings.audit_columns.values())
        columns = tuple(StagedColumn(own.take(snake_case(c.header, "column")), c) for c in table.columns)
        name = snake_case(table.name, "data").removesuffix(VIEW_SUFFIX)
        tables[table.place] = StagedTable(names.take(name), schema, table, columns)
    for staged in tables.values():
        roles, parents = Names(), [reference.parent for reference in staged.draft.references]
        for reference in sorted(set(staged.draft.references), key=lambda each: (each.columns, each.parent)):
            columns, parent = tuple(staged.columns[n] for n in reference.columns), tables[reference.parent]
            plain = parent is not staged and parents.count(reference.parent) == 1
            staged.relationships.append(Relationship(roles.take(_role(columns, parent, plain)), columns, parent))
    return list(tables.values())


def _role(columns: Sequence[StagedColumn], parent: StagedTable, parent_name_is_enough: bool) -> str:
    """`support_rep_id` gives `support_rep`. A name that does not end like a key, as `l_partkey`, says less."""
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
    """A foreign key is normalized like its parent's key, so that queries can join the two."""
    steps = {
        column: part.draft.normalize
        for relationship in table.relationships
        for column, part in zip(relationship.columns, relationship.parent.key, strict=True)
        if part.draft.normalize and column.kind == "text"
    }
    for column, source in zip(table.columns, source_cells(table.draft), strict=True):
        draft = replace(column.draft, normalize=steps[column], required=False) if column in steps else column.draft
        yield column_cells(draft, column.name, source, column in table.key)
