"""Applies schema changes."""

from contextlib import ExitStack
from uuid import uuid4

import psycopg
from psycopg.sql import Literal

from metaflow_dagster.errors import Unavailable
from metaflow_dagster.warehouse import schema_changes as changes
from metaflow_dagster.warehouse.names import split
from metaflow_dagster.warehouse.obstacles import not_a_table, not_a_view
from metaflow_dagster.warehouse.postgres import keys, views
from metaflow_dagster.warehouse.postgres.access import Access, access_to
from metaflow_dagster.warehouse.postgres.catalog import Catalog
from metaflow_dagster.warehouse.postgres.driver import driver, quoted, run, savepoint
from metaflow_dagster.warehouse.postgres.indexes import Indexes
from metaflow_dagster.warehouse.postgres.types import spelling
from metaflow_dagster.warehouse.sql.session import Session

_ALREADY_THERE = (
    psycopg.errors.UniqueViolation,
    psycopg.errors.DuplicateSchema,
    psycopg.errors.DuplicateTable,
    psycopg.errors.DuplicateObject,
)
_NAME = """
    SELECT n.nspname || '.' || c.relname FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.oid = %s::regclass
"""
_INDEXES_WITH_NAMESAKES = """
    SELECT c.oid::regclass::text, left(c.relname, 12) || '_' || c.oid
    FROM pg_index i JOIN pg_class c ON c.oid = i.indexrelid JOIN pg_class other ON other.relname = c.relname
    JOIN pg_namespace n ON n.oid = other.relnamespace WHERE i.indrelid = %s::regclass AND n.nspname = %s
"""

_ColumnChange = changes.AddColumn | changes.WidenColumn | changes.RenameColumn | changes.DropColumn


