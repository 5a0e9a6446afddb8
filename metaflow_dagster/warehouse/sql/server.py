"""What SQLAlchemy cannot say for every server."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import polars as pl
import sqlalchemy as sa

from metaflow_dagster.warehouse.base import Columns, StoredColumn
from metaflow_dagster.warehouse.schema_changes import SchemaChange
from metaflow_dagster.warehouse.sql.session import Session

if TYPE_CHECKING:
    from metaflow_dagster.warehouse.sql.clauses import Clauses


@dataclass(frozen=True)
class ServerTable:
    """A table as the server spells it."""

    schema: str
    name: str
    columns: tuple[StoredColumn, ...]
    native_types: dict[str, str]  # by column: the server's own name for its type, without a length

    def __str__(self) -> str:
        return f"{self.schema}.{self.name}"


class Server(Protocol):
    """Every method but `another`, `locked`, `stop_waiting` and `purge` is called inside a transaction of `session`."""

    session: Session
    stores_nul: bool

    def another(self) -> "Server": ...

    def locked(self, tables: Sequence[str], waiting: Callable[[str], None]) -> AbstractContextManager[None]: ...

    def stop_waiting(self) -> None: ...

    def find(self, table: str) -> ServerTable | None: ...

    def tables(self) -> list[str]: ...

    def views(self) -> dict[str, str]: ...

    def prepare(self, schemas: Sequence[str]) -> None: ...

    def alter(self, change: SchemaChange) -> None: ...

    def next_id(self) -> int: ...

    def start_ids_after(self, last: int) -> None: ...

    def purge(self, tables: Sequence[ServerTable]) -> str | None: ...

    def clauses(self, table: ServerTable, staging: ExitStack) -> "Clauses": ...

    def before_lookup(self, table: ServerTable) -> None:
        """Brings the table's indexes and statistics up to date."""

    def copy_in(self, table: ServerTable, rows: pl.DataFrame) -> None: ...

    def copy_out(self, select: sa.Select[Any], columns: Columns) -> Iterator[pl.DataFrame]:
        """At least one chunk."""

    def staged(self, rows: pl.DataFrame) -> AbstractContextManager[sa.FromClause]:
        """The rows as something to join, with columns c0, c1 and so on."""

    def query(self, sql: str) -> Iterator[pl.DataFrame]: ...
