"""Creates the view of a table's current rows, and the views of views.csv. A comment on each marks it as ours.

PostgreSQL fixes a view's columns when it is created, so they are created again when their table changes. All names of
tables and views here are quoted.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import psycopg
from psycopg.sql import Literal

from metaflow_dagster.warehouse.postgres.connection import quoted, run, savepoint
from metaflow_dagster.warehouse.postgres.privileges import options_of, read_privileges
from metaflow_dagster.warehouse.schema_changes import DEFINED_VIEW
from metaflow_dagster.warehouse.sql.session import Session

_MARK = "Kept by metaflow_dagster. The rows with "
_OURS = """
    SELECT DISTINCT r.ev_class::regclass::text, obj_description(r.ev_class, 'pg_class')
    FROM pg_depend d JOIN pg_rewrite r ON d.classid = 'pg_rewrite'::regclass AND r.oid = d.objid
    WHERE d.refclassid = 'pg_class'::regclass AND d.refobjid = %s::regclass
      AND starts_with(obj_description(r.ev_class, 'pg_class'), %s)
"""


def our_views(session: Session, table: str) -> dict[str, dict[str, bool]]:
    """Finds the views that `create_view` made on the table, each with its flags."""
    return {view: json.loads(note.removeprefix(_MARK)) for view, note in run(session, _OURS, [table, _MARK])}


def defined_views(session: Session, table: str) -> dict[str, str]:
    """Finds the views of views.csv that read the table or one of `our_views`, each with its query."""
    read = [table, *our_views(session, table)]
    found = (row for relation in read for row in run(session, _OURS, [relation, DEFINED_VIEW]))
    return {view: note.removeprefix(DEFINED_VIEW) for view, note in found if view not in read}


def create_view(session: Session, view: str, table: str, flags: Mapping[str, bool]) -> None:
    """Creates or replaces a view of the table's rows whose boolean `flags` have the given values."""
    tests = " AND ".join(quoted(flag) if value else f"NOT {quoted(flag)}" for flag, value in flags.items())
    _replace(session, view, f"SELECT * FROM {table} WHERE {tests or 'true'}", _MARK + json.dumps(dict(flags)))


def define_view(session: Session, view: str, query: str) -> None:
    """Creates or replaces a view of views.csv, unless it has this query already."""
    if run(session, "SELECT obj_description(to_regclass(%s), 'pg_class')", [view]) != [(DEFINED_VIEW + query,)]:
        _replace(session, view, query, DEFINED_VIEW + query)


def _replace(session: Session, view: str, query: str, comment: str) -> None:
    """Creates or replaces the view. Replacing clears every option that the statement does not repeat."""
    options = options_of(session, view)
    statement = f"CREATE OR REPLACE VIEW {view} {options and f'WITH ({options})'} AS {query}"
    try:
        with savepoint(session):
            run(session, statement)
    except psycopg.errors.InvalidTableDefinition:  # the view that is there has other columns
        with dropped(session, view):
            run(session, statement)
    run(session, f"COMMENT ON VIEW {view} IS {Literal(comment).as_string()}")


@contextmanager
def dropped(session: Session, view: str) -> Iterator[None]:
    """Drops the view. The caller creates it again inside the block, and it then gets its grants and options back."""
    privileges = read_privileges(session, view)
    run(session, f"DROP VIEW {view}")
    yield
    privileges.restore(session)
