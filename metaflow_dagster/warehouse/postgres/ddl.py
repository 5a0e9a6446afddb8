"""Applies schema changes."""

from contextlib import ExitStack
from uuid import uuid4

import psycopg
from psycopg.sql import Literal

from metaflow_dagster.warehouse import schema_changes as changes
from metaflow_dagster.warehouse.errors import name_taken, no_such_table, not_a_table, not_a_view
from metaflow_dagster.warehouse.names import split
from metaflow_dagster.warehouse.postgres import views
from metaflow_dagster.warehouse.postgres.catalog import PostgresCatalog
from metaflow_dagster.warehouse.postgres.connection import driver_connection, quoted, run, savepoint
from metaflow_dagster.warehouse.postgres.indexes import Indexes, identify_by_whole_rows, set_primary_key
from metaflow_dagster.warehouse.postgres.privileges import Privileges, read_privileges
from metaflow_dagster.warehouse.postgres.types import sql_type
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
_INDEXES_WITH_TAKEN_NAMES = """
    SELECT c.oid::regclass::text, left(c.relname, 12) || '_' || c.oid
    FROM pg_index i JOIN pg_class c ON c.oid = i.indexrelid JOIN pg_class other ON other.relname = c.relname
    JOIN pg_namespace n ON n.oid = other.relnamespace WHERE i.indrelid = %s::regclass AND n.nspname = %s
"""

_ColumnChange = changes.AddColumn | changes.WidenColumn | changes.RenameColumn | changes.DropColumn


class SchemaEditor:
    """Applies schema changes, and carries a table's views, indexes and privileges through them."""

    def __init__(self, session: Session, catalog: PostgresCatalog, indexes: Indexes) -> None:
        self._session, self._catalog, self._indexes = session, catalog, indexes
        self._dropped: dict[str, Privileges] = {}  # in this transaction, by name: a rebuild creates them again
        session.after_transaction.append(lambda _: self._dropped.clear())

    def apply(self, change: changes.SchemaChange) -> None:
        match change:
            case changes.CreateTable():
                self._create_table(change)
            case changes.DropTable(table):
                self._drop_table(self._require_table(table))
            case changes.RenameTable():
                self._rename_table(change)
            case changes.AddColumn() | changes.WidenColumn() | changes.RenameColumn() | changes.DropColumn():
                self._change_column(self._require_table(change.table), change)
            case changes.CreateView(view, table, flags):
                if self._catalog.find(view):
                    raise not_a_view(view, table)
                views.create_view(self._session, name := self._view(view), self._require_table(table), flags)
                self._restore_privileges(name)
            case changes.DefineView(view, sql):
                views.define_view(self._session, name := self._view(view), sql)
                self._restore_privileges(name)
            case changes.DropView(view):
                if found := self._catalog.find_view(view):
                    self._drop_defined_views(quoted(*found))
                    self._drop("VIEW", quoted(*found))
            case changes.SetPrimaryKey():
                set_primary_key(self._session, self._require_table(change.table), change)
            case changes.CreateIndex(table, columns):
                self._indexes.request(self._require_table(table), columns)
            case changes.Comment(table, column, text):
                stored = self._require_table(table)
                subject = f"COLUMN {stored}.{quoted(column)}" if column else f"TABLE {stored}"
                run(self._session, f"COMMENT ON {subject} IS {self._literal(text)}")

    def schema(self, schema: str) -> str:
        """Creates the schema if need be, and gives its name as the server has it."""
        if found := self._catalog.find_schema(schema):
            return found
        self.create(f"SCHEMA {quoted(schema)}")
        return schema

    def create(self, definition: str) -> bool:
        """Runs `CREATE definition`, and gives False if the object already exists.

        IF NOT EXISTS would not see what another process is creating just now.
        """
        try:
            with savepoint(self._session):
                run(self._session, f"CREATE {definition}")
        except _ALREADY_THERE:
            return False
        return True

    def _require_table(self, table: str) -> str:
        """Gives the quoted name of a table that must exist."""
        if found := self._catalog.find(table):
            return quoted(found.schema, found.name)
        raise no_such_table(table)

    def _view(self, view: str) -> str:
        """Gives the quoted name that a view has or will have, and creates its schema if need be."""
        return quoted(*self._catalog.find_view(view) or (self.schema(split(view)[0]), split(view)[1]))

    def _literal(self, value: object) -> str:
        value = value.replace("\0", "\N{REPLACEMENT CHARACTER}") if isinstance(value, str) else value
        return Literal(value).as_string(driver_connection(self._session))

    def _create_table(self, change: changes.CreateTable) -> None:
        """Creates the table. One with the same columns may exist, since two first runs may both create it."""
        schema, name = split(change.table)
        columns = ", ".join(f"{quoted(column)} {sql_type(kind)}" for column, kind in change.columns.items())
        fill_factor = (
            " WITH (fillfactor = 90)" * change.updated
        )  # a row that stays on its page needs no new index entries
        table = quoted(self.schema(schema), name)
        if self.create(f"TABLE {table} ({columns}){fill_factor}"):
            identify_by_whole_rows(self._session, table)
            self._restore_privileges(table)
        elif not (found := self._catalog.find(change.table)):
            raise not_a_table(change.table)
        elif [column.name for column in found.columns] != list(change.columns):
            raise name_taken(change.table)

    def _drop(self, kind: str, relation: str) -> None:
        self._dropped[self._name(relation)] = read_privileges(self._session, relation)
        run(self._session, f"DROP {kind} {relation}")

    def _restore_privileges(self, relation: str) -> None:
        if self._dropped and (privileges := self._dropped.pop(self._name(relation), None)):
            privileges.restore(self._session)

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
        table = self._require_table(change.table)
        self._indexes.flush(table)
        for view in views.our_views(self._session, table):
            self._rename(view, change.view_name(self._name(view)))
        self._rename(table, change.new_name)
        self._catalog.forget()

    def _rename(self, relation: str, new_name: str) -> None:
        """Renames a table or view. One that changes schema is moved under a name that is free in both."""
        schema, name = self.schema(split(new_name)[0]), split(new_name)[1]
        old_schema, old_name = split(self._name(relation))
        if schema != old_schema:
            for index, own_name in run(self._session, _INDEXES_WITH_TAKEN_NAMES, [relation, schema]):
                run(self._session, f"ALTER INDEX {index} RENAME TO {quoted(own_name)}")
            old_name = f"_mfd_{uuid4().hex}"
            run(self._session, f"ALTER TABLE {relation} RENAME TO {old_name}")
            run(self._session, f"ALTER TABLE {quoted(old_schema, old_name)} SET SCHEMA {quoted(schema)}")
        if name != old_name:
            run(self._session, f"ALTER TABLE {quoted(schema, old_name)} RENAME TO {quoted(name)}")

    def _change_column(self, table: str, change: _ColumnChange) -> None:
        """Adds, widens, renames or drops a column, and creates the table's views again."""
        self._indexes.flush(table)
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
                return f"{alter} ALTER COLUMN {column} TYPE {sql_type(wider)}"
            case changes.AddColumn(type=kind, fill=fill):  # a default fills the stored rows without writing them
                added = f"{alter} ADD COLUMN {column} {sql_type(kind)} DEFAULT {self._literal(fill)}"
                return f"{added}; {alter} ALTER COLUMN {column} DROP DEFAULT"
