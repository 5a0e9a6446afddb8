"""The seeds and the connections as rows of the vault, without their secrets."""

from collections.abc import Collection, Mapping
from dataclasses import fields, replace

from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.check_rows import CheckSpec
from metaflow_dagster.metadata.secrets import public_options, safe_url
from metaflow_dagster.metadata.seeds import Seeds
from metaflow_dagster.metadata.specs import ColumnSpec, ConnectionSpec, DatasetSpec, TableSpec
from metaflow_dagster.repository import vault
from metaflow_dagster.repository.snapshot import Snapshot

_STORED_APART = frozenset({"name", "description", "extras", "place"})
_DATASET_APART = _STORED_APART | {"connection", "query"}
_TABLE_APART = _STORED_APART | {"dataset", "source_table", "target", "columns", "rules", "project", "stage", "active"}
_TABLE_APART |= {"later_sources", "publish"}
_CHECK_APART = _STORED_APART | {"table", "sql", "severity", "connection", "reads"}
_COLUMN_APART = _STORED_APART | {"type", "key", "hashed", "source"}


def snapshot_of_seeds(seeds: Seeds, catalog: Catalog) -> Snapshot:
    snapshot = Snapshot("seeds")
    used = {dataset.connection.name: dataset.connection for dataset in seeds.datasets.values()}
    for connection in {**used, **seeds.settings.connections}.values():
        _add_connection(snapshot, connection)
    for dataset in seeds.datasets.values():
        _add_dataset(snapshot, dataset)
    for wildcard in seeds.wildcards:
        _add_table(snapshot, "wildcard", wildcard)
    for table in catalog.tables.values():
        key = _add_table(snapshot, "table", table)
        for check in catalog.checks(table.name):
            _add_check(snapshot, key, check)
        for kind, names in (("source", catalog.sources(table.name)), ("reference", catalog.parents(table.name))):
            for name in names:
                _add_dependency(snapshot, key, kind, snapshot.identify(vault.HUB_DATASET, role="table", name=name))
    return snapshot


def link_to_connection(snapshot: Snapshot, dataset_key: str, connection: str) -> None:
    service = snapshot.identify(vault.HUB_LINKED_SERVICE, name=connection)
    link = snapshot.identify(vault.LINK_SERVICE, dataset_key=dataset_key, linked_service_key=service)
    snapshot.describe(vault.SAT_SERVICE_LINK, link)


def _add_connection(snapshot: Snapshot, connection: ConnectionSpec) -> None:
    key = snapshot.identify(vault.HUB_LINKED_SERVICE, name=connection.name)
    options = {name: _plain(value) for name, value in public_options(connection.options).items()}
    snapshot.describe(vault.SAT_SERVICE_OPTIONS, key, kind=connection.kind, active=connection.active, options=options)
    for name, value in {"url": safe_url(connection.url), **{f"options.{n}": v for n, v in options.items()}}.items():
        snapshot.describe(vault.SAT_SERVICE_CONFIG, key, name, name=name, value=str(value))


def _add_dataset(snapshot: Snapshot, dataset: DatasetSpec) -> None:
    key = snapshot.identify(vault.HUB_DATASET, role="dataset", name=dataset.name)
    link_to_connection(snapshot, key, dataset.connection.name)
    snapshot.describe(vault.SAT_OPTIONS, key, **_described(dataset, _DATASET_APART))
    kind = dataset.connection.kind if dataset.kind == "delta" else dataset.kind
    detail = {"format": dataset.format} if dataset.holds_files or dataset.kind == "delta" else {"query": dataset.query}
    snapshot.describe(vault.SAT_KINDS[kind], key, path=dataset.path, **({} if dataset.kind == "python" else detail))


def _add_table(snapshot: Snapshot, role: str, table: TableSpec) -> str:
    key = snapshot.identify(vault.HUB_DATASET, role=role, name=table.name)
    snapshot.describe(vault.SAT_OPTIONS, key, **_described(table, _TABLE_APART))
    placing = {"project": table.project, "stage": table.stage, "active": table.active}
    snapshot.describe(vault.SAT_TABLE, key, load_kind=table.load, **placing)
    later_keys = (replace(c, from_source=own.source_name) for own in table.by_source[1:] for c in own.business_key)
    for position, column in enumerate((*table.columns, *table.rules, *later_keys), 1):
        _add_column(snapshot, key, position, column)
    for dataset in table.datasets:
        source = snapshot.identify(vault.HUB_DATASET, role="dataset", name=dataset.name)
        _add_dependency(snapshot, key, "source", source)
    if written := table.target or table.publish:
        target = snapshot.identify(vault.HUB_DATASET, role="dataset", name=written.name)
        _add_dependency(snapshot, target, "target", key)
    return key


def _add_column(snapshot: Snapshot, key: str, position: int, column: ColumnSpec) -> None:
    source = " + ".join("|".join(map(str, alternatives)) for alternatives in column.source)
    values = _described(column, _COLUMN_APART, source=source)
    item = (column.name, source if column.name == "*" else column.from_source if column.key else "")
    typed = {"type": column.type and str(column.type), "key_kind": "hash" if column.hashed else column.key}
    snapshot.describe(vault.SAT_COLUMNS, key, item, name=column.name, position=position, **typed, **values)


def _add_check(snapshot: Snapshot, key: str, check: CheckSpec) -> None:
    connection = {"connection": check.connection.name} if check.connection else {}
    values = _described(check, _CHECK_APART, **connection)
    snapshot.describe(
        vault.SAT_CHECKS, key, check.name, name=check.name, query=check.sql, severity=check.severity, **values
    )


def _add_dependency(snapshot: Snapshot, key: str, kind: str, upstream_key: str) -> None:
    link = snapshot.identify(vault.LINK_DEPENDENCY, dataset_key=key, upstream_key=upstream_key, kind=kind)
    snapshot.describe(vault.SAT_DEPENDENCY, link)


def _described(
    spec: DatasetSpec | TableSpec | ColumnSpec | CheckSpec, apart: Collection[str], **more: str
) -> dict[str, object]:
    """Options at their default are left out, so a new option in a later release changes no stored row."""
    values = ((field, getattr(spec, field.name)) for field in fields(spec) if field.name not in apart)
    options = {field.name: _plain(value) for field, value in values if value != field.default}
    return {"description": spec.description, "options": options | more, "extras": dict(spec.extras)}


def _plain(value: object) -> object:
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if value is None or isinstance(value, str | int) else str(value)
