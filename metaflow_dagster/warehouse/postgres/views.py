"""Our views. PostgreSQL fixes a view's columns when it is created, so they are made again when their table changes.

All names of tables and views here are quoted.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import psycopg
from psycopg.sql import Literal

from metaflow_dagster.warehouse.postgres.access import access_to, options_of
from metaflow_dagster.warehouse.postgres.driver import quoted, run, savepoint
from metaflow_dagster.warehouse.sql.session import Session

_MARK = "Kept by metaflow_dagster. The rows with "
_OURS = """
    SELECT DISTINCT r.ev_class::regclass::text, obj_description(r.ev_class, 'pg_class')
    FROM pg_depend d JOIN pg_rewrite r ON d.classid = 'pg_rewrite'::regclass AND r.oid = d.objid
    WHERE d.refclassid = 'pg_class'::regclass AND d.refobjid = %s::regclass
      AND starts_with(obj_description(r.ev_class, 'pg_class'), %s)
"""


def our_views(session: Session, table: str) -> dict[str, dict[str, bool]]:
    """The flags of each view of the table."""
    return {view: json.loads(note.removeprefix(_MARK)) for view, note in run(session, _OURS, [table, _MARK])}


def create_view(session: Session, view: str, table: str, flags: Mapping[str, bool]) -> None:
    """Creates or replaces the view. Replacing clears every option that the statement does not repeat."""
    tests = " AND ".join(quoted(flag) if value else f"NOT {quoted(flag)}" for flag, value in flags.items())
    options = options_of(session, view)
    statement = (
        f"CREATE OR REPLACE VIEW {view} {options and f'WITH ({options})'} "
        f"AS SELECT * FROM {table} WHERE {tests or 'true'}"
    )
    try:
        with savepoint(session):
            run(session, statement)
    except psycopg.errors.InvalidTableDefinition:  # the view that is there has other columns
        with dropped(session, view):
            run(session, statement)
    run(session, f"COMMENT ON VIEW {view} IS {Literal(_MARK + json.dumps(dict(flags))).as_string()}")


@contextmanager
def dropped(session: Session, view: str) -> Iterator[None]:
    """Drops the view. The caller creates it again inside the block, and it then gets its grants and options back."""
    access = access_to(session, view)
    run(session, f"DROP VIEW {view}")
    yield
    access.restore(session)
