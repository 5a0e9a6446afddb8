"""Which of the catalog's tables a table reads: its source table, or those that its `warehouse` dataset names."""

from collections.abc import Mapping

from metaflow_dagster.metadata import sql
from metaflow_dagster.metadata.name_checks import VIEW_SUFFIX
from metaflow_dagster.metadata.placeholders import fill_known, fill_sql, placeholder_names
from metaflow_dagster.metadata.problems import Problems
from metaflow_dagster.metadata.settings import Settings
from metaflow_dagster.metadata.specs import DatasetSpec, TableSpec


def source_tables(
    table: TableSpec, tables: Mapping[str, TableSpec], settings: Settings, problems: Problems
) -> tuple[str, ...]:
    """`tables` are by lower-case name. A query may also read tables that no seed declares."""
    names = [table.source_table] if table.source_table else []
    if table.dataset and table.dataset.connection.kind == "warehouse":
        try:
            names = _names_read(table.dataset, table.parameters, settings)
        except ValueError as error:
            problems.add(table.dataset.place, f"{table.dataset.path}: {error}")
    found = (tables.get(name.casefold()) or tables.get(name.casefold().removesuffix(VIEW_SUFFIX)) for name in names)
    return tuple(dict.fromkeys(source.name for source in found if source))


def _names_read(dataset: DatasetSpec, parameters: Mapping[str, str], settings: Settings) -> list[str]:
    dialect, default_schema = ("postgres", "public") if settings.on_postgresql else ("duckdb", "main")
    if dataset.query is None:
        name = fill_known(dataset.path.replace('"', ""), parameters)
        return [name if "." in name else f"{default_schema}.{name}"]
    if not dataset.query.strip():
        return []
    left_to_the_run = {name: f"_{name}" for name in placeholder_names(dataset.query)}
    query = fill_sql(dataset.query, {**left_to_the_run, **parameters})
    return [f"{schema or default_schema}.{name}" for schema, name in sql.tables_read(query, dialect)]
