"""The `Warehouse` protocol on a database server."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager

import polars as pl
import sqlalchemy as sa

from metaflow_dagster.errors import Refused, Unavailable
from metaflow_dagster.frames.dtypes import dtype_of
from metaflow_dagster.warehouse.base import Columns, StoredColumn, Where
from metaflow_dagster.warehouse.names import numbered, renamed
from metaflow_dagster.warehouse.schema_changes import SchemaChange
from metaflow_dagster.warehouse.sql.clauses import Clauses, Expression
from metaflow_dagster.warehouse.sql.null_patterns import by_null_pattern
from metaflow_dagster.warehouse.sql.server import Server
from metaflow_dagster.warehouse.streams import Chunks


class ServerWarehouse:
    parallel_processes = True

    def __init__(self, server: Server) -> None:
        self._server, self._session = server, server.session
        self.stores_nul = server.stores_nul
        self._changed: set[str] = set()  # tables that may have old values in their files

    def another(self) -> "ServerWarehouse":
        return ServerWarehouse(self._server.another())

    def close(self) -> None:
        self._session.close()

    def prepare(self, schemas: Sequence[str]) -> None:
        with self._session.working():
            self._server.prepare(schemas)

    def purge(self, also: Sequence[str] = ()) -> str | None:
        changed, self._changed = {*self._changed, *also}, set()
        with self._session.working():
            tables = [found for table in sorted(changed) if (found := self._server.find(table))]
        return self._server.purge(tables)

    def compact(self) -> tuple[int, int]:
        raise Refused("Only a DuckDB warehouse can be compacted. A server looks after its own files.")

    def transaction(self, commit: bool = True) -> AbstractContextManager[None]:
        return self._session.transaction(commit)

    def locked(self, tables: Sequence[str], waiting: Callable[[str], None]) -> AbstractContextManager[None]:
        return self._server.locked(tables, waiting)

    def stop_waiting(self) -> None:
        self._server.stop_waiting()

    def next_id(self) -> int:
        with self._session.working():
            return self._server.next_id()

    def start_ids_after(self, last: int) -> None:
        with self._session.working():
            self._server.start_ids_after(last)

    def describe(self, table: str) -> tuple[StoredColumn, ...] | None:
        with self._session.working():
            found = self._server.find(table)
        return found.columns if found else None

    def tables(self) -> list[str]:
        with self._session.working():
            return sorted(self._server.tables())

    def views(self) -> dict[str, str]:
        with self._session.working():
            return self._server.views()

    def alter(self, change: SchemaChange) -> None:
        with self._session.working():
            self._server.alter(change)

    def read(self, table: str, columns: Columns, where: Where = (), keys: pl.DataFrame | None = None) -> pl.DataFrame:
        chunks: list[pl.DataFrame] = []
        with self._about(table) as clauses:
            for tests in self._choices(clauses, where, keys):
                chunks += self._server.copy_out(clauses.select(columns).where(*tests), columns)
        if not chunks:
            return pl.DataFrame([pl.Series(name, dtype=dtype_of(kind)) for name, kind in columns.items()])
        return renamed(pl.concat(map(numbered, chunks)), columns)

    def stream(
        self, table: str, columns: Columns, where: Where = (), order_by: Sequence[str] = ()
    ) -> Iterator[pl.DataFrame]:
        return self._session.stream.track(self._stream(table, columns, where, order_by))

    def count(self, table: str, where: Where = ()) -> int:
        with self._about(table) as clauses:
            return int(self._session.execute(clauses.count().where(*clauses.tests(where))).scalar_one())

    def maximum(self, table: str, column: str, where: Where = ()) -> object:
        with self._about(table) as clauses:
            select = sa.select(clauses.maximum(column).label("greatest")).where(*clauses.tests(where))
            return self._session.execute(select).scalar_one()

    def insert(self, table: str, rows: pl.DataFrame) -> None:
        with self._about(table) as clauses:
            if not rows.is_empty():
                self._server.copy_in(clauses.stored, rows)

    def update(self, table: str, rows: pl.DataFrame, on: Sequence[str], to: Mapping[str, str] | None = None) -> int:
        to = {name: name for name in rows.columns if name not in on} if to is None else to
        moves_keys = not set(on).isdisjoint(to.values())  # then a second statement would find the first one's rows
        groups = [rows] if moves_keys and not rows.is_empty() else by_null_pattern(rows, on)
        self._changed.add(table)
        with self._about(table) as clauses:
            self._server.before_lookup(clauses.stored)
            return sum(self._update(clauses, group, on, to) for group in groups)

    def overwrite(self, table: str, rows: pl.DataFrame, on: Sequence[str], changed: Sequence[str]) -> None:
        """In the order of their keys, which is mostly that of the table's pages."""
        narrow = numbered(pl.DataFrame([rows.get_column(name) for name in (*on, *changed)]))
        self.update(table, renamed(narrow.sort(narrow.columns[: len(on)]), [*on, *changed]), on)

    def delete(self, table: str, where: Where = (), keys: pl.DataFrame | None = None) -> int:
        self._changed.add(table)
        with self._about(table) as clauses:
            statements = (sa.delete(clauses.table).where(*tests) for tests in self._choices(clauses, where, keys))
            return sum(self._session.execute(statement).rowcount for statement in statements)

    def query(self, sql: str) -> Iterator[pl.DataFrame]:
        return self._session.stream.track(self._query(sql))

    def _query(self, sql: str) -> Chunks:
        with self._session.working():
            yield from self._server.query(sql)

    def _stream(self, table: str, columns: Columns, where: Where, order_by: Sequence[str]) -> Chunks:
        with self._about(table) as clauses:
            order = [part for name in order_by for part in clauses.order_by(name)]
            select = clauses.select(columns).where(*clauses.tests(where)).order_by(*order)
            yield from self._server.copy_out(select, columns)

    @contextmanager
    def _about(self, table: str) -> Iterator[Clauses]:
        with self._session.working(), ExitStack() as staging:
            if not (stored := self._server.find(table)):
                raise Unavailable(f"The warehouse has no table {table}.")
            yield self._server.clauses(stored, staging)

    def _choices(self, clauses: Clauses, where: Where, keys: pl.DataFrame | None) -> Iterator[list[Expression]]:
        """The tests of each statement that it takes to reach the rows. No row passes two of them."""
        if keys is None:
            yield clauses.tests(where)
            return
        self._server.before_lookup(clauses.stored)
        tests = clauses.tests(where)
        for group in by_null_pattern(keys, keys.columns):
            yield [*tests, clauses.among(group)]

    def _update(self, clauses: Clauses, rows: pl.DataFrame, on: Sequence[str], to: Mapping[str, str]) -> int:
        staged = clauses.stage(rows)
        matches = clauses.matching(rows, staged, on)
        values = {
            clauses.column(column): clauses.assignable(
                rows.get_column(name), staged.c[rows.get_column_index(name)], column
            )
            for name, column in to.items()
        }
        if not values:
            return int(self._session.execute(clauses.count().where(*matches)).scalar_one())
        return self._session.execute(sa.update(clauses.table).values(values).where(*matches)).rowcount
