"""Implements the `Warehouse` protocol on a database server."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager

import polars as pl
import sqlalchemy as sa

from metaflow_dagster.errors import Refused
from metaflow_dagster.frames.dtypes import dtype_of
from metaflow_dagster.warehouse.base import Columns, StoredColumn, Where
from metaflow_dagster.warehouse.errors import no_such_table
from metaflow_dagster.warehouse.names import numbered, renamed
from metaflow_dagster.warehouse.schema_changes import SchemaChange
from metaflow_dagster.warehouse.sql.clauses import Clauses, Expression
from metaflow_dagster.warehouse.sql.server import Server, ServerTable, SystemCatalog
from metaflow_dagster.warehouse.streams import Chunks

_MOST_GROUPS = 16


class ServerWarehouse:
    """Builds the statements that all servers share, and leaves the rest to its `Server`."""

    parallel_processes = True

    def __init__(self, server: Server) -> None:
        self._server, self._session = server, server.session
        self._catalog: SystemCatalog[ServerTable] = server.catalog
        self.stores_nul = server.stores_nul
        self._changed: set[str] = set()  # tables that may have old values in their files

    def connect_again(self) -> "ServerWarehouse":
        return ServerWarehouse(self._server.connect_again())

    def close(self) -> None:
        self._session.close()

    def prepare(self, schemas: Sequence[str]) -> None:
        with self._session.operation():
            self._server.prepare(schemas)

    def purge(self, also: Sequence[str] = ()) -> str | None:
        changed, self._changed = {*self._changed, *also}, set()
        with self._session.operation():
            tables = [found for table in sorted(changed) if (found := self._catalog.find(table))]
        return self._server.purge(tables)

    def compact(self) -> tuple[int, int]:
        raise Refused("Only a DuckDB warehouse can be compacted. A server looks after its own files.")

    def transaction(self, commit: bool = True) -> AbstractContextManager[None]:
        return self._session.transaction(commit)

    @contextmanager
    def locked(self, tables: Sequence[str], waiting: Callable[[str], None]) -> Iterator[None]:
        """Takes the locks, and empties the catalog's cache, which holds only while they are held."""
        with self._server.locks.holding(tables, waiting):
            self._catalog.forget()
            try:
                yield
            finally:
                self._catalog.forget()

    def stop_waiting(self) -> None:
        self._server.locks.stopping.set()

    def next_id(self) -> int:
        with self._session.operation():
            return self._server.next_id()

    def start_ids_after(self, last: int) -> None:
        with self._session.operation():
            self._server.start_ids_after(last)

    def describe(self, table: str) -> tuple[StoredColumn, ...] | None:
        with self._session.operation():
            found = self._catalog.find(table)
        return found.columns if found else None

    def tables(self) -> list[str]:
        with self._session.operation():
            return sorted(self._catalog.tables())

    def views(self) -> dict[str, str]:
        with self._session.operation():
            return self._catalog.views()

    def alter(self, change: SchemaChange) -> None:
        with self._session.operation():
            self._server.alter(change)

    def read(self, table: str, columns: Columns, where: Where = (), keys: pl.DataFrame | None = None) -> pl.DataFrame:
        chunks: list[pl.DataFrame] = []
        with self._clauses_for(table) as clauses:
            for conditions in self._filters(clauses, where, keys):
                chunks += self._server.copy_out(clauses.select(columns).where(*conditions), columns)
        if not chunks:
            return pl.DataFrame([pl.Series(name, dtype=dtype_of(kind)) for name, kind in columns.items()])
        return renamed(pl.concat(map(numbered, chunks)), columns)

    def stream(
        self, table: str, columns: Columns, where: Where = (), order_by: Sequence[str] = ()
    ) -> Iterator[pl.DataFrame]:
        return self._session.stream.track(self._stream(table, columns, where, order_by))

    def count(self, table: str, where: Where = ()) -> int:
        with self._clauses_for(table) as clauses:
            return int(self._session.execute(clauses.count().where(*clauses.conditions(where))).scalar_one())

    def maximum(self, table: str, column: str, where: Where = ()) -> object:
        with self._clauses_for(table) as clauses:
            select = sa.select(clauses.maximum(column).label("greatest")).where(*clauses.conditions(where))
            return self._session.execute(select).scalar_one()

    def insert(self, table: str, rows: pl.DataFrame) -> None:
        with self._clauses_for(table) as clauses:
            if not rows.is_empty():
                self._server.copy_in(clauses.stored, rows)

    def update(self, table: str, rows: pl.DataFrame, on: Sequence[str], to: Mapping[str, str] | None = None) -> int:
        to = {name: name for name in rows.columns if name not in on} if to is None else to
        moves_keys = not set(on).isdisjoint(to.values())  # then a second statement would find the first one's rows
        groups = [rows] if moves_keys and not rows.is_empty() else _by_null_pattern(rows, on)
        self._changed.add(table)
        with self._clauses_for(table) as clauses:
            self._server.before_lookup(clauses.stored)
            return sum(self._update(clauses, group, on, to) for group in groups)

    def overwrite(self, table: str, rows: pl.DataFrame, on: Sequence[str], changed: Sequence[str]) -> None:
        """Updates the rows in the order of their keys, which is mostly that of the table's pages."""
        narrow = numbered(pl.DataFrame([rows.get_column(name) for name in (*on, *changed)]))
        self.update(table, renamed(narrow.sort(narrow.columns[: len(on)]), [*on, *changed]), on)

    def delete(self, table: str, where: Where = (), keys: pl.DataFrame | None = None) -> int:
        self._changed.add(table)
        with self._clauses_for(table) as clauses:
            statements = (
                sa.delete(clauses.table).where(*conditions) for conditions in self._filters(clauses, where, keys)
            )
            return sum(self._session.execute(statement).rowcount for statement in statements)

    def query(self, sql: str) -> Iterator[pl.DataFrame]:
        return self._session.stream.track(self._query(sql))

    def _query(self, sql: str) -> Chunks:
        with self._session.operation():
            yield from self._server.query(sql)

    def _stream(self, table: str, columns: Columns, where: Where, order_by: Sequence[str]) -> Chunks:
        with self._clauses_for(table) as clauses:
            order = [part for name in order_by for part in clauses.order_by(name)]
            select = clauses.select(columns).where(*clauses.conditions(where)).order_by(*order)
            yield from self._server.copy_out(select, columns)

    @contextmanager
    def _clauses_for(self, table: str) -> Iterator[Clauses]:
        """Starts an operation on a table, and yields the builder of its clauses."""
        with self._session.operation(), ExitStack() as staging:
            if not (stored := self._catalog.find(table)):
                raise no_such_table(table)
            yield self._server.clauses(stored, staging)

    def _filters(self, clauses: Clauses, where: Where, keys: pl.DataFrame | None) -> Iterator[list[Expression]]:
        """Yields the WHERE conditions of each statement needed to reach the rows. No row meets two of them."""
        if keys is None:
            yield clauses.conditions(where)
            return
        self._server.before_lookup(clauses.stored)
        conditions = clauses.conditions(where)
        for group in _by_null_pattern(keys, keys.columns):
            yield [*conditions, clauses.has_key_in(group)]

    def _update(self, clauses: Clauses, rows: pl.DataFrame, on: Sequence[str], to: Mapping[str, str]) -> int:
        staged = clauses.stage(rows)
        matches = clauses.join_conditions(rows, staged, on)
        values = {
            clauses.column(column): clauses.assignable(
                rows.get_column(name), staged.c[rows.get_column_index(name)], column
            )
            for name, column in to.items()
        }
        if not values:
            return int(self._session.execute(clauses.count().where(*matches)).scalar_one())
        return self._session.execute(sa.update(clauses.table).values(values).where(*matches)).rowcount


def _by_null_pattern(rows: pl.DataFrame, on: Sequence[str]) -> list[pl.DataFrame]:
    """Splits the rows into groups in which each of the columns `on` is always or never NULL.

    A group can be joined with `=` and `IS NULL` alone, so NULL matches NULL and the server still uses its indexes. With
    too many patterns for a statement each, the rows stay together.
    """
    nulls = [rows.get_column(name).alias("key").is_null() for name in on if rows.get_column(name).has_nulls()]
    if not nulls:
        return [] if rows.is_empty() else [rows]
    flags = [pl.lit(column.alias(f"null{position}")) for position, column in enumerate(nulls)]
    if pl.select(flags).n_unique() > _MOST_GROUPS:
        return [rows]
    return [renamed(group, rows.columns) for _, group in numbered(rows).group_by(flags)]
