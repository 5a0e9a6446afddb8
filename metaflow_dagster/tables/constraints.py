"""The primary key and the NOT NULL columns that a table's definition implies."""

from metaflow_dagster.merge.fields import KEY
from metaflow_dagster.tables.table import Table
from metaflow_dagster.warehouse.schema_changes import SetPrimaryKey

_NEVER_NULL = ("inserted", "last_updated", "load_id", "is_deleted", "is_inferred", "valid_from", "is_current")


def constraints(table: Table) -> SetPrimaryKey:
    names = table.schema.names
    not_null = (names[f"_{role}"] for role in _NEVER_NULL if role in table.layout.audit)
    return SetPrimaryKey(table.name, tuple(names[field] for field in _primary_key(table)), tuple(not_null))


def _primary_key(table: Table) -> list[str]:
    """A business key serves only if no part may be NULL, nor is a reference, since those are rewritten in place."""
    layout = table.layout
    if table.has_surrogate:
        is_numbered = table.schema.types[KEY].kind != "text"  # and so each version has a key of its own
        return [KEY] if is_numbered or not layout.versioned else []
    one_row_each = layout.load == "merge" and not layout.versioned
    required = [part.required for own in table.spec.by_source for part in own.business_key]
    never_null = len(layout.key) == 1 or (bool(required) and all(required))
    return layout.key if one_row_each and never_null and set(layout.key).isdisjoint(layout.references) else []
