"""Names and text, as DuckDB's SQL writes them."""

from metaflow_dagster.metadata.sql import double_quoted
from metaflow_dagster.warehouse.names import split, storable

# DuckDB would name the database after its file, and then find a schema of that name ambiguous.
DATABASE = "_mfd_warehouse"


def quoted(name: str) -> str:
    return double_quoted(storable(name))


def qualified(table: str) -> str:
    schema, name = split(table)
    return f"{DATABASE}.{quoted(schema)}.{quoted(name)}"


def literal(text: str) -> str:
    """For the statements that take no parameters."""
    return "'" + text.replace("'", "''").replace("\0", "\N{REPLACEMENT CHARACTER}") + "'"
