"""Finds schemas, tables and indexes, whatever the case of their names and the database's collation.

SQL Server keeps no versions of its catalog, so without NOLOCK one load's uncommitted table would stop all others here.
"""

from collections import defaultdict
from dataclasses import dataclass

from metaflow_dagster.warehouse.mssql.connection import quoted, run
from metaflow_dagster.warehouse.mssql.types import stored_column
from metaflow_dagster.warehouse.names import find_stored_name, split, storable
from metaflow_dagster.warehouse.sql.server import ServerTable, SystemCatalog

STAGING_SCHEMA = "_mfd_staging"

_RELATIONS = """
    SELECT s.name AS s, o.name AS v, o.object_id AS id FROM sys.{} o WITH (NOLOCK)
    JOIN sys.schemas s WITH (NOLOCK) ON s.schema_id = o.schema_id WHERE o.is_ms_shipped = 0
"""
_COLUMNS = """
    SELECT c.column_id, c.name, TYPE_NAME(c.system_type_id), c.max_length, c.precision, c.scale,
           c.is_nullable, c.is_identity, c.collation_name,
           CAST(DATABASEPROPERTYEX(DB_NAME(), 'Collation') AS nvarchar(128))
    FROM sys.all_columns c WITH (NOLOCK) WHERE c.object_id = ? ORDER BY c.column_id
"""
_INDEXES = """
    SELECT i.name, i.is_unique, i.type, k.column_id FROM sys.indexes i WITH (NOLOCK)
    JOIN sys.index_columns k WITH (NOLOCK) ON k.object_id = i.object_id AND k.index_id = i.index_id
    WHERE i.object_id = ? AND k.object_id = ? AND i.has_filter = 0 AND (k.key_ordinal > 0 OR i.type = 5)
    ORDER BY k.key_ordinal
"""
_CLUSTERED = (1, 5)  # as a tree, and as a columnstore


@dataclass(frozen=True)
class Index:
    name: str
    unique: bool
    clustered: bool
    columns: tuple[str, ...]


@dataclass(frozen=True)
class SqlServerTable(ServerTable):
    """A stored table, with the further facts that statements in T-SQL need."""

    object_id: int
    column_names: dict[int, str]  # by id
    unindexable: frozenset[str]  # of length `max`
    not_null: frozenset[str]
    identity: str | None
    collations: dict[str, str]  # of the columns that do not have the database's

    @property
    def quoted(self) -> str:
        return quoted(self.schema, self.name)


class SqlServerCatalog(SystemCatalog[SqlServerTable]):
    def find_view(self, view: str) -> str | None:
        return find_stored_name(view, self._relations("views", split(view)[1]))

    def find_schema(self, schema: str) -> str | None:
        names = run(self._session, "SELECT name FROM sys.schemas WITH (NOLOCK)")
        return find_stored_name(schema, (name for (name,) in names))

    def tables(self) -> list[str]:
        return [name for name in self._relations("tables") if split(name)[0] != STAGING_SCHEMA]

    def staging_tables(self) -> list[str]:
        return [name for schema, name in map(split, self._relations("tables")) if schema == STAGING_SCHEMA]

    def views(self) -> dict[str, str]:
        rows = run(self._session, f"SELECT s, v, OBJECT_DEFINITION(id) FROM ({_RELATIONS.format('views')}) r")
        return {f"{schema}.{name}": definition or "" for schema, name, definition in rows}

    def _relations(self, kind: str, name: str | None = None) -> dict[str, int]:
        """Gives the object ids of the `tables` or `views`, by `schema.name`: all, or those of one name."""
        named = "AND o.name COLLATE Latin1_General_CI_AS = CAST(? AS nvarchar(4000))" if name else ""
        rows = run(self._session, _RELATIONS.format(kind) + named, [storable(name)] if name else [])
        return {f"{schema}.{name}": object_id for schema, name, object_id in rows if "." not in schema}

    def _read_table(self, table: str) -> SqlServerTable | None:
        ids = self._relations("tables", split(table)[1])
        if not (stored := find_stored_name(table, ids)):
            return None
        table, object_id = stored, ids[stored]
        rows = run(self._session, _COLUMNS, [object_id])
        return SqlServerTable(
            *split(table),
            columns=tuple(
                stored_column(name, native or "", size, precision, scale)
                for _, name, native, size, precision, scale, *_ in rows
            ),
            native_types={name: native for _, name, native, *_ in rows},
            object_id=object_id,
            column_names={column_id: name for column_id, name, *_ in rows},
            unindexable=frozenset(name for _, name, _, size, *_ in rows if size < 0),
            not_null=frozenset(name for _, name, *_, nullable, _, _, _ in rows if not nullable),
            identity=next((name for _, name, *_, is_identity, _, _ in rows if is_identity), None),
            collations={name: own for _, name, *_, own, usual in rows if own and own != usual},
        )

    def indexes(self, table: SqlServerTable) -> tuple[Index, ...]:
        columns: defaultdict[tuple[str, bool, bool], list[str]] = defaultdict(list)
        for name, unique, kind, column_id in run(self._session, _INDEXES, [table.object_id] * 2):
            columns[name, unique, kind in _CLUSTERED].append(table.column_names[column_id])
        return tuple(Index(*index, tuple(parts)) for index, parts in columns.items())
