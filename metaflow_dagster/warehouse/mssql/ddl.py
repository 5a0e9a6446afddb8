"""Applies schema changes."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from secrets import token_hex

import sqlalchemy as sa

from metaflow_dagster.errors import Unavailable
from metaflow_dagster.metadata.column_types import ColumnType
from metaflow_dagster.warehouse import schema_changes as changes
from metaflow_dagster.warehouse.base import BOOKKEEPING_SCHEMA
from metaflow_dagster.warehouse.errors import name_taken, no_such_table, not_a_table, not_a_view
from metaflow_dagster.warehouse.mssql.catalog import Index, SqlServerCatalog, SqlServerTable
from metaflow_dagster.warehouse.mssql.clauses import parameter
from metaflow_dagster.warehouse.mssql.connection import literal, quoted, run
from metaflow_dagster.warehouse.mssql.locks import create_once
from metaflow_dagster.warehouse.mssql.types import sql_type
from metaflow_dagster.warehouse.mssql.views import Permissions, Views
from metaflow_dagster.warehouse.names import split
from metaflow_dagster.warehouse.sql.clauses import table_clause
from metaflow_dagster.warehouse.sql.session import Session

_OUR_INDEX = "mfd_"
_MOST_KEY_COLUMNS = 32
_LONGEST_COMMENT = 3750
_HAS_COMMENT = """
    SELECT 1 FROM sys.extended_properties WITH (NOLOCK) WHERE class = 1 AND name = 'MS_Description'
    AND major_id = OBJECT_ID({table}) AND minor_id = COALESCE(COLUMNPROPERTY(major_id, {column}, 'ColumnId'), 0)
