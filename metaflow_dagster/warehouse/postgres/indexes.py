"""Keeps a table's indexes, statistics and primary key. All names of tables here are quoted.

A primary key tells BI tools and logical replication how rows are identified. A publication refuses every update and
delete on a table that has no replica identity, so a table without a key is identified by its whole rows.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress

import psycopg

from metaflow_dagster.warehouse.postgres.connection import quoted, run, savepoint
from metaflow_dagster.warehouse.schema_changes import SetPrimaryKey
from metaflow_dagster.warehouse.sql.session import Session

_INDEXED = """
    SELECT array_agg(a.attname::text ORDER BY k.place) FROM pg_index i
    CROSS JOIN unnest(i.indkey::int2[]) WITH ORDINALITY AS k (attnum, place)
    JOIN pg_attribute a ON a.attrelid = i.indrelid AND a.attnum = k.attnum
    WHERE i.indrelid = %s::regclass AND i.indisvalid AND i.indpred IS NULL AND i.indexprs IS NULL
    GROUP BY i.indexrelid
"""
_NOT_UNIQUE = """
    SELECT pg_get_indexdef(indexrelid) FROM pg_index
    WHERE indrelid = %s::regclass AND indisvalid AND NOT (indisunique OR indisexclusion)
"""
_ROWS_WORTH_ANALYZING = 10_000

_MARK = "Kept by metaflow_dagster."
_STATE = """
    SELECT k.conname, obj_description(k.oid, 'pg_constraint'), c.relreplident::text,
           array(SELECT attname::text FROM pg_attribute WHERE attrelid = c.oid AND attnum = ANY(k.conkey)),
           array(SELECT attname::text FROM pg_attribute WHERE attrelid = c.oid AND attnotnull)
    FROM pg_class c LEFT JOIN pg_constraint k ON k.conrelid = c.oid AND k.contype = 'p'
    WHERE c.oid = %s::regclass AND c.relkind = 'r' AND pg_has_role(c.relowner, 'USAGE')
"""
_DEFAULT_IDENTITY, _WHOLE_ROWS = "d", "f"


class Indexes:
    """Puts off creating indexes and analyzing tables until the first lookup, or the commit.

    Building an index after the rows are in costs less than filling it row by row.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._requested: defaultdict[str, list[Sequence[str]]] = defaultdict(list)
        self._added: Counter[str] = Counter()
        self._of_dropped: dict[str, list[str]] = {}  # statements, in case a rebuild creates the table again
        session.before_commit.append(self._flush_all)
        session.after_transaction.append(self._forget)

    def request(self, table: str, columns: Sequence[str]) -> None:
        """Notes that the table needs an index on these columns."""
        self._requested[table].append(columns)

    def note_rows(self, table: str, count: int) -> None:
        """Notes that rows were added, which may outdate the table's statistics."""
        self._added[table] += count

    def flush(self, table: str) -> None:
        """Creates the table's requested indexes, and analyzes it if many rows were added."""
        for statement in self._of_dropped.pop(table, ()):
            with suppress(psycopg.ProgrammingError), savepoint(self._session):  # the table or column may be gone
                run(self._session, statement)
        for columns in self._requested.pop(table, ()):
            if not any(set(index[: len(columns)]) == set(columns) for index in self._indexes(table)):
                run(self._session, f"CREATE INDEX ON {table} ({', '.join(map(quoted, columns))})")
        if self._added[table] >= _ROWS_WORTH_ANALYZING:
            self._analyze(table, self._added.pop(table))

    def before_drop(self, table: str) -> None:
        """Notes the table's indexes. Unique ones are left out, since other seeds may rightly repeat a value."""
        statements = [statement for (statement,) in run(self._session, _NOT_UNIQUE, [table])]
        self._of_dropped[table] = statements
        self._requested.pop(table, None)
        self._added.pop(table, None)

    def _indexes(self, table: str) -> list[list[str]]:
        return [columns for (columns,) in run(self._session, _INDEXED, [table])]

    def _analyze(self, table: str, added: int) -> None:
        """Analyzes the indexed columns of a table that has grown by half, or was never analyzed.

        Any other table can wait for autovacuum.
        """
        [(known,)] = run(self._session, "SELECT reltuples FROM pg_class WHERE oid = %s::regclass", [table])
        columns = sorted({column for index in self._indexes(table) for column in index})
        if columns and added >= known / 2:
            run(self._session, f"ANALYZE (SKIP_LOCKED) {table} ({', '.join(map(quoted, columns))})")

    def _flush_all(self) -> None:
        for table in sorted({*self._requested, *self._added, *self._of_dropped}):
            self.flush(table)

    def _forget(self, committed: bool) -> None:
        self._requested.clear()
        self._added.clear()
        self._of_dropped.clear()


def identify_by_whole_rows(session: Session, table: str) -> None:
    run(session, f"ALTER TABLE {table} REPLICA IDENTITY FULL")


def set_primary_key(session: Session, table: str, change: SetPrimaryKey) -> None:
    """Declares the primary key and the NOT NULL columns, where they differ from those that the table has.

    A partitioned table, and one that another role owns, are left as they are.
    """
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
    """Adds constraints, and gives False if the stored rows break them. An adopted table must load all the same."""
    with suppress(psycopg.IntegrityError), savepoint(session):
        run(session, f"ALTER TABLE {table} {', '.join(actions)}")
        return True
    return False
