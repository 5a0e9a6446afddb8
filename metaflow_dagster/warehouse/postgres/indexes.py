"""Indexes and statistics. Both wait until they are needed: building an index costs less than filling it row by row."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress

import psycopg

from metaflow_dagster.warehouse.postgres.driver import quoted, run, savepoint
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


class Indexes:
    """Names of tables here are quoted."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._wanted: defaultdict[str, list[Sequence[str]]] = defaultdict(list)
        self._added: Counter[str] = Counter()
        self._of_dropped: dict[str, list[str]] = {}  # statements, in case a rebuild creates the table again
        session.before_commit.append(self._settle_all)
        session.after_transaction.append(self._forget)

    def want(self, table: str, columns: Sequence[str]) -> None:
        self._wanted[table].append(columns)

    def note_rows(self, table: str, count: int) -> None:
        self._added[table] += count

    def settle(self, table: str) -> None:
        for statement in self._of_dropped.pop(table, ()):
            with suppress(psycopg.ProgrammingError), savepoint(self._session):  # its column has left or changed type
                run(self._session, statement)
        for columns in self._wanted.pop(table, ()):
            if not any(set(index[: len(columns)]) == set(columns) for index in self._indexes(table)):
                run(self._session, f"CREATE INDEX ON {table} ({', '.join(map(quoted, columns))})")
        if self._added[table] >= _ROWS_WORTH_ANALYZING:
            self._analyze(table, self._added.pop(table))

    def before_drop(self, table: str) -> None:
        """Notes the table's indexes. Unique ones are left out, since other seeds may rightly repeat a value."""
        statements = [statement for (statement,) in run(self._session, _NOT_UNIQUE, [table])]
        self._of_dropped[table] = statements
        self._wanted.pop(table, None)
        self._added.pop(table, None)

    def _indexes(self, table: str) -> list[list[str]]:
        return [columns for (columns,) in run(self._session, _INDEXED, [table])]

    def _analyze(self, table: str, added: int) -> None:
        """Only a table that has doubled, or was never analyzed, cannot wait for autovacuum."""
        [(known,)] = run(self._session, "SELECT reltuples FROM pg_class WHERE oid = %s::regclass", [table])
        columns = sorted({column for index in self._indexes(table) for column in index})
        if columns and added >= known / 2:
            run(self._session, f"ANALYZE (SKIP_LOCKED) {table} ({', '.join(map(quoted, columns))})")

    def _settle_all(self) -> None:
        for table in sorted({*self._wanted, *self._added}):
            self.settle(table)

    def _forget(self, committed: bool) -> None:
        self._wanted.clear()
        self._added.clear()
        self._of_dropped.clear()
