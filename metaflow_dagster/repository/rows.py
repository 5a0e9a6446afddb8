"""Turns the seeds, and what sources were seen to hold, into rows of the vault. Secrets are left out."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from datetime import datetime

from metaflow_dagster.frames.reading import SourceColumn
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.check_rows import CheckSpec
from metaflow_dagster.metadata.column_types import parse_type
from metaflow_dagster.metadata.secrets import public_options, safe_url
from metaflow_dagster.metadata.seeds import Seeds
from metaflow_dagster.metadata.specs import ColumnSpec, ConnectionSpec, DatasetSpec, TableSpec
from metaflow_dagster.repository import vault
from metaflow_dagster.repository.update import VaultUpdate

# The fields of a spec go into one JSON column, `options`, but for these: they have a column or a link, or are not kept.
_NOT_OPTIONS = frozenset({"name", "description", "extras", "place"})
_NOT_DATASET_OPTIONS = _NOT_OPTIONS | {"connection", "query"}
_NOT_TABLE_OPTIONS = _NOT_OPTIONS | {
    "dataset",
    "source_table",
    "target",
    "columns",
    "rules",
    "project",
    "stage",
    "active",
}
_NOT_TABLE_OPTIONS |= {"later_sources", "publish"}
_NOT_CHECK_OPTIONS = _NOT_OPTIONS | {"table", "sql", "severity", "connection", "reads"}
_NOT_COLUMN_OPTIONS = _NOT_OPTIONS | {"type", "key", "hashed", "source"}


def update_from_seeds(seeds: Seeds, catalog: Catalog) -> VaultUpdate:
    """Describes all connections, datasets, tables, columns and checks, and the dependencies among them."""
    update = VaultUpdate("seeds")
    used = {dataset.connection.name: dataset.connection for dataset in seeds.datasets.values()}
    for connection in {**used, **seeds.settings.connections}.values():
        _add_connection(update, connection)
    for dataset in seeds.datasets.values():
        _add_dataset(update, dataset)
    for wildcard in seeds.wildcards:
        _add_table(update, "wildcard", wildcard)
    for table in catalog.tables.values():
        key = _add_table(update, "table", table)
        for check in catalog.checks(table.name):
            _add_check(update, key, check)
        for kind, names in (("source", catalog.sources(table.name)), ("reference", catalog.parents(table.name))):
            for name in names:
                _add_dependency(update, key, kind, update.add_key(vault.HUB_DATASET, role="table", name=name))
    return update


def _link_to_connection(update: VaultUpdate, dataset_key: str, connection: str) -> None:
    service = update.add_key(vault.HUB_LINKED_SERVICE, name=connection)
    link = update.add_key(vault.LINK_SERVICE, dataset_key=dataset_key, linked_service_key=service)
    update.add_details(vault.SAT_SERVICE_LINK, link)


def _add_connection(update: VaultUpdate, connection: ConnectionSpec) -> None:
    key = update.add_key(vault.HUB_LINKED_SERVICE, name=connection.name)
    options = {name: _as_json(value) for name, value in public_options(connection.options).items()}
    update.add_details(vault.SAT_SERVICE_OPTIONS, key, kind=connection.kind, active=connection.active, options=options)
    for name, value in {"url": safe_url(connection.url), **{f"options.{n}": v for n, v in options.items()}}.items():
        update.add_details(vault.SAT_SERVICE_CONFIG, key, name, name=name, value=str(value))


def _add_dataset(update: VaultUpdate, dataset: DatasetSpec) -> None:
    key = update.add_key(vault.HUB_DATASET, role="dataset", name=dataset.name)
    _link_to_connection(update, key, dataset.connection.name)
    update.add_details(vault.SAT_OPTIONS, key, **_common_details(dataset, _NOT_DATASET_OPTIONS))
    kind = dataset.connection.kind if dataset.kind == "delta" else dataset.kind
    detail = {"format": dataset.format} if dataset.holds_files or dataset.kind == "delta" else {"query": dataset.query}
    update.add_details(vault.SAT_KINDS[kind], key, path=dataset.path, **({} if dataset.kind == "python" else detail))


def _add_table(update: VaultUpdate, role: str, table: TableSpec) -> str:
    key = update.add_key(vault.HUB_DATASET, role=role, name=table.name)
    update.add_details(vault.SAT_OPTIONS, key, **_common_details(table, _NOT_TABLE_OPTIONS))
    placing = {"project": table.project, "stage": table.stage, "active": table.active}
    update.add_details(vault.SAT_TABLE, key, load_kind=table.load, **placing)
    later_keys = (replace(c, from_source=own.source_name) for own in table.by_source[1:] for c in own.business_key)
    for position, column in enumerate((*table.columns, *table.rules, *later_keys), 1):
        _add_column(update, key, position, column)
    for dataset in table.datasets:
        source = update.add_key(vault.HUB_DATASET, role="dataset", name=dataset.name)
        _add_dependency(update, key, "source", source)
    if written := table.target or table.publish:
        target = update.add_key(vault.HUB_DATASET, role="dataset", name=written.name)
        _add_dependency(update, target, "target", key)
    return key


def _add_column(update: VaultUpdate, key: str, position: int, column: ColumnSpec) -> None:
    source = " + ".join("|".join(map(str, alternatives)) for alternatives in column.source)
    values = _common_details(column, _NOT_COLUMN_OPTIONS, source=source)
    item = (column.name, source if column.name == "*" else column.from_source if column.key else "")
    typed = {"type": column.type and str(column.type), "key_kind": "hash" if column.hashed else column.key}
    update.add_details(vault.SAT_COLUMNS, key, item, name=column.name, position=position, **typed, **values)


def _add_check(update: VaultUpdate, key: str, check: CheckSpec) -> None:
    connection = {"connection": check.connection.name} if check.connection else {}
    values = _common_details(check, _NOT_CHECK_OPTIONS, **connection)
    update.add_details(
        vault.SAT_CHECKS, key, check.name, name=check.name, query=check.sql, severity=check.severity, **values
    )


def _add_dependency(update: VaultUpdate, key: str, kind: str, upstream_key: str) -> None:
    link = update.add_key(vault.LINK_DEPENDENCY, dataset_key=key, upstream_key=upstream_key, kind=kind)
    update.add_details(vault.SAT_DEPENDENCY, link)


def _common_details(
    spec: DatasetSpec | TableSpec | ColumnSpec | CheckSpec, not_options: Collection[str], **more: str
) -> dict[str, object]:
    """Gives a spec's description, options and extras.

    Options at their default are left out, so a new option in a later release changes no stored row.
    """
    values = ((field, getattr(spec, field.name)) for field in fields(spec) if field.name not in not_options)
    options = {field.name: _as_json(value) for field, value in values if value != field.default}
    return {"description": spec.description, "options": options | more, "extras": dict(spec.extras)}


def _as_json(value: object) -> object:
    if isinstance(value, Mapping):
        return {name: _as_json(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    return value if value is None or isinstance(value, str | int) else str(value)


@dataclass(frozen=True)
class HarvestedSource:
    """A database's table, or one table's files, as a harvest found it."""

    name: str
    columns: tuple[SourceColumn, ...]
    detail: Mapping[str, object]  # the values for the satellite of its kind
    primary_key: tuple[str, ...] = ()
    references: Mapping[str, str] = field(default_factory=dict)  # a column, and the source that it refers to


@dataclass(frozen=True)
class SeenSchema:
    """The columns that a source had at one time."""

    name: str  # a table of the catalog if a load saw it, or else a source
    delivery: str | None  # None: a harvest saw it
    at: datetime
    columns: tuple[SourceColumn, ...] | None  # None: the source was gone
    drift: tuple[Mapping[str, str], ...] = ()
    held: bool = False


def add_source(update: VaultUpdate, connection: ConnectionSpec, source: HarvestedSource) -> str:
    """Adds a harvested source with its columns, and gives its hub key."""
    key = update.add_key(vault.HUB_DATASET, role="source", name=source.name)
    _link_to_connection(update, key, connection.name)
    update.add_details(vault.SAT_KINDS[connection.kind], key, **source.detail)
    update.add_details(vault.SAT_SCHEMA, key, source_columns=_columns_as_json(source.columns))
    for position, column in enumerate(source.columns, 1):
        parent = source.references.get(column.name)
        values = {"name": column.name, "position": position, "type": column.type and str(column.type)}
        keys = {"key_kind": "primary" if column.name in source.primary_key else None}
        update.add_details(
            vault.SAT_COLUMNS, key, position, **values, **keys, options=parent and {"references": parent}
        )
    return key


def add_schema(update: VaultUpdate, seen: SeenSchema) -> None:
    key = update.add_key(vault.HUB_DATASET, role="table", name=seen.name)
    values = {"delivery": seen.delivery, "seen_at": seen.at, "held": seen.held, "drift": list(map(dict, seen.drift))}
    item = (seen.at, seen.delivery, seen.held)
    update.add_details(vault.SAT_SCHEMA, key, item, source_columns=_columns_as_json(seen.columns or ()), **values)


def _columns_as_json(columns: Sequence[SourceColumn]) -> list[dict[str, str | None]]:
    return [{"name": c.name, "type": str(c.type) if c.type else None, "origin": c.origin} for c in columns]


def columns_from_json(columns: Sequence[Mapping[str, str]] | None) -> tuple[SourceColumn, ...] | None:
    if columns is None:
        return None
    return tuple(
        SourceColumn(c["name"], parse_type(c["type"]) if c["type"] else None, c["origin"])  # type: ignore[arg-type]
        for c in columns
    )
