"""What loading needs of a warehouse: rows by key, bulk writes, schema changes, transactions and locks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Literal, Protocol

import polars as pl

from metaflow_dagster.metadata.column_types import ColumnType
from metaflow_dagster.warehouse.schema_changes import SchemaChange

BOOKKEEPING_SCHEMA = "_mfd"
ROW_GROUP = 122_880  # rows. DuckDB writes a full row group at once. A partial one waits, and is written twice.


@dataclass(frozen=True)
class StoredColumn:
    """A column as the warehouse has it."""

    name: str
    type: ColumnType | None  # None: a type that the product does not know, such as a list. DuckDB keeps no lengths.
    exact: bool = True  # False: the stored type is narrower than `type` (smallint, real, timestamp(0))


@dataclass(frozen=True)
class Condition:
    """A test of one column. `in` takes a sequence. To `=`, `!=` and `in`, NULL is a value like any other."""

    column: str
    operator: Literal["=", "!=", "<", "<=", ">", ">=", "in"]
    value: object


Where = Sequence[Condition]  # all must hold
Columns = Mapping[str, ColumnType]


class Warehouse(Protocol):
    """One connection, for one thread at a time.

    Tables are named `schema.name`, and the schema ends at the first dot. Frames carry the stored column names, with
    the dtypes of `dtype_of`. Wherever rows are matched on columns, NULL matches NULL. Failures raise `Unavailable`,
    and the transaction can then only roll back. A name or value that cannot be stored as it is raises `Held`.
    """

    parallel_processes: bool  # whether several processes may load at once
    stores_nul: bool  # whether text may have the character U+0000

    def prepare(self, schemas: Sequence[str]) -> None:
        """Lets threads create tables in these schemas, and call `next_id`, at once without conflict.

        Call it outside any transaction, before the threads start. DuckDB drops the schemas that are still empty on
        closing; a server keeps them, so `plan` must not call it. Tables that the threads share must be committed
        before they start, too.
        """

    def purge(self, also: Sequence[str] = ()) -> str | None:
        """Has the engine clear old values from its files: of the tables that this connection has changed, and `also`.

        Call it outside any transaction. Where only an administrator can do that, it gives a note that says how.
        """

    def compact(self) -> tuple[int, int]:
        """Rewrites the warehouse's file as small as it can be, and gives its bytes before and after.

        Call it outside any transaction. A server, which looks after its own files, raises `Refused`.
        """

    def connect_again(self) -> "Warehouse":
        """Opens a second connection to the same warehouse, for another thread."""

    def close(self) -> None: ...

    def transaction(self, commit: bool = True) -> AbstractContextManager[None]:
        """Commits on leaving, unless there is an error or `commit` is false. An inner one joins the outer one."""

    def locked(self, tables: Sequence[str], waiting: Callable[[str], None]) -> AbstractContextManager[None]:
        """Keeps other processes from loading these tables. Tells `waiting` who holds them, if it has to wait."""

    def stop_waiting(self) -> None:
        """Ends a wait in `locked`, now or later, with `KeyboardInterrupt`. Any thread may call it."""

    def next_id(self) -> int:
        """Gives the id for a new load: a positive number greater than any that a committed load has used."""

    def start_ids_after(self, last: int) -> None:
        """Has `next_id` go on from another warehouse's numbers. Call it in a transaction, before any load."""

    def describe(self, table: str) -> tuple[StoredColumn, ...] | None:
        """Gives the table's columns in order, or None if there is no such table. Case is ignored in its name."""

    def tables(self) -> list[str]:
        """Lists every table in name order, the bookkeeping ones included. Views are left out."""

    def views(self) -> dict[str, str]:
        """Lists every view, whoever made it, with its query or the statement that created it."""

    def alter(self, change: SchemaChange) -> None:
        """Applies one schema change."""

    def read(self, table: str, columns: Columns, where: Where = (), keys: pl.DataFrame | None = None) -> pl.DataFrame:
        """Reads the columns, cast to the given types, of the rows that meet `where` and match a row of `keys`.

        The rows come in no particular order, and each only once.
        """

    def stream(
        self, table: str, columns: Columns, where: Where = (), order_by: Sequence[str] = ()
    ) -> Iterator[pl.DataFrame]:
        """Reads like `read`, in at least one chunk of bounded size. Any other call closes the stream.

        Only `order_by` promises an order: text goes by code point, and NULL comes last.
        """

    def count(self, table: str, where: Where = ()) -> int:
        """Counts the rows that meet `where`."""

    def maximum(self, table: str, column: str, where: Where = ()) -> object:
        """Gives the column's greatest value among the rows that meet `where`, or None."""

    def insert(self, table: str, rows: pl.DataFrame) -> None:
        """Adds the rows in their order. Columns that they lack get their default."""

    def update(self, table: str, rows: pl.DataFrame, on: Sequence[str], to: Mapping[str, str] | None = None) -> int:
        """Writes each row to the stored rows that it matches `on`, and counts those.

        `to` maps a frame column to the stored column that it sets, which may be one of `on`. By default every column
        but those of `on` sets the column of the same name. No two of the rows may be equal in `on`.
        """

    def overwrite(self, table: str, rows: pl.DataFrame, on: Sequence[str], changed: Sequence[str]) -> None:
        """Updates the `changed` columns from whole rows, each of which matches exactly one stored row."""

    def delete(self, table: str, where: Where = (), keys: pl.DataFrame | None = None) -> int:
        """Deletes the rows that meet `where` and match a row of `keys`, and counts them."""

    def query(self, sql: str) -> Iterator[pl.DataFrame]:
        """Streams the result of one SELECT that a user wrote; anything else is a `UsageError`.

        Repeated column names are made distinct. Any other call closes the stream.
        """
