"""Schema changes as values: a warehouse applies them, and `plan` prints them."""

from collections.abc import Mapping
from dataclasses import dataclass

from metaflow_dagster.metadata.column_types import ColumnType

DEFINED_VIEW = "Kept by metaflow_dagster, from views.csv: "


@dataclass(frozen=True)
class CreateTable:
    """Creates a table, and its schema if need be."""

    table: str
    columns: Mapping[str, ColumnType]
    updated: bool = False  # whether loads will change its rows

    def __str__(self) -> str:
        return f"create table {self.table} ({', '.join(f'{name} {kind}' for name, kind in self.columns.items())})"


@dataclass(frozen=True)
class DropTable:
    table: str

    def __str__(self) -> str:
        return f"drop table {self.table}"


@dataclass(frozen=True)
class RenameTable:
    """Renames a table, or moves it to another schema, with its rows, comments, indexes and grants.

    A view that `CreateView` made and named after the table, such as `dw.t_current`, is renamed with it. So the view
    keeps its grants, which dropping it first would lose.
    """

    table: str
    new_name: str

    def __str__(self) -> str:
        return f"alter table {self.table} rename to {self.new_name}"

    def view_name(self, view: str) -> str:
        """Gives the name that one of the table's views has afterwards."""
        follows = view[: len(self.table)].casefold() == self.table.casefold()
        return self.new_name + view[len(self.table) :] if follows else view


@dataclass(frozen=True)
class AddColumn:
    table: str
    column: str
    type: ColumnType
    fill: object = None  # for the rows already stored

    def __str__(self) -> str:
        return f"alter table {self.table} add column {self.column} {self.type}"


@dataclass(frozen=True)
class WidenColumn:
    table: str
    column: str
    type: ColumnType

    def __str__(self) -> str:
        return f"alter table {self.table} alter column {self.column} type {self.type}"


@dataclass(frozen=True)
class RenameColumn:
    table: str
    column: str
    new_name: str

    def __str__(self) -> str:
        return f"alter table {self.table} rename column {self.column} to {self.new_name}"


@dataclass(frozen=True)
class DropColumn:
    table: str
    column: str

    def __str__(self) -> str:
        return f"alter table {self.table} drop column {self.column}"


@dataclass(frozen=True)
class CreateView:
    """Creates or replaces a view of all the columns, for the rows whose boolean `flags` have the given values."""

    view: str
    table: str
    flags: Mapping[str, bool]

    def __str__(self) -> str:
        condition = " and ".join(name if value else f"not {name}" for name, value in self.flags.items())
        return f"create or replace view {self.view} as select * from {self.table} where {condition}"


@dataclass(frozen=True)
class DefineView:
    """Creates or replaces a view of a user's query, unless it has that query already.

    It outlives a widened column. It may go when a table or column that it reads is dropped, and is then defined again.
    """

    view: str
    sql: str

    def __str__(self) -> str:
        return f"create or replace view {self.view} as {self.sql}"

    @property
    def comment(self) -> str:
        """The comment that marks the stored view as one of views.csv, and records its query."""
        return DEFINED_VIEW + self.sql


@dataclass(frozen=True)
class DropView:
    """Drops a view, if it exists."""

    view: str

    def __str__(self) -> str:
        return f"drop view if exists {self.view}"


@dataclass(frozen=True)
class CreateIndex:
    """Says that rows will be looked up by these columns. A back end that gains nothing by an index makes none."""

    table: str
    columns: tuple[str, ...]

    def __str__(self) -> str:
        return f"create index on {self.table} ({', '.join(self.columns)})"


@dataclass(frozen=True)
class SetPrimaryKey:
    """Says which columns identify a row, if any do, and which others are never NULL.

    A server declares that for BI tools and replication, where the stored rows allow it. It replaces a key that an
    earlier `SetPrimaryKey` made, and never the user's own. DuckDB declares nothing, since a key slows every write.
    """

    table: str
    columns: tuple[str, ...]
    not_null: tuple[str, ...] = ()

    def __str__(self) -> str:
        action = f"add primary key ({', '.join(self.columns)})" if self.columns else "drop primary key"
        return f"alter table {self.table} {action}"


@dataclass(frozen=True)
class Comment:
    """Sets the description of a column, or of the table if `column` is None."""

    table: str
    column: str | None
    text: str

    def __str__(self) -> str:
        subject = f"column {self.table}.{self.column}" if self.column else f"table {self.table}"
        return f"comment on {subject} is {self.text!r}"


SchemaChange = (
    CreateTable
    | DropTable
    | RenameTable
    | AddColumn
    | WidenColumn
    | RenameColumn
    | DropColumn
    | CreateView
    | DefineView
    | DropView
    | CreateIndex
    | SetPrimaryKey
    | Comment
)
