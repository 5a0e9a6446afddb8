"""The primary key, the indexes and the view that a table's layout implies. `names` gives each field's column."""

from collections.abc import Collection, Mapping

from metaflow_dagster.merge.fields import IS_CURRENT, IS_DELETED, KEY
from metaflow_dagster.metadata.name_checks import VIEW_SUFFIX
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.tables.layout import StoredLayout
from metaflow_dagster.warehouse.schema_changes import CreateIndex, CreateView, SetPrimaryKey

_NEVER_NULL = ("inserted", "last_updated", "load_id", "is_deleted", "is_inferred", "valid_from", "is_current")


def constraints(table: str, layout: StoredLayout, names: Mapping[str, str], spec: TableSpec | None) -> SetPrimaryKey:
    """Gives the change that declares the table's primary key, and its audit columns that are never NULL."""
    not_null = (names[f"_{role}"] for role in _NEVER_NULL if role in layout.audit)
    return SetPrimaryKey(table, tuple(names[field] for field in _primary_key(layout, spec)), tuple(not_null))


def _primary_key(layout: StoredLayout, spec: TableSpec | None) -> list[str]:
    """Chooses the fields of the primary key: the numbered surrogate key, or else the business key, or none.

    A business key serves only if no part may be NULL, nor is a reference, since those are rewritten in place.
    """
    if layout.has_numbered_key:
        return [KEY]
    one_row_each = layout.load == "merge" and not layout.versioned
    required = [part.required for own in (spec.by_source if spec else ()) for part in own.business_key]
    never_null = len(layout.key) == 1 or (bool(required) and all(required))
    return layout.key if one_row_each and never_null and set(layout.key).isdisjoint(layout.references) else []


def lookups(
    table: str, layout: StoredLayout, names: Mapping[str, str], versioned_parents: Collection[str]
) -> list[CreateIndex]:
    """Lists the columns by which loads will look rows up. References to `versioned_parents` hold a version's key."""
    keys = [layout.key] if layout.load == "merge" else []
    keys += [[KEY]] if layout.surrogate else []
    keys += [[field] for field, parent in layout.references.items() if field in names and parent in versioned_parents]
    return [CreateIndex(table, tuple(names[field] for field in fields)) for fields in keys]


def current_view(table: str, layout: StoredLayout, names: Mapping[str, str]) -> CreateView:
    """Gives the change that creates the `_current` view, of the rows that are current and not deleted."""
    flags = {names[IS_DELETED]: False} | ({names[IS_CURRENT]: True} if layout.versioned else {})
    return CreateView(table + VIEW_SUFFIX, table, flags)
