"""Works around the keys and indexes of adopted tables, which limit what DuckDB can do to them."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from metaflow_dagster.warehouse.duck.catalog import StoredTable
from metaflow_dagster.warehouse.duck.inputs import DATABASE, Inputs, qualified, quoted
from metaflow_dagster.warehouse.duck.session import Session
from metaflow_dagster.warehouse.names import split

OF_TABLE = f"database_name = '{DATABASE}' AND schema_name || '.' || table_name = $1"


def may_be_indexed(session: Session, table: StoredTable) -> set[str]:
    """Lists the columns of the table's keys, and those whose name occurs in an index's expressions."""
    keys = f"SELECT unnest(constraint_column_names) FROM duckdb_constraints() WHERE {OF_TABLE} AND constraint_type IN "
    keyed = {name for (name,) in session.run(keys + "('PRIMARY KEY', 'UNIQUE', 'FOREIGN KEY')", Inputs([table.name]))}
    expressions = " ".join(text for _, _, text in _indexes(session, table)).casefold()
    return keyed | {column.name for column in table.columns if column.name.casefold() in expressions}


@contextmanager
def without_indexes(session: Session, table: StoredTable, new_name: str | None = None) -> Iterator[None]:
    """Drops the table's indexes and creates them again afterwards, since DuckDB alters no table that has one."""
    indexes = [] if table.plain else _indexes(session, table)
    for name, _, _ in indexes:
        session.run(f"DROP INDEX {qualified(f'{split(table.name)[0]}.{name}')}")
    yield
    for name, definition, _ in indexes:
        kind = "UNIQUE INDEX" if definition.startswith("CREATE UNIQUE") else "INDEX"
        session.run(
            f"CREATE {kind} {quoted(name)} ON {qualified(new_name or table.name)} {parenthesized_part(definition)}"
        )


def parenthesized_part(definition: str) -> str:
    """Gives what follows the names in a CREATE TABLE or CREATE INDEX statement: its list in parentheses."""
    return re.sub(r'^(?:"[^"]*"|[^"(])*', "", definition)


def _indexes(session: Session, table: StoredTable) -> list[tuple[Any, ...]]:
    sql = f"SELECT index_name, sql, expressions FROM duckdb_indexes() WHERE {OF_TABLE}"
    return session.run(sql, Inputs([table.name]))
