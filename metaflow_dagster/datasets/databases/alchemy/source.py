"""A database that is read row by row, through its SQLAlchemy dialect."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import polars as pl
import sqlalchemy as sa
from sqlalchemy.engine.interfaces import ReflectedForeignKeyConstraint
from sqlalchemy.engine.reflection import ObjectKind

from metaflow_dagster.datasets.databases.alchemy.others import flavour_of
from metaflow_dagster.datasets.databases.alchemy.statements import Columns, Statements
from metaflow_dagster.datasets.databases.alchemy.values import as_series
from metaflow_dagster.datasets.databases.base import Field, ForeignKey, Request, Rows, SourceTable
from metaflow_dagster.frames.reading import SourceColumn
from metaflow_dagster.metadata.specs import ConnectionSpec

_BATCH_CELLS = 200_000


class AlchemySource:
    def __init__(self, connection: ConnectionSpec) -> None:
        url = sa.make_url(connection.url)
        self._flavour = flavour_of(url.get_backend_name())
        try:
            self._engine = self._flavour.engine(url, connection.options)
        except sa.exc.NoSuchModuleError as error:
            raise ImportError(f"SQLAlchemy has no dialect '{url.drivername}'") from error
        self._inspector = sa.inspect(self._engine)  # connects, and remembers all that it is told
        self._keys: dict[str, dict[str, tuple[str, ...]]] = {}
        self._views = cache(self._list_views)
        self.default_schema = self._inspector.default_schema_name or ""

    def schemas(self) -> Sequence[str]:
        system = re.compile(self._flavour.system_schemas, re.IGNORECASE)
        return [name for name in self._inspector.get_schema_names() if not system.fullmatch(name)]

    def names(self, schema: str) -> Sequence[str]:
        return [*self._inspector.get_table_names(schema), *self._views(schema)]

    def primary_keys(self, schema: str, names: Sequence[str]) -> Mapping[str, tuple[str, ...]]:
        keys = self._keys.setdefault(schema, {})
        if unknown := [name for name in names if name not in keys and name not in self._views(schema)]:
            found = self._inspector.get_multi_pk_constraint(schema, filter_names=unknown)
            keys.update({name: tuple(key["constrained_columns"]) for (_, name), key in found.items()})
        return keys

    def describe(self, schema: str) -> list[SourceTable]:
        if self._flavour.schemas_are_databases and self.default_schema not in ("", schema):
            return []
        names = self.names(schema)
        keys = self.primary_keys(schema, names)
        references = self._inspector.get_multi_foreign_keys(schema, kind=ObjectKind.TABLE)
        return [
            SourceTable(
                schema,
                str(name),
                self._columns(schema, name),
                keys.get(name, ()),
                tuple(_foreign_key(schema, key) for key in references.get((schema, name), ())),
                is_view=name in self._views(schema),
            )
            for name in names
        ]

    @contextmanager
    def rows(self, request: Request) -> Iterator[Rows]:
        statements = Statements(self._engine.dialect, self._flavour, request)
        with self._engine.connect() as connection:
            if isinstance(request.source, str):
                columns = self._query_columns(connection, statements, request)
                statement = statements.of_query(request.source, columns)
            else:
                columns = self._flavour.table_types(connection, *request.source)
                statement = statements.of_table(request.source, columns)
            with connection.execute(statement, execution_options={"stream_results": True}) as result:
                fields = [self._flavour.field(*column) for column in columns or self._result_columns(result)]
                yield Rows(fields, _batches(result, fields))

    def close(self) -> None:
        self._engine.dispose()

    def _list_views(self, schema: str) -> list[str]:
        views = self._inspector.get_view_names(schema)
        with suppress(NotImplementedError):
            return [*views, *self._inspector.get_materialized_view_names(schema)]
        return views

    def _columns(self, schema: str, name: str) -> tuple[SourceColumn, ...]:
        try:
            with self._engine.connect() as connection:
                fields = [self._flavour.field(*each) for each in self._flavour.table_types(connection, schema, name)]
        except (sa.exc.OperationalError, sa.exc.UnreflectableTableError) as error:
            if name in self._views(schema) and not getattr(error, "connection_invalidated", False):
                return ()  # a view of a table that is gone must not hide the rest of the database
            raise
        return tuple(SourceColumn(str(field.name), field.type) for field in fields)

    def _query_columns(self, connection: sa.Connection, statements: Statements, request: Request) -> Columns:
        """Empty if they can wait until the query has run."""
        query = str(request.source)
        if (declared := self._flavour.query_types(connection, statements.text(query))) is not None:
            return declared
        if request.since is None:
            return []
        with connection.execute(statements.shape_of(query)) as result:
            return self._result_columns(result)

    def _result_columns(self, result: sa.CursorResult[Any]) -> Columns:
        described = result.cursor.description if result.cursor else result.context.cursor.description
        return [(name, self._flavour.result_type(entry)) for name, entry in zip(result.keys(), described, strict=True)]


def _batches(result: sa.CursorResult[Any], fields: Sequence[Field]) -> Iterator[list[pl.Series]]:
    for rows in result.partitions(_BATCH_CELLS // len(fields)):
        yield [as_series(values, field) for values, field in zip(zip(*rows, strict=True), fields, strict=True)]


def _foreign_key(schema: str, key: ReflectedForeignKeyConstraint) -> ForeignKey:
    own, theirs = tuple(key["constrained_columns"]), tuple(key["referred_columns"])
    return ForeignKey(own, key["referred_schema"] or schema, key["referred_table"], theirs)
