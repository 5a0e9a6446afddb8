"""Holds a warehouse query that takes a sensitive column through a view, where neither masks nor `erase` follow it."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from metaflow_dagster.conform.sensitivity import table_of
from metaflow_dagster.errors import Held
from metaflow_dagster.metadata.lineage import source_origins
from metaflow_dagster.metadata.origins import ANY, Origin
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.sources.base import Context
from metaflow_dagster.tables.sensitivity import sensitivity


def hold_if_it_hides_a_mark(spec: TableSpec, place: str, context: Context) -> None:
    catalog = context.catalog
    if not any(column.sensitive for table in catalog.tables.values() for column in (*table.columns, *table.rules)):
        return
    read = source_origins(spec, catalog.settings).everything()
    if not (outside := sorted((o for o in read if not table_of(catalog, o)), key=str)):
        return
    views = {name.lower(): sql for name, sql in context.ledger.warehouse.views().items()}
    marks = sensitivity(catalog, context.ledger)
    for origin in outside:
        for behind in _behind([origin], views, context):
            if marks.of_origin(behind):
                raise Held(
                    f"{place} takes sensitive values of {behind.table} through the view {origin.table}, where they "
                    f"could be neither masked nor erased. Let the query read {behind.table} itself, or select only "
                    "columns that are not sensitive."
                )


def _behind(origins: Iterable[Origin], views: Mapping[str, str], context: Context) -> Iterator[Origin]:
    """Follows columns of views, through any number of others, to those of the seeds' tables."""
    from metaflow_dagster.metadata.query_lineage import view_origins  # sqlglot is slow to import

    for origin in origins:
        if table_of(context.catalog, origin):
            yield origin
        elif origin.table in views:
            with suppress(ValueError):
                engine = context.catalog.settings.engine
                result = view_origins(views[origin.table], engine.dialect, engine.default_schema)
                inner = result.everything() if origin.column == ANY else result.origins(origin.column)
                yield from _behind(inner, {name: sql for name, sql in views.items() if name != origin.table}, context)
