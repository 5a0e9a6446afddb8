"""A database that is read row by row, through its SQLAlchemy dialect."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import sqlalchemy as sa
from sqlalchemy.engine.interfaces import ReflectedForeignKeyConstraint
from sqlalchemy.engine.reflection import ObjectKind

from metaflow_dagster.datasets.databases.alchemy.flavour import Columns
from metaflow_dagster.datasets.databases.alchemy.others import flavour_of
from metaflow_dagster.datasets.databases.alchemy.statements import Statements
from metaflow_dagster.datasets.databases.base import ForeignKey, ReadRequest, ResultSet, SourceTable, TableName
from metaflow_dagster.errors import Held, Unavailable
from metaflow_dagster.frames.reading import SourceColumn
from metaflow_dagster.metadata.specs import ConnectionSpec


class AlchemySource:
    """The `SourceDatabase` for any SQLAlchemy URL. Its `Flavour` has what is special to the database."""

    def __init__(self, connection: ConnectionSpec) -> None:
        url = sa.make_url(connection.url)
        self._flavour = flavour_of(url.get_backend_name())
        try:
            self._engine = self._flavour.engine(url, connection.options)
        except sa.exc.NoSuchModuleError as error:
            raise ImportError(f"SQLAlchemy has no dialect '{url.drivername}'") from error
        try:
            self._inspector = sa.inspect(self._engine)  # connects, and remembers all that it is told
        except sa.exc.DBAPIError as error:
            if remedy := self._flavour.login_remedy(str(error.orig)):
                raise Unavailable(f"{str(error.orig).rstrip('. ')}. {remedy}") from None
            raise
        self._synonyms: set[TableName] = set()
        self._keys: dict[str, dict[str, tuple[str, ...]]] = {}
        self._views = cache(self._list_views)
        self.default_schema = self._inspector.default_schema_name or ""

    def schemas(self) -> Sequence[str]:
        system = re.compile(self._flavour.system_schemas, re.IGNORECASE)
        return [name for name in self._inspector.get_schema_names() if not system.fullmatch(name)]

    def names(self, schema: str) -> Sequence[str]:
        return [*self._inspector.get_table_names(schema), *self._views(schema)]

    def synonym(self, schema: str, name: str) -> TableName | None:
        with self._engine.connect() as connection:
            found = self._flavour.synonym(connection, schema, name)
        if found:
            self._synonyms.add(found)
        return found

    def primary_keys(self, schema: str, names: Sequence[str]) -> Mapping[str, tuple[str, ...]]:
        keys = self._keys.setdefault(schema, {})
        names = [name for name in names if (schema, name) not in self._synonyms]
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
                normalize=self._normalizing(schema, name) if keys.get(name) else {},
                not_null=() if name in self._views(schema) else self._not_null(schema, name),
            )
            for name in names
        ]

    @contextmanager
    def rows(self, request: ReadRequest) -> Iterator[ResultSet]:
        statements = Statements(self._engine.dialect, self._flavour, request)
        with self._engine.connect() as connection:
            columns = self._declared_columns(connection, statements, request)
            uncommitted_from = None
            if request.since:  # asked before the rows are, so that nothing commits between the two unseen
                name, sql_type = columns[statements.watermark(columns)]
                query = statements.select(sa.column(name))
                uncommitted_from = self._flavour.uncommitted_from(connection, sql_type, query)
            # Asked to stream with no server-side cursor, SQLAlchemy takes a row ahead, which an Arrow fetch would miss.
            options = {"stream_results": connection.dialect.supports_server_side_cursors}
            with connection.execute(statements.rows(columns), execution_options=options) as result:
                columns = statements.wanted(columns) if columns else self._exact_columns(result, statements)
                fields = [self._flavour.result_column(*column) for column in columns]
                yield ResultSet(fields, self._flavour.batches(result, columns), uncommitted_from)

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
                fields = [
                    self._flavour.result_column(*each) for each in self._flavour.table_types(connection, schema, name)
                ]
        except (sa.exc.OperationalError, sa.exc.UnreflectableTableError) as error:
            if name in self._views(schema) and not getattr(error, "connection_invalidated", False):
                return ()  # a view of a table that is gone must not hide the rest of the database
            raise
        return tuple(SourceColumn(str(field.name), field.type) for field in fields)

    def _not_null(self, schema: str, name: str) -> tuple[str, ...]:
        with self._engine.connect() as connection:
            return self._flavour.not_null(connection, schema, name)

    def _normalizing(self, schema: str, name: str) -> Mapping[str, tuple[str, ...]]:
        with self._engine.connect() as connection:
            return self._flavour.normalizing(connection, schema, name)

    def _declared_columns(self, connection: sa.Connection, statements: Statements, request: ReadRequest) -> Columns:
        """Finds the source's columns before the read. Gives none for a query that is to run as it was written."""
        source = request.source
        if not isinstance(source, str) and source not in self._synonyms:
            return self._flavour.table_types(connection, *source)
        wrapped = statements.narrowed or not isinstance(source, str)
        query = statements.text(source) if isinstance(source, str) else statements.without_rows()
        try:
            declared = self._flavour.query_types(connection, query)
            columns = declared or self._columns_of_empty_result(connection, statements)
        except sa.exc.DBAPIError:
            if wrapped:
                raise
            connection.rollback()  # it may yet run as it was written. If not, that error is the one to show.
            return []
        if wrapped:
            return columns
        if statements.inexact(columns):
            return columns if statements.can_wrap(columns) else []
        return declared or []

    def _columns_of_empty_result(self, connection: sa.Connection, statements: Statements) -> Columns:
        with connection.execute(statements.without_rows()) as result:
            return self._result_columns(result)

    def _exact_columns(self, result: sa.CursorResult[Any], statements: Statements) -> Columns:
        """Gives the columns of a query that ran as it was written, and holds it if that lost something."""
        columns = self._result_columns(result)
        if inexact := statements.inexact(columns):
            raise Held(
                f"the driver cannot give '{inexact[0]}' exactly unless the query can be a subquery. "
                "Write one SELECT in which each column has its own name, or cast that column to text."
            )
        return columns

    def _result_columns(self, result: sa.CursorResult[Any]) -> Columns:
        sql_types = self._flavour.result_types(result.cursor or result.context.cursor)
        return list(zip(result.keys(), sql_types, strict=True))


def _foreign_key(schema: str, key: ReflectedForeignKeyConstraint) -> ForeignKey:
    own, theirs = tuple(key["constrained_columns"]), tuple(key["referred_columns"])
    return ForeignKey(own, key["referred_schema"] or schema, key["referred_table"], theirs)