class SchemaEditor:
    def __init__(self, session: Session, catalog: Catalog, indexes: Indexes) -> None:
        self._session, self._catalog, self._indexes = session, catalog, indexes
        self._dropped: dict[str, Access] = {}  # in this transaction, by name: a rebuild creates them again
        session.after_transaction.append(lambda _: self._dropped.clear())

    def apply(self, change: changes.SchemaChange) -> None:
        match change:
            case changes.CreateTable():
                self._create_table(change)
            case changes.DropTable(table):
                self._drop_table(self._existing(table))
            case changes.RenameTable():
                self._rename_table(change)
            case changes.AddColumn() | changes.WidenColumn() | changes.RenameColumn() | changes.DropColumn():
                self._change_column(self._existing(change.table), change)
            case changes.CreateView(view, table, flags):
                if self._catalog.find(view):
                    raise not_a_view(view, table)
                views.create_view(self._session, name := self._view(view), self._existing(table), flags)
                self._restore_access(name)
            case changes.DefineView(view, sql):
                views.define_view(self._session, name := self._view(view), sql)
                self._restore_access(name)
            case changes.DropView(view):
                if found := self._catalog.find_view(view):
                    self._drop_defined_views(quoted(*found))
                    self._drop("VIEW", quoted(*found))
            case changes.SetPrimaryKey():
                keys.set_primary_key(self._session, self._existing(change.table), change)
            case changes.CreateIndex(table, columns):
                self._indexes.want(self._existing(table), columns)
            case changes.Comment(table, column, text):
                name_ = self._existing(table)
                subject = f"COLUMN {name_}.{quoted(column)}" if column else f"TABLE {name_}"
                run(self._session, f"COMMENT ON {subject} IS {self._literal(text)}")

    def schema(self, schema: str) -> str:
        """The schema as the server spells it, created if need be."""
        if found := self._catalog.find_schema(schema):
            return found
        self.create(f"SCHEMA {quoted(schema)}")
        return schema

    def create(self, definition: str) -> bool:
        """False if it is there already. IF NOT EXISTS would not see what another process is creating just now."""
        try:
            with savepoint(self._session):
                run(self._session, f"CREATE {definition}")
        except _ALREADY_THERE:
            return False
        return True

    def _existing(self, table: str) -> str:
        if found := self._catalog.find(table):
            return quoted(found.schema, found.name)
        raise Unavailable(f"The warehouse has no table {table}.")

    def _view(self, view: str) -> str:
        return quoted(*self._catalog.find_view(view) or (self.schema(split(view)[0]), split(view)[1]))

    def _literal(self, value: object) -> str:
        value = value.replace("\0", "\N{REPLACEMENT CHARACTER}") if isinstance(value, str) else value
        return Literal(value).as_string(driver(self._session))

    def _create_table(self, change: changes.CreateTable) -> None:
        """Two first runs may both create a bookkeeping table, so one with the same columns is no obstacle."""
        schema, name = split(change.table)
        columns = ", ".join(f"{quoted(column)} {spelling(kind)}" for column, kind in change.columns.items())
        room = " WITH (fillfactor = 90)" * change.updated  # a row that stays on its page needs no new index entries
        table = quoted(self.schema(schema), name)
        if self.create(f"TABLE {table} ({columns}){room}"):
            keys.identify_by_whole_rows(self._session, table)
            self._restore_access(table)
        elif not (found := self._catalog.find(change.table)):
            raise not_a_table(change.table)
        elif [column.name for column in found.columns] != list(change.columns):
            raise Unavailable(f"The warehouse has something else named {change.table}. Rename one of the two.")

    def _drop(self, kind: str, relation: str) -> None:
        self._dropped[self._name(relation)] = access_to(self._session, relation)
        run(self._session, f"DROP {kind} {relation}")

    def _restore_access(self, relation: str) -> None:
        if self._dropped and (access := self._dropped.pop(self._name(relation), None)):
            access.restore(self._session)

    def _name(self, relation: str) -> str:
        """Gives `schema.name` for a quoted name."""
        return str(run(self._session, _NAME, [relation])[0][0])

    def _drop_defined_views(self, table: str) -> None:
        for view in views.defined_views(self._session, table):
            self._drop("VIEW", view)

    def _drop_table(self, table: str) -> None:
        self._drop_defined_views(table)
        for view in views.our_views(self._session, table):
            self._drop("VIEW", view)
        self._indexes.before_drop(table)
        self._drop("TABLE", table)
        self._catalog.forget()

    def _rename_table(self, change: changes.RenameTable) -> None:
        table = self._existing(change.table)
        self._indexes.settle(table)
        for view in views.our_views(self._session, table):
            self._rename(view, change.view_name(self._name(view)))
        self._rename(table, change.new_name)
        self._catalog.forget()

    def _rename(self, relation: str, new_name: str) -> None:
        """Renames a table or view. One that changes schema travels under a name that is free in both schemas."""
        schema, name = self.schema(split(new_name)[0]), split(new_name)[1]
        old_schema, old_name = split(self._name(relation))
        if schema != old_schema:
            for index, own_name in run(self._session, _INDEXES_WITH_NAMESAKES, [relation, schema]):
                run(self._session, f"ALTER INDEX {index} RENAME TO {quoted(own_name)}")
            old_name = f"_mfd_{uuid4().hex}"
            run(self._session, f"ALTER TABLE {relation} RENAME TO {old_name}")
            run(self._session, f"ALTER TABLE {quoted(old_schema, old_name)} SET SCHEMA {quoted(schema)}")
        if name != old_name:
            run(self._session, f"ALTER TABLE {quoted(schema, old_name)} RENAME TO {quoted(name)}")

    def _change_column(self, table: str, change: _ColumnChange) -> None:
        self._indexes.settle(table)
        if isinstance(change, changes.DropColumn):
            self._drop_defined_views(table)
        ours = views.our_views(self._session, table)
        defined = views.defined_views(self._session, table) if isinstance(change, changes.WidenColumn) else {}
        with ExitStack() as stack:
            for view in [*defined, *ours] if isinstance(change, changes.WidenColumn | changes.DropColumn) else ():
                stack.enter_context(views.dropped(self._session, view))
            run(self._session, self._alteration(table, change))
            for view, flags in ours.items():
                if isinstance(change, changes.RenameColumn):
                    run(self._session, self._alteration(view, change))
                    flags = {change.new_name if flag == change.column else flag: on for flag, on in flags.items()}
                views.create_view(self._session, view, table, flags)
            for view, query in defined.items():
                views.define_view(self._session, view, query)
        self._catalog.forget()

    def _alteration(self, table: str, change: _ColumnChange) -> str:
        alter, column = f"ALTER TABLE {table}", quoted(change.column)
        match change:
            case changes.RenameColumn(new_name=new_name):
                return f"{alter} RENAME COLUMN {column} TO {quoted(new_name)}"
            case changes.DropColumn():
                return f"{alter} DROP COLUMN {column}"
            case changes.WidenColumn(type=wider):
                return f"{alter} ALTER COLUMN {column} TYPE {spelling(wider)}"
            case changes.AddColumn(type=kind, fill=fill):  # a default fills the stored rows without writing them
                added = f"{alter} ADD COLUMN {column} {spelling(kind)} DEFAULT {self._literal(fill)}"
                return f"{added}; {alter} ALTER COLUMN {column} DROP DEFAULT"
