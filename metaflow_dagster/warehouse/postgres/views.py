"""Our views. PostgreSQL fixes a view's columns when it is created, so they are made again when their table changes."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import psycopg
from psycopg.sql import Literal

from metaflow_dagster.warehouse.postgres.driver import quoted, run, savepoint
from metaflow_dagster.warehouse.sql.session import Session

_MARK = "Kept by metaflow_dagster. The rows with "
_OURS = """
    SELECT DISTINCT r.ev_class::regclass::text, obj_description(r.ev_class, 'pg_class')
    FROM pg_depend d JOIN pg_rewrite r ON d.classid = 'pg_rewrite'::regclass AND r.oid = d.objid
    WHERE d.refclassid = 'pg_class'::regclass AND d.refobjid = %s::regclass
      AND starts_with(obj_description(r.ev_class, 'pg_class'), %s)
"""
_GRANTS = """
    SELECT format('GRANT %%s ON %%s TO %%s %%s', a.privilege_type, c.oid::regclass,
                  CASE WHEN a.grantee = 0 THEN 'PUBLIC' ELSE a.grantee::regrole::text END,
                  CASE WHEN a.is_grantable THEN 'WITH GRANT OPTION' END)
    FROM pg_class c, aclexplode(c.relacl) a WHERE c.oid = %s::regclass
"""


def our_views(session: Session, table: str) -> dict[str, dict[str, bool]]:
    """The flags of each view of the table. All names of tables and views here are quoted."""
    return {view: json.loads(note.removeprefix(_MARK)) for view, note in run(session, _OURS, [table, _MARK])}


def create_view(session: Session, view: str, table: str, flags: Mapping[str, bool]) -> None:
    tests = " AND ".join(quoted(flag) if value else f"NOT {quoted(flag)}" for flag, value in flags.items())
    statement = f"CREATE OR REPLACE VIEW {view} AS SELECT * FROM {table} WHERE {tests or 'true'}"
    try:
        with savepoint(session):
            run(session, statement)
    except psycopg.errors.InvalidTableDefinition:  # the view that is there has other columns
        with dropped(session, view):
            run(session, statement)
    run(session, f"COMMENT ON VIEW {view} IS {Literal(_MARK + json.dumps(dict(flags))).as_string()}")


@contextmanager
def dropped(session: Session, view: str) -> Iterator[None]:
    """The view must be created again inside, and then gets its grants back."""
    grants = run(session, _GRANTS, [view])
    run(session, f"DROP VIEW {view}")
    yield
    for (grant,) in grants:
        run(session, grant)
