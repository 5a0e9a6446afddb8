"""A source table as the catalog describes it, and whether the log can tell all that happens to it."""

import hashlib
import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from metaflow_dagster.datasets.databases import postgres_catalog
from metaflow_dagster.datasets.databases.base import ResultColumn, TableName
from metaflow_dagster.datasets.databases.log.server import LogServer, qualified
from metaflow_dagster.errors import Held
from metaflow_dagster.metadata.sql import double_quoted

TableStructure = Mapping[str, Any]  # see `LoggedTable.shape`

_INDEXED = """ARRAY(SELECT a.attname FROM unnest(i.indkey::int2[]) WITH ORDINALITY AS part(number, place)
    JOIN pg_attribute a ON a.attrelid = i.indrelid AND a.attnum = part.number
    WHERE part.place <= i.indnkeyatts ORDER BY part.place)"""
_TREE = """WITH RECURSIVE tree(oid) AS (SELECT {table}::regclass::oid
    UNION SELECT inhrelid FROM pg_inherits JOIN tree ON inhparent = tree.oid)"""
_TABLE = """SELECT c.oid::bigint AS oid, c.relkind IN ('r', 'p') AS is_table, row_security_active(c.oid) AS is_secured,
    has_table_privilege(c.oid, 'SELECT') AS is_readable, current_user AS role
    FROM pg_class c WHERE c.oid = {table}::regclass"""
# A domain may rest on another. A catalog row's xmin changes with every ALTER of it, even one that is later taken back.
_COLUMNS = """WITH RECURSIVE types AS (
        SELECT attnum, atttypid AS oid, atttypmod AS modifier FROM pg_attribute WHERE attrelid = {table}::regclass
        UNION ALL SELECT attnum, t.typbasetype, greatest(modifier, t.typtypmod)
        FROM types JOIN pg_type t USING (oid) WHERE t.typtype = 'd')
    SELECT attnum AS number, a.attname AS name, t.oid::bigint AS oid, modifier, a.attlen = -1 AS can_be_large,
        format_type(t.oid, -1) || coalesce(' COLLATE ' || nullif(a.attcollation, 0)::regcollation, '') AS sql_type,
        a.atthasdef OR a.atthasmissing AS has_default, a.attgenerated = 'v' AS is_virtual,
        concat_ws(' ', a.xmin, (SELECT md5(array_agg(e.enumlabel ORDER BY e.oid)::text) FROM pg_enum e
            WHERE e.enumtypid IN (t.oid, t.typelem))) AS revision
    FROM pg_attribute a JOIN types USING (attnum) JOIN pg_type t ON t.oid = types.oid AND t.typtype <> 'd'
    WHERE a.attrelid = {table}::regclass AND attnum > 0 AND NOT a.attisdropped ORDER BY attnum"""
_KEYS = f"""SELECT i.indisprimary AS is_primary, i.indimmediate AS is_immediate, {_INDEXED} AS columns FROM pg_index i
    WHERE i.indrelid = {{table}}::regclass AND i.indisunique AND i.indisvalid
        AND i.indpred IS NULL AND i.indexprs IS NULL"""
_HEAPS = f"""{_TREE} SELECT n.nspname AS schema, c.relname AS name, c.relfilenode::bigint AS file,
        c.relkind = 'r' AND c.relpersistence = 'p' AS is_logged,
        CASE WHEN c.relreplident <> 'f' THEN {_INDEXED} END AS identity,
        concat_ws(' ', n.xmin, row_type.xmin, i.indexrelid) AS revision, c.xmin::text AS last_alter
    FROM tree JOIN pg_class c USING (oid) JOIN pg_namespace n ON n.oid = c.relnamespace
    JOIN pg_type row_type ON row_type.oid = c.reltype
    LEFT JOIN pg_index i ON i.indrelid = c.oid AND i.indimmediate
        AND CASE c.relreplident WHEN 'd' THEN i.indisprimary WHEN 'i' THEN i.indisreplident END
    WHERE c.relkind <> 'p' ORDER BY c.oid"""
# The statistics follow a commit within seconds. A TRUNCATE gives the table another file, and an ALTER more columns.
_ACTIVITY = f"""{_TREE} SELECT md5(string_agg(concat_ws(' ', c.relfilenode, c.relnatts,
    pg_stat_get_tuples_inserted(oid), pg_stat_get_tuples_updated(oid), pg_stat_get_tuples_deleted(oid)
    ), ',' ORDER BY oid)) AS counts,
    (pg_current_wal_lsn() - '0/0')::bigint AS lsn FROM tree JOIN pg_class c USING (oid)"""
_LOG_BYTES_BETWEEN_RUNS = 256 * 2**20


@dataclass(frozen=True)
class LoggedColumn:
    """A column as the catalog describes it."""

    number: int  # stays when the column is renamed
    name: str
    oid: int  # of its type, or of a domain's base type
    modifier: int
    can_be_large: bool  # so that the server may keep a value out of line (TOAST), and log it only when it changes
    sql_type: str
    has_default: bool
    is_virtual: bool
    revision: str  # changes when the column is altered, or the labels of its enum

    @property
    def field(self) -> ResultColumn:
        return postgres_catalog.result_column(self.name, self.oid, self.modifier)

    @property
    def type_name(self) -> str:
        return postgres_catalog.type_name_of(self.oid)

    @property
    def shape(self) -> list[Any]:
        return [self.number, self.name, self.oid, self.modifier, self.revision]


