"""Holds a warehouse query that fails, or that takes a sensitive column through a view. Mending it lifts the hold.

A failure that may quote a sensitive value is masked, whether it comes from the warehouse or from a source database.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress

from metaflow_dagster.conform.sensitivity import table_of
from metaflow_dagster.errors import Held, SourceFailedOnValue, Unavailable, UsageError
from metaflow_dagster.metadata.lineage import source_origins
from metaflow_dagster.metadata.origins import ANY, Origin
from metaflow_dagster.metadata.placeholders import fill_known
from metaflow_dagster.metadata.secrets import MASK
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.metadata.sql import may_read
from metaflow_dagster.sources.base import Context
from metaflow_dagster.tables.erasures import with_erased_masked
from metaflow_dagster.tables.sensitivity import sensitivity
from metaflow_dagster.warehouse.errors import FailedOnValue


def query_place(spec: TableSpec, run: Mapping[str, str]) -> str:
    """Give the query's file, or the table that it reads, with the path's parameters filled in."""
    assert spec.dataset
    return fill_known(spec.dataset.path, {**run, **spec.parameters})


@contextmanager
def held_if_it_fails(spec: TableSpec, sql: str, context: Context) -> Iterator[None]:
    """Raise `Held` if the table's query, whose text is `sql`, is refused or fails on a value."""
    place = query_place(spec, context.connections.parameters)
    try:
        yield
    except FailedOnValue as error:
        # The engine words the value in too many ways to be cut out, so all of its message goes.
        column = _sensitive_column(spec, sql, context)
        fault = f"{MASK}, which is masked because {column} is sensitive" if column else error.fault.rstrip(".")
        raise Held(f"{place}: the query fails on a value: {fault}. Mend the source or the query.") from None
    except UsageError as error:
        raise Held(f"{place}: {error}") from None


@contextmanager
def masked_if_it_fails(table: str, context: Context) -> Iterator[None]:
    """Mask what a source database says of a value that it fails on, if the table may have sensitive or erased ones."""
    try:
        yield
    except SourceFailedOnValue as error:
        marks = sensitivity(context.catalog, context.ledger)
        if not (marks.may_reach(table) or context.ledger.history(table).erasures):
            raise
        raise Unavailable(
            f"Cannot read {error.what}: {MASK}, which is masked because it may quote a sensitive value. "
            "Run the query or `where` at the source to see it."
        ) from None


def _sensitive_column(spec: TableSpec, sql: str, context: Context) -> str | None:
    """Find a sensitive or erased column that the query may read, or that it feeds."""
    catalog = context.catalog
    dialect = catalog.settings.query_engine.dialect
    marks = sensitivity(catalog, context.ledger)
    for name in (*catalog.sources(spec.name), spec.name):
        table = with_erased_masked(catalog.table(name), context.ledger.history(name))
        stored = [
            marks.column(name, field[1:]) for field in (context.ledger.history(name).layout or {}).get("types", ())
        ]
        for column in (*marks.applied(name, (*table.columns, *stored)), *table.rules):
            if column.sensitive and (name == spec.name or column.name == "*" or may_read(sql, dialect, column.name)):
                return f"{name}.{column.name}"
    return None


def hold_if_view_hides_sensitive(spec: TableSpec, place: str, context: Context) -> None:
    """Holds a query that takes a sensitive column through a view, where neither masks nor `erase` follow it."""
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
