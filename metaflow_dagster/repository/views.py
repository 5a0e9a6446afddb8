"""Views of what holds now, for people who query the repository."""

from typing import Any

from sqlalchemy import ColumnElement, Select, Subquery, Table, exists, false, select

from metaflow_dagster.repository import vault
from metaflow_dagster.repository.vault import HUB_DATASET, HUB_LINKED_SERVICE, key_of


def is_newest(satellite: Table) -> ColumnElement[bool]:
    """Tests that a satellite row has no later version."""
    later, key = satellite.alias(), key_of(satellite)
    same = (later.c[key.name] == key, later.c.item_key == satellite.c.item_key)
    return ~exists().where(*same, later.c.version > satellite.c.version)


def current(satellite: Table) -> Subquery:
    """Selects the satellite's newest rows that are not deleted."""
    return select(satellite).where(is_newest(satellite), satellite.c.is_deleted == false()).subquery()


def _tables() -> Select[Any]:
    hub, table, options = HUB_DATASET, current(vault.SAT_TABLE), current(vault.SAT_OPTIONS)
    shown = (*table.c["load_kind", "project", "stage", "active"], *options.c["description", "options", "extras"])
    return (
        select(hub.c.name.label("table_name"), *shown)
        .join_from(hub, table, table.c.dataset_key == hub.c.dataset_key)
        .join(options, options.c.dataset_key == hub.c.dataset_key)
        .where(hub.c.role == "table")
    )


def _datasets() -> Select[Any]:
    hub, service, link = HUB_DATASET, HUB_LINKED_SERVICE, vault.LINK_SERVICE
    holds, options = current(vault.SAT_SERVICE_LINK), current(vault.SAT_OPTIONS)
    names = (hub.c.role, hub.c.name.label("dataset_name"), service.c.name.label("connection_name"))
    return (
        select(*names, *options.c["description", "options", "extras"])
        .join_from(hub, link, link.c.dataset_key == hub.c.dataset_key)
        .join(holds, holds.c.link_key == link.c.link_key)
        .join(service, service.c.linked_service_key == link.c.linked_service_key)
        .outerjoin(options, options.c.dataset_key == hub.c.dataset_key)
    )


def _columns() -> Select[Any]:
    hub, column = HUB_DATASET, current(vault.SAT_COLUMNS)
    names = (hub.c.role, hub.c.name.label("table_name"), column.c.name.label("column_name"))
    shown = column.c["position", "type", "key_kind", "description", "options", "extras"]
    return select(*names, *shown).join_from(hub, column, column.c.dataset_key == hub.c.dataset_key)


def _checks() -> Select[Any]:
    hub, check = HUB_DATASET, current(vault.SAT_CHECKS)
    names = (hub.c.name.label("table_name"), check.c.name.label("check_name"))
    shown = check.c["query", "severity", "description", "options", "extras"]
    return select(*names, *shown).join_from(hub, check, check.c.dataset_key == hub.c.dataset_key)


def _dependencies() -> Select[Any]:
    hub, upstream, link, holds = HUB_DATASET, HUB_DATASET.alias(), vault.LINK_DEPENDENCY, current(vault.SAT_DEPENDENCY)
    names = (upstream.c.role.label("upstream_role"), upstream.c.name.label("upstream_name"))
    return (
        select(hub.c.role, hub.c.name, link.c.kind, *names)
        .join_from(link, holds, holds.c.link_key == link.c.link_key)
        .join(hub, hub.c.dataset_key == link.c.dataset_key)
        .join(upstream, upstream.c.dataset_key == link.c.upstream_key)
    )


def schema_history() -> Select[Any]:
    hub, schema = HUB_DATASET, vault.SAT_SCHEMA
    shown = schema.c["delivery", "held", "source_columns", "drift", "seen_at", "load_time", "version", "is_deleted"]
    return select(hub.c.role, hub.c.name, *shown).join_from(hub, schema)


VIEWS = {
    "current_tables": _tables,
    "current_datasets": _datasets,
    "current_columns": _columns,
    "current_checks": _checks,
    "current_dependencies": _dependencies,
    "schema_history": schema_history,
}
