"""Datasets on the `warehouse` connection."""

from collections.abc import Mapping

from metaflow_dagster.errors import Held
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.name_checks import VIEW_SUFFIX
from metaflow_dagster.metadata.placeholders import fill_known, fill_sql, placeholder_names
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.metadata.sql import double_quoted, tables_read


def is_query(spec: TableSpec) -> bool:
    return spec.dataset is not None and spec.dataset.connection.kind == "warehouse"


def used_parameters(spec: TableSpec, run: Mapping[str, str]) -> dict[str, str]:
    """Those of the run's parameters that decide which rows the table's database or query gives."""
    assert spec.dataset
    names = placeholder_names(f"{spec.dataset.query or spec.dataset.path} {spec.where or ''}")
    return {name: value for name, value in run.items() if name in names and name not in spec.parameters}


def query_text(spec: TableSpec, run: Mapping[str, str]) -> str:
    assert spec.dataset
    dataset, parameters = spec.dataset, {**run, **spec.parameters}
    if missing := placeholder_names(dataset.query or dataset.path) - set(parameters):
        name = min(missing)
        raise Held(f"{dataset.place}: {{{name}}} has no value. Give one in `parameters`, or with --param {name}=VALUE.")
    if dataset.query is None:
        path = fill_known(dataset.path.replace('"', ""), parameters)
        return "select * from " + ".".join(map(double_quoted, path.split(".", 1)))
    return fill_sql(dataset.query, parameters)


def is_polled(spec: TableSpec, catalog: Catalog) -> bool:
    """Whether it is a query that must be asked for news, as a database is."""
    return is_query(spec) and (not catalog.sources(spec.name) or changes_unseen(spec, catalog, {}))


def changes_unseen(spec: TableSpec, catalog: Catalog, run: Mapping[str, str]) -> bool:
    """Whether a query over the catalog's tables also depends on something of which the ledger knows nothing."""
    if not (is_query(spec) and spec.dataset and spec.dataset.query and catalog.sources(spec.name)):
        return False
    if unset := placeholder_names(spec.dataset.query) - set(spec.parameters):
        return unset <= set(run)
    dialect, default = ("postgres", "public") if catalog.settings.on_postgresql else ("duckdb", "main")
    read = {f"{schema or default}.{name}".casefold() for schema, name in tables_read(query_text(spec, run), dialect)}
    known = {name.casefold() + suffix for name in catalog.sources(spec.name) for suffix in ("", VIEW_SUFFIX)}
    return not read <= known
