"""Describes audit columns and a table's grain in words, for Dagster, dbt and the data dictionary."""

from metaflow_dagster.metadata.settings import Settings
from metaflow_dagster.metadata.specs import TableSpec

_AUDIT_COLUMNS = {
    "inserted": "When the row was written, in UTC.",
    "last_updated": "When the row was last changed, in UTC.",
    "row_hash": "A hash of the row's values.",
    "fingerprint": "A hash of the input that the row came from, by which unchanged rows are passed over.",
    "load_id": "The load that last changed the row.",
    "is_deleted": "Whether the source has deleted the member. The row stays, so that references to it hold.",
    "is_inferred": "Whether the member is known only from a reference to it, and its source has yet to deliver it.",
    "valid_from": "When this version began, in UTC.",
    "valid_to": "When this version ended, in UTC, exclusive. NULL while it is open.",
    "is_current": "Whether this is the member's latest version.",
}
_UNKEYED_GRAINS = {
    "merge": "One row for each primary key of the source.",
    "append": "One row for each row of each delivery.",
    "replace": "One row for each row of the newest delivery.",
    "consolidate": "One row for each row of the files that are present.",
}


def audit_descriptions(settings: Settings) -> dict[str, str]:
    """Describes the audit columns, by their names."""
    return {name: _AUDIT_COLUMNS[role] for role, name in settings.audit_columns.items()}


def grain(table: TableSpec) -> str:
    """Says what one row stands for."""
    if table.load != "merge" or not table.business_key:
        return _UNKEYED_GRAINS[table.load]
    key = " and ".join(column.name for column in table.business_key)
    return f"One row for each {'version of each ' * table.versioned}{key}."
