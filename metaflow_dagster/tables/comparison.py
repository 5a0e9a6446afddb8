"""Compares two definitions of a table, and gives each difference its class. The entry point is `compare`."""

from collections.abc import Iterator

from metaflow_dagster.frames.names import named
from metaflow_dagster.metadata.specs import DatasetSpec, TableSpec
from metaflow_dagster.tables.changes import (
    BREAKING,
    CLASSES,
    COSMETIC,
    FROM_NOW_ON,
    MIGRATED,
    OTHER_MEMBERS,
    REBUILD,
    Change,
    edit_of,
    edit_text,
    edited_names,
    worded,
)
from metaflow_dagster.tables.column_changes import column_changes, edited_column, stored_column_changes
from metaflow_dagster.tables.definition import Json, TableDefinition
from metaflow_dagster.tables.layout import FILE, StoredLayout
from metaflow_dagster.tables.source_changes import is_same_source, reading_changes, source_changes


def compare(old: TableDefinition, new: TableDefinition, spec: TableSpec, cyclic: bool = False) -> list[Change]:
    """Lists the differences. `old` has today's names; `cyclic` says that the table is among its own ancestors."""
    changes = list(_layout_changes(old, new, spec, cyclic))
    if old.settings is None:
        return [*changes, worded(OTHER_MEMBERS, "was loaded under another mapping")]
    if old.settings != new.settings:
        assert new.settings
        changes += _table_changes(old.settings, new.settings, spec, old.layout)
        changes += source_changes(old.settings, new.settings, spec)
        changes += reading_changes(old.settings["reading"], new.settings["reading"], new)
        changes += column_changes(old, new, spec)
        changes += _later_source_changes(old, new, spec)
    if _reload_leaves_twins(new):
        return [worded(REBUILD, c.text) if c.kind == "breaking" and c.other_members else c for c in changes]
    return changes


def _reload_leaves_twins(table: TableDefinition) -> bool:
    """Whether the members of a key that was read differently would be in the way after a reload.

    Their hash keys would collide with the new ones. And nothing deletes what a later source cannot deliver again.
    """
    later = (table.settings or {}).get("later", {}).values()
    return table.layout.hashed or any(each["source"]["kind"] != "files" for each in later)


def _layout_changes(old: TableDefinition, new: TableDefinition, spec: TableSpec, cyclic: bool) -> Iterator[Change]:
    """Finds what the stored table cannot be altered to."""
    was, now = old.layout, new.layout
    if was.load != now.load:
        yield worded(REBUILD, f"was loaded by {was.load} and is now {now.load}, which would lose or double stored rows")
    if FILE in (was.load, now.load):
        return
    if was.load == now.load == "merge" and set(was.key) != set(now.key):
        keys = f"had the business key {named(was.key)} and now has {named(now.key)}"
        yield worded(REBUILD, f"{keys}, which would mix up members")
    if was.surrogate and was.surrogate != now.surrogate:
        lost = f"no longer has the surrogate key {named([was.surrogate])}"
        yield worded(REBUILD, f"{lost}, which would strand references to it")
    elif was.surrogate and was.hashed != now.hashed:
        yield worded(
            REBUILD, f"its surrogate key is now a {'hash' if now.hashed else 'counter'}, which changes every key"
        )
    elif now.surrogate and not was.surrogate:
        in_place = now.load == "merge" and now.surrogate not in was.types
        yield worded(MIGRATED if in_place else REBUILD, f"gains the surrogate key {named([now.surrogate])}")
    if dropped := [field for field in was.tracked if field not in now.tracked]:
        yield worded(REBUILD, f"kept the history of {named(dropped)} and no longer does, which would overwrite it")
    for role, name in was.audit.items():
        if now.audit.get(role, name) != name:
            yield worded(MIGRATED, f"the audit column '{name}' becomes '{now.audit[role]}'")
    if ("row_hash" in was.audit) != ("row_hash" in now.audit):
        verb, audit = ("loses", was.audit) if "row_hash" in was.audit else ("gains", now.audit)
        yield worded(MIGRATED, f"{verb} the audit column '{audit['row_hash']}'")
    for field in was.types:
        yield from stored_column_changes(field, old, new, cyclic)


def _table_changes(before: Json, after: Json, spec: TableSpec, layout: StoredLayout) -> Iterator[Change]:
    old, new = before["table"], after["table"]
    for name in edited_names(old, new):
        text = edit_text(name, old, new)
        if name == "load" and spec.target and before["target"]:
            yield worded(REBUILD, text)
        elif name == "watermark":
            yield worded(BREAKING if spec.load == "append" else MIGRATED, text)
        elif name == "on_drift":
            yield worded(FROM_NOW_ON if new.get(name) == "add" else COSMETIC, text)
        elif name == "keeps_text":
            gained = set(new.get(name, ())) - set(old.get(name, ()))
            text = "now keeps values as written, for the tables that it feeds"
            yield from [worded(FROM_NOW_ON, text)] if gained and _may_have_respelt(before, layout) else ()
        else:
            yield from edit_of(TableSpec, name, old, new)
    if before["target"] and after["target"]:
        for name in edited_names(before["target"], after["target"]):
            cosmetic = CLASSES[DatasetSpec].get(name) == COSMETIC
            text = edit_text(name, before["target"], after["target"], " of the target")
            yield worded(COSMETIC if cosmetic else FROM_NOW_ON, text)


def _may_have_respelt(settings: Json, layout: StoredLayout) -> bool:
    """Whether a column has an inferred type that does not give back its text, as a decimal makes `5` into `5.00`."""
    inferred = (kind for field, kind in layout.types.items() if "type" not in settings["columns"].get(field, {}))
    return any(kind.startswith(("decimal", "double", "timestamp")) for kind in inferred)


def _later_source_changes(old: TableDefinition, new: TableDefinition, spec: TableSpec) -> Iterator[Change]:
    assert old.settings and new.settings
    before, after = old.settings.get("later", {}), new.settings.get("later", {})
    for name in (name for name in before if name not in after):
        yield worded(REBUILD, f"no longer has '{name}' as a later source, and has members and values from it")
    for name, now in after.items():
        if (was := before.get(name)) is None:
            was_first = is_same_source(old.settings["source"], now["source"])
            moved = was_first and not is_same_source(old.settings["source"], new.settings["source"])
            yield (
                worded(REBUILD, f"'{name}' was its first source")
                if moved
                else worded(MIGRATED, f"gains the source '{name}'")
            )
            continue
        own = [
            *source_changes(was, now, spec.for_source(name)),
            *reading_changes(was["reading"], now["reading"], new),
        ]
        for field in (field for field in now["columns"] if field in was["columns"]):
            own += edited_column(field, was["columns"][field], now["columns"][field], old, new)
        yield from (worded(change, f"{change.text} (from '{name}')") for change in own)
