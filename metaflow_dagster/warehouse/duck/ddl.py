"""Applies schema changes, and keeps our views.

DuckDB expands a view's `*` at each use, so only a renamed flag, or a table that is renamed or dropped, affects them.
"""

import json
from dataclasses import replace

from metaflow_dagster.errors import Unavailable
from metaflow_dagster.warehouse import schema_changes as changes
from metaflow_dagster.warehouse.duck.indexes import OF_TABLE, parenthesized_part, without_indexes
from metaflow_dagster.warehouse.duck.inputs import DATABASE, Inputs, literal, qualified, quoted
from metaflow_dagster.warehouse.duck.session import Session
from metaflow_dagster.warehouse.duck.types import sql_type
from metaflow_dagster.warehouse.errors import not_a_table, not_a_view
from metaflow_dagster.warehouse.names import split
from metaflow_dagster.warehouse.schema_changes import CreateView, DefineView


def create_schema(session: Session, schema: str) -> None:
    session.ensure(f"CREATE SCHEMA IF NOT EXISTS {DATABASE}.{quoted(schema)}")


def apply(session: Session, change: changes.SchemaChange) -> None:
    match change:
        case changes.CreateTable():
            _create_table(session, change)
        case changes.DropTable(table):
            _drop_table(session, table)
        case changes.RenameTable():
            _rename_table(session, change)
        case changes.DropColumn(table, column):
            with without_indexes(session, session.table(table)):
                _alter(session, table, f"DROP COLUMN {quoted(column)}")
        case changes.AddColumn():
            _add_column(session, change)
        case changes.WidenColumn(table, column, wider):
            with without_indexes(session, session.table(table)):
                _alter(session, table, f"ALTER COLUMN {quoted(column)} TYPE {sql_type(wider)}")
        case changes.RenameColumn():
            _rename_column(session, change)
        case changes.CreateView():
            create_view(session, change)
        case changes.DefineView():
            create_schema(session, split(change.view)[0])
            define_view(session, change)
        case changes.DropView(view):
            session.run(f"DROP VIEW IF EXISTS {qualified(view)}")
        case changes.Comment(table, column, text):
            name = qualified(session.table(table).name)
            subject = f"COLUMN {name}.{quoted(column)}" if column else f"TABLE {name}"
            session.run(f"COMMENT ON {subject} IS {literal(text)}")
        case changes.CreateIndex() | changes.SetPrimaryKey():
            pass  # a scan is as fast, and an index would slow every write


def _create_table(session: Session, change: changes.CreateTable) -> None:
    columns = ", ".join(f"{quoted(name)} {sql_type(column_type)}" for name, column_type in change.columns.items())
    create_schema(session, split(change.table)[0])
    try:
        session.run(f"CREATE TABLE {qualified(change.table)} ({columns})")
    except Unavailable as error:  # looking for a view first would slow down every new table
        if "Catalog Error: View with name" in str(error):
            raise not_a_table(change.table) from error
        raise
    session.note_change(change.table)


def _add_column(session: Session, change: changes.AddColumn) -> None:
    _alter(session, change.table, f"ADD COLUMN {quoted(change.column)} {sql_type(change.type)}")
    if change.fill is not None:
        table = qualified(session.table(change.table).name)
        session.run(f"UPDATE {table} SET {quoted(change.column)} = $1", Inputs([change.fill]))


def _alter(session: Session, table: str, action: str) -> None:
    name = session.table(table).name
    session.run(f"ALTER TABLE {qualified(name)} {action}")
    session.note_change(name)


def _rename_column(session: Session, change: changes.RenameColumn) -> None:
    with without_indexes(session, session.table(change.table)):
        _alter(session, change.table, f"RENAME COLUMN {quoted(change.column)} TO {quoted(change.new_name)}")
    for view in our_views(session, change.table):
        flags = {change.new_name if flag == change.column else flag: on for flag, on in view.flags.items()}
        create_view(session, replace(view, flags=flags))


