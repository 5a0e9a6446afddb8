"""Saves and restores the privileges of a table or view that is dropped and created again.

All names of tables and views here are quoted.
"""

from dataclasses import dataclass

from metaflow_dagster.warehouse.postgres.connection import run
from metaflow_dagster.warehouse.sql.session import Session

_OPTIONS = """
    SELECT string_agg(format('%%I = %%L', option_name, option_value), ', ')
    FROM pg_class, pg_options_to_table(reloptions) WHERE oid = to_regclass(%s)
"""
_GRANTEE = "CASE WHEN a.grantee = 0 THEN 'PUBLIC' ELSE a.grantee::regrole::text END"
_GRANT_OPTION = "CASE WHEN a.is_grantable THEN 'WITH GRANT OPTION' END"
_GRANTS = "FROM pg_class c, aclexplode(coalesce(c.relacl, acldefault('r', c.relowner))) a WHERE oid = %s::regclass"
# Each of the next five queries gives statements.
_SET_OWNER = """
    SELECT format('ALTER TABLE %%s OWNER TO %%s', oid::regclass, relowner::regrole)
    FROM pg_class WHERE oid = %s::regclass
"""
_REVOKE = f"SELECT DISTINCT format('REVOKE ALL ON %%s FROM %%s', c.oid::regclass, {_GRANTEE}) {_GRANTS}"
_GRANT = f"""
    SELECT format('GRANT %%s ON %%s TO %%s %%s', a.privilege_type, c.oid::regclass, {_GRANTEE}, {_GRANT_OPTION})
    {_GRANTS}
"""
_SET_UP_COLUMNS = f"""
    WITH c AS (SELECT attrelid::regclass AS relation, * FROM pg_attribute WHERE attrelid = %s::regclass)
    SELECT attname,
           format('GRANT %%s (%%I) ON %%s TO %%s %%s', privilege_type, attname, relation, {_GRANTEE}, {_GRANT_OPTION})
    FROM c, aclexplode(attacl) a
    UNION ALL
    SELECT attname, format('COMMENT ON COLUMN %%s.%%I IS %%L', relation, attname, note)
    FROM c, col_description(relation, attnum) note
    WHERE note IS NOT NULL AND (SELECT relkind FROM pg_class WHERE oid = relation) = 'v'
"""
_SECURE_ROWS = """
    WITH c AS (SELECT oid::regclass AS relation, * FROM pg_class WHERE oid = %s::regclass)
    SELECT format('ALTER TABLE %%s ENABLE ROW LEVEL SECURITY', relation) FROM c WHERE relrowsecurity
    UNION ALL
    SELECT format('ALTER TABLE %%s FORCE ROW LEVEL SECURITY', relation) FROM c WHERE relforcerowsecurity
    UNION ALL
    SELECT format('CREATE POLICY %%I ON %%s AS %%s FOR %%s TO %%s %%s %%s', policyname, relation, permissive, cmd,
                  (SELECT string_agg(quote_ident(role), ', ') FROM unnest(roles) role),
                  'USING (' || qual || ')', 'WITH CHECK (' || with_check || ')')
    FROM c JOIN pg_namespace n ON n.oid = relnamespace JOIN pg_policies ON (schemaname, tablename) = (nspname, relname)
"""
_COLUMNS = "SELECT attname FROM pg_attribute WHERE attrelid = %s::regclass"


@dataclass(frozen=True)
class Privileges:
    """A relation's options, owner, grants and row-level security, and the comments on a view's columns."""

    relation: str
    options: str
    statements: list[str]
    grants: list[str]
    of_columns: list[tuple[str, str]]  # column and statement

    def restore(self, session: Session) -> None:
        """Applies them to the relation that now has the name.

        Its grants are revoked first, since default privileges may have given it some that the old one had lost.
        """
        options = [f"ALTER TABLE {self.relation} SET ({self.options})"] if self.options else []
        run(session, "; ".join([*options, *self.statements]))
        columns = _values(session, _COLUMNS, self.relation)
        of_columns = (statement for column, statement in self.of_columns if column in columns)
        run(session, "; ".join([*_values(session, _REVOKE, self.relation), *self.grants, *of_columns]))


def read_privileges(session: Session, relation: str) -> Privileges:
    statements = [*_values(session, _SET_OWNER, relation), *_values(session, _SECURE_ROWS, relation)]
    of_columns = [(column, statement) for column, statement in run(session, _SET_UP_COLUMNS, [relation])]
    return Privileges(
        relation, options_of(session, relation), statements, _values(session, _GRANT, relation), of_columns
    )


def options_of(session: Session, relation: str) -> str:
    """Gives a relation's options, such as `security_invoker = 'true'`. Empty if it has none, or does not exist."""
    return _values(session, _OPTIONS, relation)[0] or ""


def _values(session: Session, query: str, relation: str) -> list[str]:
    return [value for (value,) in run(session, query, [relation])]
