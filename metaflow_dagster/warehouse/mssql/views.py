"""Creates our views, and restores the permissions of a view or table that is dropped and created again.

SQL Server fixes a view's columns when it is created, so ours are made again when their table changes. An extended
property says which views are ours, and what they read.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from hashlib import sha256

from metaflow_dagster.metadata.name_checks import VIEW_SUFFIX
from metaflow_dagster.metadata.sql import tables_read, without_semicolon
from metaflow_dagster.warehouse.mssql.connection import literal, quoted, run
from metaflow_dagster.warehouse.names import split
from metaflow_dagster.warehouse.sql.session import Session

_MARK = "metaflow_dagster"
_OURS = f"""
    SELECT s.name + '.' + v.name, CAST(p.value AS nvarchar(4000)) FROM sys.extended_properties p WITH (NOLOCK)
    JOIN sys.views v WITH (NOLOCK) ON v.object_id = p.major_id
    JOIN sys.schemas s WITH (NOLOCK) ON s.schema_id = v.schema_id
    WHERE p.class = 1 AND p.minor_id = 0 AND p.name = '{_MARK}'
"""
_PERMISSIONS = """
    SELECT state, permission_name, COL_NAME(major_id, minor_id), USER_NAME(grantee_principal_id)
    FROM sys.database_permissions WITH (NOLOCK) WHERE class = 1 AND major_id = OBJECT_ID({}) ORDER BY minor_id
"""
_VERBS = {"G": "GRANT", "W": "GRANT", "D": "DENY", "R": "REVOKE"}  # R: a column is left out of a grant on the whole


@dataclass(frozen=True)
class _ViewProperty:
    """What the extended property on one of our views records, as JSON."""

    tables: list[str]  # in lower case
    flags: dict[str, bool] | None = None  # for the view of a table's current rows
    query: str | None = None  # the hash of a user's query


class Permissions:
    """Saves the permissions of what this transaction drops, and restores them if it is created again."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._kept: dict[str, list[tuple[str, str, str | None, str]]] = {}
        session.after_transaction.append(lambda _: self._kept.clear())

    def keep(self, relation: str) -> None:
        self._kept[relation.casefold()] = run(self._session, _PERMISSIONS.format(literal(quoted(*split(relation)))))

    def move(self, former: str, relation: str) -> None:
        self._kept[relation.casefold()] = self._kept.pop(former.casefold(), [])

    def rename_column(self, former: str, name: str) -> None:
        for kept in self._kept.values():
            kept += [(state, what, name, user) for state, what, column, user in kept if column == former]

    def restore(self, relation: str) -> None:
        name = quoted(*split(relation))
        for state, permission, column, user in self._kept.pop(relation.casefold(), ()):
            grant = f"{_VERBS[state.strip()]} {permission} ON {name}"
            grant += f" ({quoted(column)})" if column else ""
            grant += f" TO {quoted(user)}" + " WITH GRANT OPTION" * (state == "W")
            exists = f"IF COL_LENGTH({literal(name)}, {literal(column)}) IS NOT NULL " if column else ""
            run(self._session, f"{exists}EXEC ({literal(grant)})")


class Views:
    """Creates and drops our views. Names here are `schema.name`, in the case that the server has them."""

    def __init__(self, session: Session, permissions: Permissions) -> None:
        self._session, self._permissions = session, permissions

    def create(self, view: str, table: str, flags: Mapping[str, bool]) -> None:
        """Creates a view of the table's rows whose boolean `flags` have the given values."""
        tests = " AND ".join(f"{quoted(flag)} = {value:d}" for flag, value in flags.items())
        select = f"SELECT * FROM {quoted(*split(table))} WHERE {tests or '1 = 1'}"
        self._create(
            view, f"CREATE VIEW {quoted(*split(view))} AS {select}", _ViewProperty([table.casefold()], dict(flags))
        )

    def is_defined_as(self, view: str, sql: str) -> bool:
        return view in (ours := self._our_views()) and ours[view].query == _hashed(sql)

    def define(self, view: str, sql: str) -> None:
        """Creates a view of views.csv."""
        read = [f"{schema or 'dbo'}.{name}".casefold() for schema, name in tables_read(sql, "tsql")]
        mark = _ViewProperty(sorted({*read, *(name.removesuffix(VIEW_SUFFIX) for name in read)}), query=_hashed(sql))
        self._create(view, f"CREATE VIEW {quoted(*split(view))} AS\n{without_semicolon(sql, 'tsql')}", mark)

    def drop(self, view: str) -> None:
        self._permissions.keep(view)
        run(self._session, f"DROP VIEW {quoted(*split(view))}")

    def drop_views_on(self, relation: str) -> dict[str, dict[str, bool]]:
        """Drops our views on a table or a view, and gives the flags of those that show a table's current rows."""
        ours = self._views_on(relation)
        for view in ours:
            self.drop(view)
        return {view: mark.flags for view, mark in ours.items() if mark.flags is not None}

    @contextmanager
    def recreated(self, table: str, gone: str | None = None, new_name: str | None = None) -> Iterator[None]:
        """Drops our views on a table while its columns change, and creates them again afterwards.

        The column `gone` is being dropped, or renamed to `new_name`. A user's query that names it is left for the next
        load to define again.
        """
        ours, statements = self._views_on(table), {}
        for view, mark in ours.items():
            if mark.flags is None:
                definition = f"SELECT OBJECT_DEFINITION(OBJECT_ID({literal(quoted(*split(view)))}))"
                statements[view] = run(self._session, definition)[0][0]
            self.drop(view)
        yield
        if gone and new_name:
            self._permissions.rename_column(gone, new_name)
        for view, mark in reversed(ours.items()):
            if mark.flags is not None:
                self.create(
                    view, table, {new_name if new_name and f == gone else f: on for f, on in mark.flags.items()}
                )
            elif not (gone and gone.casefold() in statements[view].casefold()):
                self._create(view, statements[view], mark)

    def _create(self, view: str, statement: str, mark: _ViewProperty) -> None:
        schema, name = map(literal, split(view))
        run(self._session, statement)
        value = literal(json.dumps(asdict(mark), ensure_ascii=False))
        run(self._session, f"EXEC sp_addextendedproperty N'{_MARK}', {value}, 'SCHEMA', {schema}, 'VIEW', {name}")
        self._permissions.restore(view)

    def _our_views(self) -> dict[str, _ViewProperty]:
        return {view: _ViewProperty(**json.loads(mark)) for view, mark in run(self._session, _OURS)}

    def _views_on(self, relation: str) -> dict[str, _ViewProperty]:
        """Finds our views on a relation. Those of users' queries come first, since they may read the others."""
        ours = ((view, mark) for view, mark in self._our_views().items() if relation.casefold() in mark.tables)
        return dict(sorted(ours, key=lambda each: each[1].flags is not None))


def _hashed(sql: str) -> str:
    return sha256(sql.encode()).hexdigest()
