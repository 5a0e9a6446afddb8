"""Finds the tables and columns that a table reads: its source table, or those that its warehouse query names."""

from collections.abc import Mapping

from metaflow_dagster.metadata import sql
from metaflow_dagster.metadata.name_checks import find_table
from metaflow_dagster.metadata.origins import ColumnOrigins, whole_table
from metaflow_dagster.metadata.placeholders import fill_known, fill_sql, placeholder_names
from metaflow_dagster.metadata.problems import Problems
from metaflow_dagster.metadata.settings import Settings
from metaflow_dagster.metadata.specs import DatasetSpec, TableSpec


def source_tables(
    table: TableSpec, tables: Mapping[str, TableSpec], settings: Settings, problems: Problems
) -> tuple[str, ...]:
    """Lists the seeds' tables that this table reads. `tables` are by lower-case name.

    A query may also read tables that no seed declares. Those are left out.
    """
    if table.later_sources:
        each = (source_tables(own, tables, settings, problems) for own in table.by_source)
        return tuple(dict.fromkeys(name for names in each for name in names))
    names = [table.source_table] if table.source_table else []
    if table.dataset and table.dataset.connection.kind == "warehouse":
        try:
            names = tables_read_by(table.dataset, table.parameters, settings)
        except ValueError as error:
            problems.add(table.dataset.place, f"{table.dataset.path}: {error}")
    found = (find_table(name, tables) for name in names)
    return tuple(dict.fromkeys(source.name for source in found if source))


def source_origins(table: TableSpec, settings: Settings) -> ColumnOrigins:
    """Traces the columns of the table's source back to the columns of warehouse tables."""
    dataset = table.dataset
    if dataset is None or dataset.connection.kind != "warehouse":
        return whole_table(table.source_table) if table.source_table else ColumnOrigins()
    if dataset.query is None:
        return whole_table(*tables_read_by(dataset, table.parameters, settings))
    from metaflow_dagster.metadata.query_lineage import query_origins  # sqlglot is slow to import

    return query_origins(with_parameters(dataset.query, table.parameters), *warehouse_dialect(settings))


def warehouse_dialect(settings: Settings) -> tuple[str, str]:
    """The SQL dialect of the queries on the warehouse, and its default schema."""
    return settings.query_engine.dialect, settings.query_engine.default_schema


def with_parameters(query: str, parameters: Mapping[str, str]) -> str:
    """Makes a query parseable: fills in the table's parameters, and a dummy name for each that only a run gives."""
    run_parameters = {name: f"_{name}" for name in placeholder_names(query)}
    return fill_sql(query, {**run_parameters, **parameters})


def identifiers_in_query(dataset: DatasetSpec, parameters: Mapping[str, str], settings: Settings) -> set[str]:
    """Returns the identifiers, such as column names, in a dataset's query. They are in lower case."""
    if not (dataset.query or "").strip():
        return set()
    return sql.identifiers(with_parameters(dataset.query or "", parameters), warehouse_dialect(settings)[0])


def tables_read_by(dataset: DatasetSpec, parameters: Mapping[str, str], settings: Settings) -> list[str]:
    """Lists what a `warehouse` dataset reads, as `schema.name`. Raises ValueError if its query is not valid SQL."""
    if dataset.query is None:
        name = fill_known(dataset.path.replace('"', ""), parameters)
        return [name if "." in name else f"{settings.query_engine.default_schema}.{name}"]
    return tables_in_query(with_parameters(dataset.query, parameters), settings) if dataset.query.strip() else []


def tables_in_query(query: str, settings: Settings) -> list[str]:
    """Lists what a query on the warehouse reads, as `schema.name`. Raises ValueError if it is not valid SQL."""
    dialect, default_schema = warehouse_dialect(settings)
    return [f"{schema or default_schema}.{name}" for schema, name in sql.tables_read(query, dialect)]
