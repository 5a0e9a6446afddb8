"""The requests to a PostgreSQL server: about its set-up, its replication slots and the lines of its log."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import polars as pl
from adbc_driver_manager import AdbcConnection, AdbcStatement, Error

from metaflow_dagster.datasets.databases import arrow
from metaflow_dagster.datasets.databases.base import SourceDatabase, TableName
from metaflow_dagster.datasets.databases.log.position import Snapshot
from metaflow_dagster.datasets.databases.postgres import PostgresSource
from metaflow_dagster.errors import Held, Unavailable
from metaflow_dagster.metadata.sql import double_quoted

SLOT_WAIT_SECONDS = 60

# wal2json writes each value as this session would.
_SETTINGS = """SET LOCAL DateStyle = 'ISO'; SET LOCAL TimeZone = 'UTC'; SET LOCAL bytea_output = 'hex';
    SET LOCAL extra_float_digits = 3"""
_IDENTITY = """SELECT s.system_identifier || '/' || d.oid AS server
    FROM pg_control_system() s, pg_database d WHERE d.datname = current_database()"""
_SET_UP = """SELECT current_setting('wal_level') AS wal_level, pg_is_in_recovery() AS is_standby, current_user AS role,
    current_setting('max_replication_slots')::int AS most_slots, (SELECT count(*) FROM pg_replication_slots) AS slots,
    current_setting('server_version_num')::int / 10000 AS version"""
_MOMENT = """SELECT txid_snapshot_xmax(s) AS xmax, ARRAY(SELECT txid_snapshot_xip(s)) AS running,
    (pg_current_wal_flush_lsn() - '0/0')::bigint AS flushed, (pg_current_wal_insert_lsn() - '0/0')::bigint AS written,
    to_char(clock_timestamp(), 'YYYY-MM-DD HH24:MI:SS.US') AS time FROM txid_current_snapshot() s"""
_SLOT = """SELECT (confirmed_flush_lsn - '0/0')::bigint AS lsn, (pg_current_wal_lsn() - restart_lsn)::bigint AS retained
    FROM pg_replication_slots WHERE slot_name = {} AND database = current_database()"""
_OPEN_TRANSACTIONS = "SELECT pid FROM pg_locks WHERE locktype = 'transactionid' AND granted AND pid IS NOT NULL"
_PLUGINS = "SELECT setting FROM pg_settings WHERE name = 'output_plugin_libraries'"  # not every role may see it
_OPTIONS = "'format-version', '2', 'include-types', 'false', 'include-timestamp', 'true', 'include-lsn', 'true'"
_NO_PRIVILEGE, _NO_FILE, _LOCK_TIMEOUT = "42501", "58P01", "55P03"


@dataclass(frozen=True)
class SlotState:
    """A replication slot as the server reports it."""

    lsn: int | None  # it gives the transactions that committed from here on; None while it is being made
    retained: int | None  # bytes of log that the server keeps for it; None once the server has given them up

    @property
    def works(self) -> bool:
        return self.lsn is not None and self.retained is not None


@dataclass(frozen=True)
class SnapshotPoint:
    """A transaction's snapshot, and where the log and the clock stood just after it was taken."""

    snapshot: Snapshot
    flushed: int  # the log can be read up to here
    written: int
    time: datetime