def _drop_table(session: Session, table: str) -> None:
    for view in our_views(session, table):
        session.run(f"DROP VIEW {qualified(view.view)}")
    session.run(f"DROP TABLE {qualified(session.table(table).name)}")
    session.note_change(table, dropped=True)


def _rename_table(session: Session, change: changes.RenameTable) -> None:
    table, views = session.table(change.table), our_views(session, change.table)
    schema, name = split(change.new_name)
    for view in views:
        session.run(f"DROP VIEW {qualified(view.view)}")
    with without_indexes(session, table, change.new_name):
        if schema.casefold() == split(table.name)[0].casefold():
            session.run(f"ALTER TABLE {qualified(table.name)} RENAME TO {quoted(name)}")
        else:
            _move_table(session, table.name, change.new_name)
    session.note_change(change.new_name, former_name=table.name)
    for view in views:
        create_view(session, replace(view, view=change.view_name(view.view), table=change.new_name))


def _move_table(session: Session, table: str, new_name: str) -> None:
    """Moves a table to another schema. DuckDB has no statement for that, so the table is copied."""
    [(definition, note)] = session.run(f"SELECT sql, comment FROM duckdb_tables() WHERE {OF_TABLE}", Inputs([table]))
    column_notes = session.run(f"SELECT column_name, comment FROM duckdb_columns() WHERE {OF_TABLE}", Inputs([table]))
    old, new = qualified(table), qualified(new_name)
    create_schema(session, split(new_name)[0])
    session.run(f"CREATE TABLE {new} {parenthesized_part(definition)}")
    session.run(f"INSERT INTO {new} FROM {old}; DROP TABLE {old}")
    notes = {f"TABLE {new}": note} | {f"COLUMN {new}.{quoted(column)}": text for column, text in column_notes}
    for subject, text in notes.items():
        if text:
            session.run(f"COMMENT ON {subject} IS {literal(text)}")


def our_views(session: Session, table: str) -> list[CreateView]:
    """Finds the views that `create_view` made on the table, by their comments."""
    mark = _comment_prefix(session.table(table).name)
    rows = session.run(
        f"SELECT schema_name || '.' || view_name, comment FROM duckdb_views() "
        f"WHERE database_name = '{DATABASE}' AND starts_with(comment, $1)",
        Inputs([mark]),
    )
    return [CreateView(str(view), table, json.loads(str(note).removeprefix(mark))) for view, note in rows]


def create_view(session: Session, change: CreateView) -> None:
    """Creates or replaces a view of the table's rows whose flags have the given values.

    The view is stored without our name for the database, which other programs do not use.
    """
    if session.find(change.view):
        raise not_a_view(change.view, change.table)
    view, table = qualified(change.view), session.table(change.table).name
    schema, name = split(table)
    beside = schema.casefold() == split(change.view)[0].casefold()
    source = quoted(name) if beside else f"{quoted(schema)}.{quoted(name)}"
    tests = " AND ".join(quoted(flag) if value else f"NOT {quoted(flag)}" for flag, value in change.flags.items())
    session.run(f"CREATE OR REPLACE VIEW {view} AS SELECT * FROM {source} WHERE {tests or 'true'}")
    session.run(f"COMMENT ON VIEW {view} IS {literal(_comment_prefix(table) + json.dumps(dict(change.flags)))}")


def define_view(session: Session, change: DefineView) -> None:
    """Creates or replaces a view of views.csv, unless it has this query already."""
    stored = session.run(
        f"SELECT comment FROM duckdb_views() "
        f"WHERE database_name = '{DATABASE}' AND lower(schema_name || '.' || view_name) = lower($1)",
        Inputs([change.view]),
    )
    if [note for (note,) in stored] != [change.comment]:
        session.run(f"CREATE OR REPLACE VIEW {qualified(change.view)} AS {change.sql}")
        session.run(f"COMMENT ON VIEW {qualified(change.view)} IS {literal(change.comment)}")


def _comment_prefix(table: str) -> str:
    return f"Kept by metaflow_dagster. The rows of {table} with "
