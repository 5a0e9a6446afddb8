"""Finds schemas and tables, whatever the case of their names."""

from metaflow_dagster.warehouse.names import find_stored_name, split, storable
from metaflow_dagster.warehouse.postgres.connection import run
from metaflow_dagster.warehouse.postgres.types import stored_column
from metaflow_dagster.warehouse.sql.server import ServerTable, SystemCatalog

_RELATIONS = """
    SELECT n.nspname || '.' || c.relname, c.oid FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.relkind::text = ANY(%s) AND n.nspname !~ '^pg_|^information_schema$|[.]'
"""
# The server's lower() may know only ASCII, so it just narrows the search.
_NAMED = """AND (lower(c.relname COLLATE "C") = lower(%s COLLATE "C") OR octet_length(c.relname) > length(c.relname))"""
_COLUMNS = """
    SELECT a.attname, CASE WHEN base.typtype = 'e' THEN 'enum' ELSE base.typname END,
           greatest(a.atttypmod, t.typtypmod), format_type(base.oid, -1)
    FROM pg_attribute a JOIN pg_type t ON t.oid = a.atttypid
    JOIN pg_type base ON base.oid = coalesce(nullif(t.typbasetype, 0), t.oid)
    WHERE a.attrelid = %s AND a.attnum > 0 AND NOT a.attisdropped ORDER BY a.attnum
"""
_TABLES, _VIEWS = ["r", "p"], ["v"]


class PostgresCatalog(SystemCatalog[ServerTable]):
    def find_view(self, view: str) -> tuple[str, str] | None:
        found = self._relation(view, _VIEWS)
        return split(found[0]) if found else None

    def find_schema(self, schema: str) -> str | None:
        return find_stored_name(schema, (name for (name,) in run(self._session, "SELECT nspname FROM pg_namespace")))

    def tables(self) -> list[str]:
        return [name for name, _ in run(self._session, _RELATIONS, [_TABLES])]

    def views(self) -> dict[str, str]:
        return dict(run(self._session, f"SELECT name, pg_get_viewdef(id) FROM ({_RELATIONS}) v (name, id)", [_VIEWS]))

    def _relation(self, table: str, kinds: list[str]) -> tuple[str, int] | None:
        """Finds the stored name and the oid of a relation of one of these kinds."""
        oids = dict(run(self._session, _RELATIONS + _NAMED, [kinds, storable(split(table)[1])]))
        name = find_stored_name(table, oids)
        return (name, oids[name]) if name else None

    def _read_table(self, table: str) -> ServerTable | None:
        if not (found := self._relation(table, _TABLES)):
            return None
        table, oid = found
        rows = run(self._session, _COLUMNS, [oid])
        columns = tuple(stored_column(name, native, modifier) for name, native, modifier, _ in rows)
        return ServerTable(*split(table), columns, {name: full_name for name, _, _, full_name in rows})