class LogServer:
    """One transaction at the source. All its statements share a connection, so none can wait for another's lock."""

    def __init__(self, source: PostgresSource, connection: AdbcConnection) -> None:
        self.source, self._connection, self.literal = source, connection, source.literal

    def run(self, *statements: str) -> None:
        for sql in statements:
            with AdbcStatement(self._connection) as statement:
                statement.set_sql_query(sql)
                statement.execute_update()

    def batches(self, sql: str, streamed: bool = True) -> Iterator[Sequence[pl.Series]]:
        """Gives a query's result. Only if it is not `streamed` does an error in some row keep its SQLSTATE."""
        with AdbcStatement(self._connection) as statement:
            statement.set_options(**{"adbc.postgresql.use_copy": streamed})
            statement.set_sql_query(sql)
            with closing(arrow.batches(statement.execute_query()[0])) as batches:
                yield from batches

    def ask(self, sql: str) -> list[dict[str, Any]]:
        """Gives the few rows of a query on the catalog."""
        batches = self.batches(f"SELECT to_json(answer)::text FROM ({sql}) AS answer")
        return [json.loads(row) for (rows,) in batches for row in rows]

    def identity(self) -> str:
        """Gives a text that tells this database from every other, wherever the connection may be pointed later."""
        return str(self.ask(_IDENTITY)[0]["server"])

    def begin_snapshot(self, to_copy: TableName | None = None) -> SnapshotPoint:
        """Starts afresh with one snapshot. A table is locked first, since no snapshot can see past a TRUNCATE."""
        self.run("COMMIT", "BEGIN ISOLATION LEVEL REPEATABLE READ", *_SETTINGS.split(";"))
        if to_copy:
            self.run(f"LOCK TABLE {qualified(to_copy)} IN ACCESS SHARE MODE")
        (now,) = self.ask(_MOMENT)
        snapshot = Snapshot(now["xmax"], now["running"])
        return SnapshotPoint(snapshot, now["flushed"], now["written"], datetime.fromisoformat(now["time"]))

    def require_set_up(self, needs_a_slot: bool) -> None:
        """Holds the table if a setting keeps the log from being read, and names that setting."""
        (found,) = self.ask(_SET_UP)
        if found["is_standby"]:
            raise Held("the server is a standby. Point the connection at the primary.")
        if found["wal_level"] != "logical":
            raise Held(
                f"changes=log needs wal_level = logical, and the server has '{found['wal_level']}'. Run `ALTER SYSTEM "
                "SET wal_level = logical;` and restart it. On Amazon RDS set rds.logical_replication = 1, on Cloud "
                "SQL cloudsql.logical_decoding = on, and on Azure the server parameter wal_level."
            )
        if needs_a_slot and found["slots"] >= found["most_slots"]:
            raise Held(
                f"all {found['most_slots']} replication slots are taken. Drop one that nothing uses, or run `ALTER "
                f"SYSTEM SET max_replication_slots = {found['most_slots'] + 5};` and restart the server."
            )

    def slot(self, name: str) -> SlotState | None:
        return next((SlotState(**row) for row in self.ask(_SLOT.format(self.literal(name)))), None)

    def create_slot(self, name: str) -> None:
        """Makes the slot unless it works. The server first waits for the transactions that are writing."""
        try:
            with self._locking_slot(name):
                if (state := self.slot(name)) and state.works:
                    return
                if state:
                    self.run(f"SELECT pg_drop_replication_slot({self.literal(name)})")
                self.require_set_up(needs_a_slot=True)
                self.run(f"SET LOCAL lock_timeout = '{SLOT_WAIT_SECONDS}s'")
                self.run(f"SELECT pg_create_logical_replication_slot({self.literal(name)}, 'wal2json')")
        except Error as error:
            if error.sqlstate != _LOCK_TIMEOUT:
                raise
            processes = ", ".join(sorted({str(row["pid"]) for row in self.ask(_OPEN_TRANSACTIONS)}))
            raise Unavailable(
                f"a replication slot starts once the open transactions have ended, and in {SLOT_WAIT_SECONDS} s they "
                f"have not (pid {processes} in pg_stat_activity). Run again when they have."
            ) from None

    def advance_slot(self, name: str, lsn: int) -> None:
        """Lets the server forget the log before `lsn`."""
        with self._locking_slot(name):
            if (state := self.slot(name)) and state.works and (state.lsn or 0) < lsn:
                self.run(f"SELECT pg_replication_slot_advance({self.literal(name)}, '{_lsn_text(lsn)}')")

    def drop_slot(self, name: str) -> None:
        with self._locking_slot(name):
            if self.slot(name):
                self.run(f"SELECT pg_drop_replication_slot({self.literal(name)})")

    def lines(self, slot: str, until: int, tables: Iterable[TableName]) -> Iterator[Sequence[pl.Series]]:
        """Gives each line's transaction id and JSON: every transaction's start, and the changes of these tables.

        The slot stays where it is.
        """
        chosen = ",".join(".".join(re.sub(r"(\W)", r"\\\1", part) for part in table) for table in tables)
        arguments = (
            f"{self.literal(slot)}, '{_lsn_text(until)}', NULL, {_OPTIONS}, 'add-tables', {self.literal(chosen)}"
        )
        with self._locking_slot(slot):
            yield from self.batches(
                f"SELECT xid::text::bigint, data FROM pg_logical_slot_peek_changes({arguments}) "
                """WHERE NOT (starts_with(data, '{"action":"C"') OR starts_with(data, '{"action":"M"'))"""
            )

    @contextmanager
    def _locking_slot(self, slot: str) -> Iterator[None]:
        """Takes turns with other runs, since a slot serves one at a time. Rolling back to the savepoint unlocks it."""
        self.run("SAVEPOINT slot", f"SELECT pg_advisory_xact_lock(hashtextextended({self.literal(slot)}, 0))")
        try:
            yield
        except Error as error:
            if error.sqlstate not in (_NO_PRIVILEGE, _NO_FILE, _LOCK_TIMEOUT):
                raise
            self.run("ROLLBACK TO slot")
            raise self._explained(error) from None
        self.run("ROLLBACK TO slot")

    def _explained(self, error: Error) -> Exception:
        """Gives an error with the remedy, for a missing plugin or privilege."""
        (found,) = self.ask(_SET_UP)
        if error.sqlstate == _NO_FILE and "wal2json" in str(error):
            return Held(
                "the server lacks the output plugin wal2json. Install it there, on Debian with "
                f"`apt install postgresql-{found['version']}-wal2json`. It needs no restart."
            )
        if "output_plugin_libraries" in str(error):
            allowed = next(iter(self.ask(_PLUGINS)), {"setting": "pgoutput, test_decoding"})["setting"]
            plugins = ", ".join(filter(None, [allowed, "wal2json"]))
            return Held(
                "the server does not allow wal2json as an output plugin. Run `ALTER SYSTEM SET "
                f"output_plugin_libraries = {plugins};` and then `SELECT pg_reload_conf();`."
            )
        if error.sqlstate == _NO_PRIVILEGE:
            role = double_quoted(found["role"])
            return Held(
                f"the role {role} may not use replication slots. Run `ALTER ROLE {role} REPLICATION;`, or on Amazon "
                f"RDS `GRANT rds_replication TO {role};`."
            )
        return error


@contextmanager
def connected(source: SourceDatabase) -> Iterator[LogServer]:
    """Opens a transaction at the source, and commits it at the end."""
    if not isinstance(source, PostgresSource):
        raise Held("changes=log reads PostgreSQL's log. Start the connection's url with postgresql://, with no driver.")
    with source.fetcher() as connection:
        server = LogServer(source, connection)
        server.run("BEGIN ISOLATION LEVEL READ COMMITTED", *_SETTINGS.split(";"))
        yield server
        server.run("COMMIT")


def qualified(table: TableName) -> str:
    return ".".join(map(double_quoted, table))


def _lsn_text(lsn: int) -> str:
    return f"{lsn >> 32:X}/{lsn & 0xFFFFFFFF:X}"
