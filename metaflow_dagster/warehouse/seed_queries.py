"""Runs the queries of the seeds, which may be written for another engine than the warehouse's."""

from collections.abc import Iterator

import polars as pl

from metaflow_dagster.errors import UsageError
from metaflow_dagster.metadata.column_types import TEXT
from metaflow_dagster.metadata.engines import ENGINES
from metaflow_dagster.metadata.settings import Settings
from metaflow_dagster.warehouse.base import BOOKKEEPING_SCHEMA, Warehouse
from metaflow_dagster.warehouse.schema_changes import CreateTable

MIGRATED_QUERIES = f"{BOOKKEEPING_SCHEMA}.migrated_queries"
_COLUMNS = {"dialect": TEXT}


def run_seed_query(warehouse: Warehouse, settings: Settings, sql: str) -> Iterator[pl.DataFrame]:
    """Streams a query's result like `Warehouse.query`, for SQL in the dialect that `query_dialect` names."""
    return warehouse.query(native_sql(warehouse, settings, sql))


def native_sql(warehouse: Warehouse, settings: Settings, sql: str) -> str:
    """Gives a query of the seeds in the warehouse's own dialect, or raises `UsageError`."""
    if settings.query_engine != settings.engine:
        from metaflow_dagster.warehouse.translation import translate  # sqlglot is slow to import

        return translate(sql, settings.query_engine, settings.engine, warehouse)
    if not settings.query_dialect and warehouse.describe(MIGRATED_QUERIES):
        written_for = ENGINES[warehouse.read(MIGRATED_QUERIES, _COLUMNS).item()]
        raise UsageError(
            f"The queries were written for {written_for.name} when this warehouse was migrated, and may mean something "
            f'else to {settings.engine.name}. Set query_dialect = "{written_for.scheme}" in settings.toml to have them '
            f'translated, or "{settings.engine.scheme}" if you have rewritten them.'
        )
    return sql


def note_query_dialect(warehouse: Warehouse, dialect: str) -> None:
    """Records in a migrated warehouse which dialect the seeds' queries were written in.

    `native_sql` then refuses them until settings.toml sets `query_dialect`.
    """
    warehouse.alter(CreateTable(MIGRATED_QUERIES, _COLUMNS))
    warehouse.insert(MIGRATED_QUERIES, pl.DataFrame({"dialect": [dialect]}))
