"""The repository's tables. Hubs name things, links join them, and satellites describe either.

No row is ever updated: a satellite gets a new row for each change.
"""

from typing import Any

from sqlalchemy import JSON, BigInteger, Boolean, Column, DateTime, ForeignKey, Integer, MetaData, String, Table, Text
from sqlalchemy.types import TypeEngine

FORMAT_VERSION = 1
HASH = String(64)

METADATA = MetaData()
FORMAT = Table("repository_format", METADATA, Column("version", Integer, primary_key=True, autoincrement=False))


def key_of(table: Table) -> Column[str]:
    return table.columns[0]


def is_satellite(table: Table) -> bool:
    return "hash_diff" in table.columns


def _audit() -> list[Column[Any]]:
    return [Column("load_time", DateTime, nullable=False), Column("record_source", Text, nullable=False)]


def _hub(name: str, *business_key: str) -> Table:
    parts = [Column(part, Text, nullable=False) for part in business_key]
    return Table(f"hub_{name}", METADATA, Column(f"{name}_key", HASH, primary_key=True), *parts, *_audit())


def _link(name: str, *texts: str, **hubs: Table) -> Table:
    ends = [Column(end, HASH, ForeignKey(key_of(hub)), nullable=False) for end, hub in hubs.items()]
    others = [Column(text, Text, nullable=False) for text in texts]
    return Table(f"link_{name}", METADATA, Column("link_key", HASH, primary_key=True), *ends, *others, *_audit())


def _satellite(name: str, parent: Table, /, *texts: str, **typed: type[TypeEngine[Any]]) -> Table:
    """Declares a satellite. `item_key` tells apart the rows of one parent, and `version` orders each one's changes."""
    return Table(
        f"sat_{name}",
        METADATA,
        Column(key_of(parent).name, HASH, ForeignKey(key_of(parent)), primary_key=True),
        Column("item_key", HASH, primary_key=True),
        Column("version", Integer, primary_key=True, autoincrement=False),
        Column("hash_diff", HASH, nullable=False),
        Column("is_deleted", Boolean, nullable=False),
        *_audit(),
        *(Column(text, Text) for text in texts),
        *(Column(column, JSON(none_as_null=True) if kind is JSON else kind) for column, kind in typed.items()),
    )


# A role is `dataset` or `table` for a row of the seeds, `wildcard` for a `schema.*` row, or `source` if harvested.
HUB_DATASET = _hub("dataset", "role", "name")
HUB_LINKED_SERVICE = _hub("linked_service", "name")

LINK_SERVICE = _link("dataset_linked_service", dataset_key=HUB_DATASET, linked_service_key=HUB_LINKED_SERVICE)
LINK_DEPENDENCY = _link("dataset_dependency", "kind", dataset_key=HUB_DATASET, upstream_key=HUB_DATASET)
SAT_SERVICE_LINK = _satellite("dataset_linked_service", LINK_SERVICE)  # whether the link still holds
SAT_DEPENDENCY = _satellite("dataset_dependency", LINK_DEPENDENCY)

SAT_SERVICE_CONFIG = _satellite("linked_service_config", HUB_LINKED_SERVICE, "name", "value")
SAT_SERVICE_OPTIONS = _satellite("linked_service_options", HUB_LINKED_SERVICE, "kind", active=Boolean, options=JSON)

SAT_OPTIONS = _satellite("dataset_options", HUB_DATASET, "description", options=JSON, extras=JSON)
SAT_COLUMNS = _satellite(
    "dataset_columns",
    HUB_DATASET,
    "name",
    "type",
    "key_kind",
    "description",
    position=Integer,
    options=JSON,
    extras=JSON,
)
SAT_SCHEMA = _satellite(
    "dataset_schema", HUB_DATASET, "delivery", seen_at=DateTime, held=Boolean, source_columns=JSON, drift=JSON
)
SAT_CHECKS = _satellite(
    "dataset_checks", HUB_DATASET, "name", "query", "severity", "description", options=JSON, extras=JSON
)
SAT_FOUND = _satellite("dataset_found", HUB_DATASET, "name", found=JSON)
SAT_TABLE = _satellite("dataset_table", HUB_DATASET, "load_kind", "project", stage=BigInteger, active=Boolean)

# One satellite for each kind of source. A new kind adds one here and changes no other table.
SAT_KINDS = {
    "folder": _satellite("dataset_folder", HUB_DATASET, "path", "format", "newest_file", files=BigInteger),
    "object_store": _satellite("dataset_object_store", HUB_DATASET, "path", "format", "newest_file", files=BigInteger),
    "sftp": _satellite("dataset_sftp", HUB_DATASET, "path", "format", "newest_file", files=BigInteger),
    "python": _satellite("dataset_python", HUB_DATASET, "path"),
    "database": _satellite("dataset_database", HUB_DATASET, "path", "query"),
    "warehouse": _satellite("dataset_warehouse", HUB_DATASET, "path", "query"),
}
