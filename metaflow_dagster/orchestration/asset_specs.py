"""Builds the `AssetSpec`s of the tables and their sources: what Dagster's graph shows before anything has run."""

from collections.abc import Iterable

import dagster as dg

from metaflow_dagster.home import markdown
from metaflow_dagster.home.descriptions import audit_descriptions
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.file_formats import known_format
from metaflow_dagster.metadata.path_patterns import PathPattern
from metaflow_dagster.metadata.specs import ColumnSpec, DatasetSpec, TableSpec
from metaflow_dagster.orchestration.names import DagsterNames, identifier
from metaflow_dagster.orchestration.producers import producer_keys

_KINDS = {"postgresql": "postgres", "az": "azure", "abfss": "azure", "xlsx": "excel", "jsonl": "json", "mssql": "sql"}
_FORMATS = {"csv", "parquet", "json", "jsonl", "xlsx"}


def table_spec(table: TableSpec, catalog: Catalog, names: DagsterNames) -> dg.AssetSpec:
    """Builds a table's asset, with one dynamic partition for each delivery.

    A delivery has no counterpart in the assets upstream, so each partition depends on all of theirs.
    """
    upstream = (*_parents(table, catalog, names), *producer_keys(table))
    parents = [dg.AssetDep(key, partition_mapping=dg.AllPartitionMapping()) for key in upstream]
    return dg.AssetSpec(
        names.table_key(table.name),
        deps=[*parents, *(spec.key for spec in _external_assets(table, catalog, names))],
        description=table.description or _summary(table),
        group_name=_group(table, names),
        kinds=_dataset_kinds(table.target) if table.target else {_url_kind(catalog.settings.warehouse)},
        metadata=_table_metadata(table, catalog),
        partitions_def=dg.DynamicPartitionsDefinition(name=names.partitions(table.name)),
        skippable=True,
    )


def source_specs(tables: Iterable[TableSpec], catalog: Catalog, names: DagsterNames) -> list[dg.AssetSpec]:
    """Builds one external asset for each place that is read. Tables that read the same place share it."""
    return list({spec.key: spec for table in tables for spec in _external_assets(table, catalog, names)}.values())


def source_keys(table: TableSpec, catalog: Catalog, names: DagsterNames) -> list[dg.AssetKey]:
    """Lists the external assets that the table reads. Other tables, and the user's own assets, are left out."""
    return [spec.key for spec in _external_assets(table, catalog, names)]


def upstream_keys(table: TableSpec, catalog: Catalog, names: DagsterNames) -> list[dg.AssetKey]:
    """Lists the home's own assets that the table depends on."""
    return [*_parents(table, catalog, names), *source_keys(table, catalog, names)]


def column_schema(table: TableSpec, types: Iterable[tuple[str, str]], catalog: Catalog) -> dg.TableSchema:
    """Builds a schema of the columns with these names and types, described from the seeds."""
    described = {name.casefold(): text for name, text in audit_descriptions(catalog.settings).items()}
    described |= {column.name.casefold(): _description(column) for column in table.columns}
    return dg.TableSchema([dg.TableColumn(name, kind, described.get(name.casefold())) for name, kind in types])


def _parents(table: TableSpec, catalog: Catalog, names: DagsterNames) -> list[dg.AssetKey]:
    upstream = dict.fromkeys((*catalog.upstream(table.name), *_previous_stage(table, catalog)))
    return [names.table_key(name) for name in upstream if catalog.tables[name].active]


def _previous_stage(table: TableSpec, catalog: Catalog) -> list[str]:
    """Lists the tables of the nearest earlier stage. That is enough, since it comes after all the others."""
    earlier = [catalog.tables[name] for name in catalog.earlier_stages(table.name) if catalog.tables[name].active]
    nearest = max((other.stage or 0 for other in earlier), default=None)
    return [other.name for other in earlier if other.stage == nearest]


def _external_assets(table: TableSpec, catalog: Catalog, names: DagsterNames) -> list[dg.AssetSpec]:
    """Builds the assets of the table's datasets. A query on tables, or a dataset with a producer, has none."""
    if table.later_sources:
        return [spec for own in table.by_source for spec in _external_assets(own, catalog, names)]
    dataset = table.dataset
    if dataset is None or dataset.asset:
        return []
    if dataset.connection.kind == "warehouse" and catalog.with_one_source(table).sources(table.name):
        return []
    used = PathPattern(dataset.path).parameters if dataset.query is None else _query_parameters(table, dataset.query)
    given = {name: table.parameters[name] for name in used if name in table.parameters}
    place = dataset.path
    for name, value in given.items():
        place = place.replace(f"{{{name}}}", value)
    label = f"{dataset.name} ({', '.join(given.values())})" if given else dataset.name
    return [
        dg.AssetSpec(
            names.key("sources", f"{label} (dataset)" if f"sources.{label}" in catalog.tables else label),
            description=dataset.description or markdown.code(place),
            group_name=_group(table, names),
            kinds=_dataset_kinds(dataset),
            metadata={"connection": dataset.connection.name, "path": place, **dataset.extras},
        )
    ]


def _query_parameters(table: TableSpec, query: str) -> list[str]:
    return [name for name in sorted(table.parameters) if f"{{{name}}}" in query]


def _group(table: TableSpec, names: DagsterNames) -> str:
    return names.prefixed(identifier(table.project or table.name.partition(".")[0]))


def _summary(table: TableSpec) -> str:
    verb = {"merge": "Merged", "append": "Appended", "replace": "Replaced", "consolidate": "Consolidated"}[table.load]
    sources = (markdown.code(own.dataset.name if own.dataset else own.source_table) for own in table.by_source)
    return f"{verb} from {' and '.join(sources)}."


def _table_metadata(table: TableSpec, catalog: Catalog) -> dict[str, object]:
    declared = [(column.name, str(column.type or "as in the source")) for column in table.columns]
    metadata = {
        "dagster/table_name": table.name,
        "dagster/column_schema": column_schema(table, declared, catalog) if declared else None,
        "load": f"{table.load}, keeping history" if table.versioned else table.load,
        "business key": ", ".join(column.name for column in table.business_key) or None,
        "target": table.target.path if table.target else None,
        "stage": None if table.stage is None else str(table.stage),
        "defined in": table.place,
    }
    return {label: value for label, value in metadata.items() if value is not None} | dict(table.extras)


def _description(declared: ColumnSpec) -> str:
    roles = [
        declared.key and f"{declared.key} key",
        declared.references and f"refers to {markdown.code(declared.references)}",
        {0: "keeps its first value", 2: "keeps history"}.get(declared.scd),
        declared.sensitive and "sensitive",
        *(markdown.text(f"{label}: {value}") for label, value in declared.extras.items()),
    ]
    notes = "; ".join(role for role in roles if role)
    return f"{declared.description} ({notes})".strip() if notes else declared.description


def _dataset_kinds(dataset: DatasetSpec) -> set[str]:
    """Chooses the dataset's Dagster kinds, which the UI shows as icons."""
    if dataset.kind == "python":
        return {"python"}
    if dataset.kind == "delta":
        return {"deltalake"}
    if not dataset.holds_files:
        return {"sql" if dataset.connection.kind == "warehouse" else _url_kind(dataset.connection.url)}
    form = known_format(dataset.path, dataset) or ""
    kinds = {_KINDS.get(form, form) if form in _FORMATS else "file"}
    return kinds | {_url_kind(dataset.connection.url)} if dataset.kind != "folder" else kinds


def _url_kind(url: str) -> str:
    scheme = url.partition(":")[0].partition("+")[0].lower()
    return _KINDS.get(scheme, scheme)
