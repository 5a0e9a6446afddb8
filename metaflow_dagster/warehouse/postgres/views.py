"""Our views. PostgreSQL fixes a view's columns when it is created, so they are made again when their table changes.

A view that is made again keeps what its users gave it: options, owner, grants and the comments on its columns.
All names of tables and views here are quoted.
"""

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
_OPTIONS = """
    SELECT string_agg(format('%%I = %%L', option_name, option_value), ', ')
    FROM pg_class, pg_options_to_table(reloptions) WHERE oid = to_regclass(%s)
"""
_GRANTEE = "CASE WHEN a.grantee = 0 THEN 'PUBLIC' ELSE a.grantee::regrole::text END"
_GRANT_OPTION = "CASE WHEN a.is_grantable THEN 'WITH GRANT OPTION' END"
_VIEW_GRANTS = "FROM pg_class c, aclexplode(coalesce(c.relacl, acldefault('r', c.relowner))) a WHERE oid = %s::regclass"
# Each of the next four queries gives statements.
_SET_OWNER = """
    SELECT format('ALTER VIEW %%s OWNER TO %%s', oid::regclass, relowner::regrole)
    FROM pg_class WHERE oid = %s::regclass
"""
_REVOKE = f"SELECT DISTINCT format('REVOKE ALL ON %%s FROM %%s', c.oid::regclass, {_GRANTEE}) {_VIEW_GRANTS}"
_GRANT = f"""
    SELECT format('GRANT %%s ON %%s TO %%s %%s', a.privilege_type, c.oid::regclass, {_GRANTEE}, {_GRANT_OPTION})
    {_VIEW_GRANTS}
"""
_SET_UP_COLUMNS = f"""
    WITH c AS (SELECT attrelid::regclass AS view, * FROM pg_attribute WHERE attrelid = %s::regclass)
    SELECT attname,
           format('GRANT %%s (%%I) ON %%s TO %%s %%s', privilege_type, attname, view, {_GRANTEE}, {_GRANT_OPTION})
    FROM c, aclexplode(attacl) a
    UNION ALL
    SELECT attname, format('COMMENT ON COLUMN %%s.%%I IS %%L', view, attname, note)
    FROM c, col_description(view, attnum) note WHERE note IS NOT NULL
"""
_COLUMNS = "SELECT attname FROM pg_attribute WHERE attrelid = %s::regclass"


def our_views(session: Session, table: str) -> dict[str, dict[str, bool]]:
    """The flags of each view of the table."""
    return {view: json.loads(note.removeprefix(_MARK)) for view, note in run(session, _OURS, [table, _MARK])}


def create_view(session: Session, view: str, table: str, flags: Mapping[str, bool]) -> None:
    """Creates or replaces the view. Replacing clears every option that the statement does not repeat."""
    tests = " AND ".join(quoted(flag) if value else f"NOT {quoted(flag)}" for flag, value in flags.items())
    options = _options(session, view)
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
    """Drops the view. The caller creates it again inside the block, and it is then set up as it was before.

    All grants on the new view are revoked first, since default privileges may have given it some that the old one
    had lost.
    """
    options, of_columns = _options(session, view), run(session, _SET_UP_COLUMNS, [view])
    owner, grants = _values(session, _SET_OWNER, view), _values(session, _GRANT, view)
    run(session, f"DROP VIEW {view}")
    yield
    if options:
        run(session, f"ALTER VIEW {view} SET ({options})")
    run(session, "; ".join(owner))
    columns = _values(session, _COLUMNS, view)
    restored = [*grants, *(statement for column, statement in of_columns if column in columns)]
    run(session, "; ".join([*_values(session, _REVOKE, view), *restored]))


def _options(session: Session, view: str) -> str:
    """Such as `security_invoker = 'true'`. Empty if the view has none, or does not exist."""
    return _values(session, _OPTIONS, view)[0] or ""


def _values(session: Session, query: str, view: str) -> list[str]:
    return [value for (value,) in run(session, query, [view])]