@dataclass(frozen=True)
class PhysicalTable:
    """A table that holds rows, under whose name they are logged: the source table itself, or a partition."""

    schema: str
    name: str
    file: int
    is_logged: bool
    identity: Sequence[str] | None  # the columns that the log has of an old row; None for all
    revision: str  # changes with a rename or a new key index. Without that index, updates and deletes are not logged.
    last_alter: str  # changes with any ALTER TABLE, such as of the replica identity, or a GRANT

    @property
    def table(self) -> TableName:
        return TableName(self.schema, self.name)


@dataclass(frozen=True)
class LoggedTable:
    """A source table whose changes are read from the log."""

    name: TableName
    oid: int
    columns: Sequence[LoggedColumn]
    primary_key: tuple[str, ...]
    unique_keys: Sequence[Sequence[str]]  # those that hold after every single change
    heaps: Sequence[PhysicalTable]

    @property
    def has_partitions(self) -> bool:
        return [heap.table for heap in self.heaps] != [self.name]

    @property
    def shape(self) -> TableStructure:
        """What the ledger keeps, to notice the changes that the log does not tell. A rewrite makes new files."""
        return {
            "oid": self.oid,
            "columns": [column.shape for column in self.columns],
            "files": _digest(
                [[heap.schema, heap.name, heap.file, heap.identity, heap.revision] for heap in self.heaps]
            ),
            "altered": _digest([heap.last_alter for heap in self.heaps]),
        }

    def changed_unlogged(self, before: TableStructure) -> bool:
        """Tells whether rows may have changed unlogged since `before`. Only a new column of NULLs is harmless."""
        old = len(before["columns"])
        filled = any(column.has_default for column in self.columns[old:])
        # A gap is a dropped column, whose logged values may stand under the name of a new one.
        numbers = [column.number for column in self.columns[old - 1 :]]
        has_gap = any(later != earlier + 1 for earlier, later in pairwise(numbers))
        now = {**self.shape, "columns": self.shape["columns"][:old]}
        if len(self.columns) > old:  # which explains the ALTER
            now["altered"] = before["altered"]
        return filled or has_gap or now != before

    def require_key(self, key: Collection[str]) -> None:
        """Holds the table unless these columns single out a row, and the log has their old values."""
        listed = ", ".join(double_quoted(column.name) for column in self.columns if column.name in key)
        if not any(set(unique) <= set(key) for unique in self.unique_keys):
            raise Held(
                f"the business key is made from ({listed}), which no unique index of the source covers, or only a "
                "deferrable one. The log could then not tell which member a change is for. Make the source's primary "
                f"key the business key, or run `CREATE UNIQUE INDEX ON {qualified(self.name)} ({listed});`."
            )
        if lacking := [heap for heap in self.heaps if heap.identity is not None and set(key) - set(heap.identity)]:
            raise Held(
                f"the log does not have ({listed}) of a row that is deleted or changes its key. "
                f"Run `{full_identity(lacking)}`."
            )


def _digest(facts: object) -> str:
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]


def full_identity(heaps: Sequence[PhysicalTable]) -> str:
    """Writes the statements that make the server log each old row whole."""
    return " ".join(f"ALTER TABLE {qualified(heap.table)} REPLICA IDENTITY FULL;" for heap in heaps)


def describe(server: LogServer, name: TableName) -> LoggedTable:
    """Reads the catalog. Raises `Held` for a table that cannot be followed in the log."""
    table, found = qualified(name), {"table": server.literal(qualified(name))}
    (facts,) = server.ask(_TABLE.format(**found))
    role = double_quoted(facts["role"])
    if not facts["is_table"]:
        raise Held("it is a view or a foreign table, and the log has only tables. Name a table, or empty `changes`.")
    if not facts["is_readable"]:
        raise Held(f"the first copy needs the right to read it. Run `GRANT SELECT ON {table} TO {role};`.")
    if facts["is_secured"]:
        raise Held(f"row security hides rows from the copy, but not from the log. Run `ALTER ROLE {role} BYPASSRLS;`.")
    columns = [LoggedColumn(**row) for row in server.ask(_COLUMNS.format(**found))]
    heaps, keys = (
        [PhysicalTable(**row) for row in server.ask(_HEAPS.format(**found))],
        server.ask(_KEYS.format(**found)),
    )
    if unlogged := next((heap for heap in heaps if not heap.is_logged), None):
        raise Held(f"its changes are not logged. Run `ALTER TABLE {qualified(unlogged.table)} SET LOGGED;`.")
    if virtual := next((column for column in columns if column.is_virtual), None):
        raise Held(f"the log lacks its virtual column '{virtual.name}'. Make that a stored one, or empty `changes`.")
    primary_key = next((tuple(key["columns"]) for key in keys if key["is_primary"]), ())
    unique_keys = [key["columns"] for key in keys if key["is_immediate"]]
    return LoggedTable(name, facts["oid"], columns, primary_key, unique_keys, heaps)


def activity(server: LogServer, name: TableName) -> str:
    """Gives a text that changes when the table does, and when so much else was logged that the slot should move."""
    (now,) = server.ask(_ACTIVITY.format(table=server.literal(qualified(name))))
    return f"{now['counts']} {now['lsn'] // _LOG_BYTES_BETWEEN_RUNS}"
