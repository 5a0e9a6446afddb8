"""Our views. DuckDB expands their `*` at each use, so only a renamed flag or a dropped table touches them."""

import json

from metaflow_dagster.warehouse.duck.inputs import Inputs
from metaflow_dagster.warehouse.duck.quoting import DATABASE, literal, qualified, quoted
from metaflow_dagster.warehouse.duck.session import Session
from metaflow_dagster.warehouse.errors import not_a_view
from metaflow_dagster.warehouse.names import split
from metaflow_dagster.warehouse.schema_changes import CreateView, DefineView


def our_views(session: Session, table: str) -> list[CreateView]:
    mark = _mark(session.table(table).name)
    rows = session.run(
        f"SELECT schema_name || '.' || view_name, comment FROM duckdb_views() "
        f"WHERE database_name = '{DATABASE}' AND starts_with(comment, $1)",
        Inputs([mark]),
    )
    return [CreateView(str(view), table, json.loads(str(note).removeprefix(mark))) for view, note in rows]


def create_view(session: Session, change: CreateView) -> None:
    """The view is stored without our name for the database, which other programs do not use."""
    if session.find(change.view):
        raise not_a_view(change.view, change.table)
    view, table = qualified(change.view), session.table(change.table).name
    schema, name = split(table)
    beside = schema.casefold() == split(change.view)[0].casefold()
    source = quoted(name) if beside else f"{quoted(schema)}.{quoted(name)}"
    tests = " AND ".join(quoted(flag) if value else f"NOT {quoted(flag)}" for flag, value in change.flags.items())
    session.run(f"CREATE OR REPLACE VIEW {view} AS SELECT * FROM {source} WHERE {tests or 'true'}")
    session.run(f"COMMENT ON VIEW {view} IS {literal(_mark(table) + json.dumps(dict(change.flags)))}")


def define_view(session: Session, change: DefineView) -> None:
    stored = session.run(
        f"SELECT comment FROM duckdb_views() "
        f"WHERE database_name = '{DATABASE}' AND lower(schema_name || '.' || view_name) = lower($1)",
        Inputs([change.view]),
    )
    if [note for (note,) in stored] != [change.comment]:
        session.run(f"CREATE OR REPLACE VIEW {qualified(change.view)} AS {change.sql}")
        session.run(f"COMMENT ON VIEW {qualified(change.view)} IS {literal(change.comment)}")


def _mark(table: str) -> str:
    return f"Kept by metaflow_dagster. The rows of {table} with "
