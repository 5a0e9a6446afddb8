"""What each kind of database server must implement, because SQLAlchemy cannot express it for all of them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import polars as pl
import sqlalchemy as sa

from metaflow_dagster.warehouse.base import BOOKKEEPING_SCHEMA, Columns, StoredColumn
from metaflow_dagster.warehouse.schema_changes import SchemaChange
from metaflow_dagster.warehouse.sql.session import Session, TableLocks

if TYPE_CHECKING:
    from metaflow_dagster.warehouse.sql.clauses import Clauses

LOAD_ID_SEQUENCE = f"{BOOKKEEPING_SCHEMA}.load_id"


@dataclass(frozen=True)
class ServerTable:
    """A stored table and its columns, with the names in the case that the server has them."""

    schema: str
    name: str
    columns: tuple[StoredColumn, ...]
    native_types: dict[str, str]  # by column: the server's own name for its type, without a length

    def __str__(self) -> str:
        return f"{self.schema}.{self.name}"


Table = TypeVar("Table", bound=ServerTable)


class SystemCatalog(ABC, Generic[Table]):
    """Looks up tables in the server's system catalog.

    A table that was found is cached until the transaction ends. The cache outlives a commit only while the session
    holds table locks, since no other process can then have changed the tables.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._cache: dict[str, Table] = {}
        session.after_transaction.append(self._after_transaction)

    def find(self, table: str) -> Table | None:
        """Finds the table `schema.name`, whatever the case of its name."""
        if table not in self._cache and (found := self._read_table(table)):
            self._cache[table] = found
        return self._cache.get(table)

    def forget(self, table: ServerTable | None = None) -> None:
        """Removes one table from the cache, or all."""
        self._cache = {name: cached for name, cached in self._cache.items() if table and str(cached) != str(table)}

    @abstractmethod
    def tables(self) -> list[str]:
        """Lists every table as `schema.name`."""

    @abstractmethod
    def views(self) -> dict[str, str]:
        """Gives every view's definition, by `schema.name`."""

    @abstractmethod
    def _read_table(self, table: str) -> Table | None:
        """Does what `find` does, without the cache."""

    def _after_transaction(self, committed: bool) -> None:
        if not (committed and self._session.holds_locks):
            self.forget()


class Server(ABC):
    """One connection to one kind of server. `ServerWarehouse` builds the `Warehouse` protocol on it.

    A method without a docstring does what its namesake in `Warehouse` does. Every method but `connect_again` and
    `purge` is called inside a transaction of `session`.
    """

    session: Session
    catalog: SystemCatalog[Any]
    locks: TableLocks
    stores_nul: bool

    @abstractmethod
    def connect_again(self) -> "Server": ...

    @abstractmethod
    def prepare(self, schemas: Sequence[str]) -> None: ...

    @abstractmethod
    def alter(self, change: SchemaChange) -> None: ...

    @abstractmethod
    def next_id(self) -> int: ...

    @abstractmethod
    def start_ids_after(self, last: int) -> None: ...

    @abstractmethod
    def purge(self, tables: Sequence[ServerTable]) -> str | None: ...

    @abstractmethod
    def query(self, sql: str) -> Iterator[pl.DataFrame]: ...

    @abstractmethod
    def clauses(self, table: ServerTable, staging: ExitStack) -> "Clauses":
        """Gives the builder of this server's statements on the table."""

    @abstractmethod
    def before_lookup(self, table: ServerTable) -> None:
        """Brings the table's indexes and statistics up to date."""

    @abstractmethod
    def copy_in(self, table: ServerTable, rows: pl.DataFrame) -> None:
        """Inserts the rows in bulk."""

    @abstractmethod
    def copy_out(self, select: sa.Select[Any], columns: Columns) -> Iterator[pl.DataFrame]:
        """Streams the statement's result with these names and types, in at least one chunk."""

    @abstractmethod
    def staged(self, rows: pl.DataFrame) -> AbstractContextManager[sa.FromClause]:
        """Sends the rows to the server as a relation that a statement can join, with columns c0, c1 and so on."""