"""


class SchemaEditor:
    """Applies schema changes, and carries a table's views, indexes and permissions through them."""

    def __init__(self, session: Session, catalog: SqlServerCatalog) -> None:
        self._session, self._catalog = session, catalog
        self._permissions = Permissions(session)
        self._views = Views(session, self._permissions)

    def apply(self, change: changes.SchemaChange) -> None:
        match change:
            case changes.CreateTable():
                self._create_table(change)
            case changes.DropTable(table):
                self._drop_table(self._require_table(table))
            case changes.RenameTable():
                self._rename_table(self._require_table(change.table), change)
            case changes.AddColumn():
                self._add_column(self._require_table(change.table), change)
            case changes.WidenColumn(table, column, wider):
                self._retype(self._require_table(table), column, wider)
            case changes.RenameColumn(table, column, new_name):
                with self._views.recreated(str(stored := self._require_table(table)), column, new_name):
                    self._rename(stored, f"{stored.quoted}.{quoted(column)}", new_name, "COLUMN")
            case changes.DropColumn(table, column):
                with self._views.recreated(str(stored := self._require_table(table)), column):
                    self._drop_our_indexes(stored, (i for i in self._catalog.indexes(stored) if column in i.columns))
                    self._change(stored, f"ALTER TABLE {stored.quoted} DROP COLUMN {quoted(column)}")
            case changes.CreateView(view, table, flags):
                if self._catalog.find(view):
                    raise not_a_view(view, table)
                with self._views.recreated(view):
                    self._views.create(self._free_view_name(view), str(self._require_table(table)), flags)
            case changes.DefineView(view, sql):
                if not self._views.is_defined_as(self._catalog.find_view(view) or view, sql):
                    self._views.define(self._free_view_name(view), sql)
            case changes.DropView(view):
                if found := self._catalog.find_view(view):
                    self._views.drop_views_on(found)
                    self._views.drop(found)
            case changes.SetPrimaryKey(table, columns):
                self._set_key(self._require_table(table), columns)
            case changes.CreateIndex(table, columns):
                self._index(self._require_table(table), columns[:_MOST_KEY_COLUMNS])
            case changes.Comment(table, column, text):
                self._comment(self._require_table(table), column, text)

    def schema(self, schema: str) -> str:
        """Creates the schema if need be, and gives its name as the server has it."""
        create_once(self._session, f"SCHEMA {quoted(schema)}", lambda: self._catalog.find_schema(schema))
        return self._catalog.find_schema(schema) or schema

    def _change(self, table: SqlServerTable, statement: str) -> None:
        run(self._session, statement)
        self._catalog.forget(table)

    def _require_table(self, table: str) -> SqlServerTable:
        if found := self._catalog.find(table):
            return found
        raise no_such_table(table)

    def _free_view_name(self, view: str) -> str:
        """Drops the view if it is there, and gives the name under which to create it."""
        if found := self._catalog.find_view(view):
            self._views.drop(found)
        return found or f"{self.schema(split(view)[0])}.{split(view)[1]}"

    def _create_table(self, change: changes.CreateTable) -> None:
        if self._catalog.find_view(change.table):
            raise not_a_table(change.table)
        schema, name = self.schema(split(change.table)[0]), split(change.table)[1]
        columns = ", ".join(f"{quoted(column)} {sql_type(kind)} NULL" for column, kind in change.columns.items())
        if not (found := self._catalog.find(change.table)):
            run(self._session, f"CREATE TABLE {quoted(schema, name)} ({columns})")
            self._permissions.restore(f"{schema}.{name}")
        elif [column.name for column in found.columns] != list(change.columns):
            raise name_taken(change.table)

    def _drop_table(self, table: SqlServerTable) -> None:
        self._views.drop_views_on(str(table))
        self._permissions.keep(str(table))
        self._change(table, f"DROP TABLE {table.quoted}")

    def _rename(self, table: SqlServerTable, former: str, name: str, kind: str) -> None:
        quoted(name)  # refuses a name that is too long
        self._change(table, f"EXEC sp_rename {literal(former)}, {literal(name)}, '{kind}'")

    def _rename_table(self, table: SqlServerTable, change: changes.RenameTable) -> None:
        """Renames a table and its views.

        One that changes schema is moved under a name that is free in both. The move drops its permissions, so they are
        restored.
        """
        if (taken := self._catalog.find(change.new_name)) and str(taken) != str(table):
            raise Unavailable(f"The warehouse's table {taken} already exists.")
        schema, name = self.schema(split(change.new_name)[0]), split(change.new_name)[1]
        views, former = self._views.drop_views_on(str(table)), table.name
        if schema != table.schema:
            self._permissions.keep(str(table))
            self._rename(table, table.quoted, former := f"_mfd_{token_hex(8)}", "OBJECT")
            run(self._session, f"ALTER SCHEMA {quoted(schema)} TRANSFER {quoted(table.schema, former)}")
        self._rename(table, quoted(schema, former), name, "OBJECT")
        self._permissions.move(str(table), change.new_name)
        self._permissions.restore(f"{schema}.{name}")
        for view, flags in views.items():
            self._permissions.move(view, new_view := replace(change, new_name=f"{schema}.{name}").view_name(view))
            self._views.create(new_view, f"{schema}.{name}", flags)

    def _add_column(self, table: SqlServerTable, change: changes.AddColumn) -> None:
        with self._views.recreated(str(table)):
            self._change(table, f"ALTER TABLE {table.quoted} ADD {quoted(change.column)} {sql_type(change.type)} NULL")
        if change.fill is not None:
            target = table_clause(self._require_table(str(table)))
            self._session.execute(sa.update(target).values({target.c[change.column]: parameter(change.fill)[0]}))

    def _retype(self, table: SqlServerTable, column: str, column_type: ColumnType, for_index: bool = False) -> None:
        """Gives a column another type. What the statement does not repeat would be reset, such as NOT NULL."""
        indexes = [index for index in self._catalog.indexes(table) if column in index.columns]
        definition = sql_type(column_type, indexed=for_index or bool(indexes))
        definition += f" COLLATE {table.collations[column]}" if column in table.collations else ""
        definition += " NOT NULL" if column in table.not_null else ""
        with self._views.recreated(str(table)):
            dropped = self._drop_our_indexes(table, indexes)
            self._change(table, f"ALTER TABLE {table.quoted} ALTER COLUMN {quoted(column)} {definition}")
        if table.native_types[column] in ("char", "nchar"):
            run(self._session, f"UPDATE {table.quoted} SET {quoted(column)} = RTRIM({quoted(column)})")
        for index in dropped:
            self._index(self._require_table(str(table)), index.columns, index.unique)

    def _drop_our_indexes(self, table: SqlServerTable, indexes: Iterable[Index]) -> list[Index]:
        ours = [index for index in indexes if index.name.startswith(_OUR_INDEX)]
        for index in ours:
            run(self._session, f"DROP INDEX {quoted(index.name)} ON {table.quoted}")
        return ours

    def _set_key(self, table: SqlServerTable, columns: Sequence[str]) -> None:
        """Declares the key by a unique index, unless the table has one of its own or its rows do not allow it."""
        unique = [index for index in self._catalog.indexes(table) if index.unique]
        for index in self._drop_our_indexes(table, (each for each in unique if set(each.columns) != set(columns))):
            unique.remove(index)
            self._index(table, index.columns)
        names = ", ".join(map(quoted, columns))
        repeats = f"SELECT TOP 1 1 FROM {table.quoted} GROUP BY {names} HAVING COUNT_BIG(*) > 1"
        if columns and not unique and _compares_exactly(table, columns) and not run(self._session, repeats):
            self._index(table, columns, unique=True)

    def _index(self, table: SqlServerTable, columns: Sequence[str], unique: bool = False) -> None:
        """Creates an index, unless one already serves. A column of length `max` is first given a length."""
        indexes, unique = self._catalog.indexes(table), unique and _compares_exactly(table, columns)
        if not unique and any(set(index.columns[: len(columns)]) == set(columns) for index in indexes):
            return
        for column in table.columns:
            if column.name in table.unindexable and column.name in columns and column.type:
                self._retype(table, column.name, column.type, for_index=True)
        is_number = unique and table.native_types[columns[0]] in ("int", "bigint")  # new rows then go to the end
        clustered = is_number and not any(index.clustered for index in indexes)
        kind, names = "UNIQUE " * unique + ("CLUSTERED" if clustered else "NONCLUSTERED"), map(quoted, columns)
        run(self._session, f"CREATE {kind} INDEX {_OUR_INDEX}{token_hex(6)} ON {table.quoted} ({', '.join(names)})")

    def _comment(self, table: SqlServerTable, column: str | None, text: str) -> None:
        place = f"'SCHEMA', {literal(table.schema)}, 'TABLE', {literal(table.name)}"
        place += f", 'COLUMN', {literal(column)}" if column else ""
        has_one = run(self._session, _HAS_COMMENT.format(table=literal(table.quoted), column=literal(column or "")))
        procedure = "sp_updateextendedproperty" if has_one else "sp_addextendedproperty"
        cut = text.encode("utf-16-le")[: 2 * _LONGEST_COMMENT].decode("utf-16-le", "ignore")
        run(self._session, f"EXEC {procedure} N'MS_Description', {literal(cut)}, {place}")


def _compares_exactly(table: SqlServerTable, columns: Sequence[str]) -> bool:
    """Whether a unique index on these columns would tell values apart as Polars does.

    One on text would refuse `a ` beside `a`, and maybe `A`. The ledger's own keys are names of tables, so they pass.
    """
    kinds = {column.type and column.type.kind for column in table.columns if column.name in columns}
    return table.schema == BOOKKEEPING_SCHEMA or kinds.isdisjoint({"text", "binary", None})
