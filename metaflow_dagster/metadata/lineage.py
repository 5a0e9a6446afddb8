"""Which of the catalog's tables a table reads: its source table, or those that its `warehouse` dataset names."""

from collections.abc import Mapping

from metaflow_dagster.metadata import sql
from metaflow_dagster.metadata.name_checks import VIEW_SUFFIX
from metaflow_dagster.metadata.origins import ColumnOrigins, whole_table
from metaflow_dagster.metadata.placeholders import fill_known, fill_sql, placeholder_names
from metaflow_dagster.metadata.problems import Problems
from metaflow_dagster.metadata.settings import Settings
from metaflow_dagster.metadata.specs import DatasetSpec, TableSpec


def source_tables(
    table: TableSpec, tables: Mapping[str, TableSpec], settings: Settings, problems: Problems
) -> tuple[str, ...]:
    """`tables` are by lower-case name. A query may also read tables that no seed declares."""
    if table.later_sources:
        each = (source_tables(own, tables, settings, problems) for own in table.by_source)
        return tuple(dict.fromkeys(name for names in each for name in names))
    names = [table.source_table] if table.source_table else []
    if table.dataset and table.dataset.connection.kind == "warehouse":
        try:
            names = tables_read_by(table.dataset, table.parameters, settings)
        except ValueError as error:
            problems.add(table.dataset.place, f"{table.dataset.path}: {error}")
    found = (tables.get(name.casefold()) or tables.get(name.casefold().removesuffix(VIEW_SUFFIX)) for name in names)
    return tuple(dict.fromkeys(source.name for source in found if source))


def source_origins(table: TableSpec, settings: Settings) -> ColumnOrigins:
    """Which columns of other tables the columns of the table's source are made from."""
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
    """Fills in the table's parameters, and a stand-in for each that only a run gives."""
    left_to_the_run = {name: f"_{name}" for name in placeholder_names(query)}
    return fill_sql(query, {**left_to_the_run, **parameters})


def identifiers_in_query(dataset: DatasetSpec, parameters: Mapping[str, str], settings: Settings) -> set[str]:
    """Gives the names of the columns that a query spells out, in lower case."""
    if not (dataset.query or "").strip():
        return set()
    return sql.column_names(with_parameters(dataset.query or "", parameters), warehouse_dialect(settings)[0])


def tables_read_by(dataset: DatasetSpec, parameters: Mapping[str, str], settings: Settings) -> list[str]:
    dialect, default_schema = warehouse_dialect(settings)
    if dataset.query is None:
        name = fill_known(dataset.path.replace('"', ""), parameters)
        return [name if "." in name else f"{default_schema}.{name}"]
    if not dataset.query.strip():
        return []
    query = with_parameters(dataset.query, parameters)
    return [f"{schema or default_schema}.{name}" for schema, name in sql.tables_read(query, dialect)]
