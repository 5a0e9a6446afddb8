"""Primary keys and NOT NULL, which tell BI tools and logical replication how a table's rows are identified.

A publication refuses every update and delete on a table that has no replica identity. So a table without a primary
key is identified by its whole rows. All names of tables here are quoted.
"""

from collections.abc import Sequence
from contextlib import suppress

import psycopg

from metaflow_dagster.warehouse.postgres.driver import quoted, run, savepoint
from metaflow_dagster.warehouse.schema_changes import SetPrimaryKey
from metaflow_dagster.warehouse.sql.session import Session

_MARK = "Kept by metaflow_dagster."
_STATE = """
    SELECT k.conname, obj_description(k.oid, 'pg_constraint'), c.relreplident::text,
           array(SELECT attname::text FROM pg_attribute WHERE attrelid = c.oid AND attnum = ANY(k.conkey)),
           array(SELECT attname::text FROM pg_attribute WHERE attrelid = c.oid AND attnotnull)
    FROM pg_class c LEFT JOIN pg_constraint k ON k.conrelid = c.oid AND k.contype = 'p'
    WHERE c.oid = %s::regclass AND c.relkind = 'r' AND pg_has_role(c.relowner, 'USAGE')
"""
_DEFAULT_IDENTITY, _WHOLE_ROWS = "d", "f"


def identify_by_whole_rows(session: Session, table: str) -> None:
    run(session, f"ALTER TABLE {table} REPLICA IDENTITY FULL")


def set_primary_key(session: Session, table: str, change: SetPrimaryKey) -> None:
    """Changes only what differs. A partitioned table, and one that another role owns, are left as they are."""
    if not (state := run(session, _STATE, [table])):
        return
    [(constraint, note, identity, key, not_null)] = state
    if note == _MARK and set(key) != set(change.columns):
        nullable = [f"ALTER {quoted(column)} DROP NOT NULL" for column in key]
        run(session, f"ALTER TABLE {table} {', '.join([f'DROP CONSTRAINT {quoted(constraint)}', *nullable])}")
        constraint, not_null = None, set(not_null) - set(key)
    if missing := [f"ALTER {quoted(column)} SET NOT NULL" for column in change.not_null if column not in not_null]:
        _alter_if_rows_allow(session, table, missing)
    if constraint:
        return
    if change.columns and _add_key(session, table, change.columns):
        if identity == _WHOLE_ROWS:
            run(session, f"ALTER TABLE {table} REPLICA IDENTITY DEFAULT")
    elif identity == _DEFAULT_IDENTITY:
        identify_by_whole_rows(session, table)


def _add_key(session: Session, table: str, columns: Sequence[str]) -> bool:
    if added := _alter_if_rows_allow(session, table, [f"ADD PRIMARY KEY ({', '.join(map(quoted, columns))})"]):
        constraint = run(session, _STATE, [table])[0][0]
        run(session, f"COMMENT ON CONSTRAINT {quoted(constraint)} ON {table} IS '{_MARK}'")
    return added


def _alter_if_rows_allow(session: Session, table: str, actions: Sequence[str]) -> bool:
    """An adopted table may have rows that break the constraint, and must load all the same."""
    with suppress(psycopg.IntegrityError), savepoint(session):
        run(session, f"ALTER TABLE {table} {', '.join(actions)}")
        return True
    return False
